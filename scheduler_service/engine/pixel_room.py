"""Bounds the decoded images on one worker. A file of a hundred bytes can decode to megabytes."""

from collections.abc import Callable

_MAX_BYTES = 2 << 30


class PixelRoom:
    """Requests enter in order of arrival, and one that is alone always fits."""

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._num_free_bytes = max_bytes
        self._inside: dict[int, int] = {}
        self._waiting: dict[int, tuple[int, Callable[[], None]]] = {}

    def enter(self, number: int, num_bytes: int, on_entry: Callable[[], None]) -> None:
        if not num_bytes:
            return on_entry()
        self._waiting[number] = num_bytes, on_entry
        return self._admit()

    def leave(self, number: int) -> bool:
        """Whether it had entered."""
        has_entered = self._waiting.pop(number, None) is None
        self._num_free_bytes += self._inside.pop(number, 0)
        self._admit()
        return has_entered

    def _admit(self) -> None:
        while self._waiting:
            number, (num_bytes, on_entry) = next(iter(self._waiting.items()))
            if self._inside and num_bytes > self._num_free_bytes:
                return
            del self._waiting[number]
            self._inside[number] = num_bytes
            self._num_free_bytes -= num_bytes
            on_entry()
