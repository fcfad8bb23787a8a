"""Typed access to config.json.

It is read directly because importing transformers would add seconds to every start.
"""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from octavo_api.process import StartupError

T = TypeVar("T", int, float, bool, str)


class Config:
    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self._prefix = prefix

    def optional(self, key: str, kind: type[T]) -> T | None:
        """None if the key is absent or null. Numbers must be positive."""
        value: Any = self.values.get(key)
        if value is None:
            return None
        if type(value) is not kind and not (kind is float and type(value) is int):
            self.refuse(key, f"expected {kind.__name__}")
        if type(value) in (int, float) and not float(value) > 0:
            self.refuse(key, "expected a positive number")
        return kind(value)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            raise StartupError(f"config.json has no {self._prefix}{key}")
        return default

    def require(self, key: str, *supported: Any) -> Any:
        """The value, which must be one of those supported. The first is the default."""
        value = self.values.get(key)
        if value is not None and value not in supported:
            choices = ", ".join(str(choice) for choice in supported if choice is not None)
            self.refuse(key, f"supported: {choices}" if choices else "it must be absent")
        return supported[0] if value is None else value

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = repr(self.values.get(key))[:200]
        raise StartupError(
            f"config.json: {self._prefix}{key} = {value} is not supported ({reason})"
        )


def end_token_ids(*configs: Mapping[str, Any]) -> list[int]:
    """Every end id that any of the configs declares."""
    ids: set[int] = set()
    for config in configs:
        declared = config.get("eos_token_id")
        for value in declared if isinstance(declared, list) else [declared]:
            if type(value) is int:
                ids.add(value)
            elif value is not None:
                raise StartupError(f"eos_token_id = {declared!r} is not an id or a list of ids")
    return sorted(ids)
