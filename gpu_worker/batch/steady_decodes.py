"""Spots a step that decodes the same sequences as the last, whose inputs need no new upload."""

from collections.abc import Callable
from typing import Generic, TypeVar

from gpu_worker.batch.rows import HostRows

T = TypeVar("T")

# The device keeps each sequence's length, so an old attention plan stays right. It only grows less
# even, and so is made again after this many steps.
_MAX_REUSES = 32


class SteadyDecodes(Generic[T]):
    def __init__(self) -> None:
        self._last: tuple[object, T] | None = None
        self._num_reuses = 0

    def forget(self) -> None:
        """Call this when a slot changes hands, since its length and adapter may then differ."""
        self._last = None

    def upload_once(self, rows: HostRows | None, upload: Callable[[], T]) -> T:
        """Return what `upload` returns, but call it only if the device has other rows.

        With no rows, the step is unlike any other.
        """
        key = rows and _key(rows)
        if self._last and self._last[0] == key and self._num_reuses < _MAX_REUSES:
            self._num_reuses += 1
            return self._last[1]
        result = upload()
        self._last, self._num_reuses = (key, result) if key else None, 0
        return result


def _key(rows: HostRows) -> object:
    """Return all that the upload of plain decodes depends on, or None for any other step."""
    if rows.query_lens.max() > 1 or rows.nodes.any() or rows.prefills_with_options:
        return None
    spans = [(it.start, it.end, it.rows.tobytes()) for it in rows.cascade_spans]
    return rows.slots.tobytes(), rows.adapter_slots.tobytes(), spans
