"""Typed access to config.json.

It is read directly because importing transformers would add seconds to every start.
"""

import sys
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from octavo_api.runtime.process import StartupError

T = TypeVar("T", int, float, bool, str)

_UNSET: tuple[object, ...] = (None, {})


class Config:
    def __init__(
        self, values: Mapping[str, Any], prefix: str = "", file: str = "config.json"
    ) -> None:
        self._file = file
        self.values = values
        self._prefix = prefix

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fills in absent keys only, because null has meanings of its own, such as no window."""
        return Config({**defaults, **self.values}, self._prefix, self._file)

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """Returns a copy in which these keys have these values, whatever they had before."""
        return Config({**self.values, **values}, self._prefix, self._file)

    def section(self, key: str) -> "Config":
        """Returns a nested object, which is empty if the key is absent or null."""
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            self.refuse(key, "expected an object")
        return Config(values, f"{self._prefix}{key}.", self._file)

    def names(self, key: str) -> list[str] | None:
        value: list[str] | None = self.values.get(key)
        is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        if value is not None and not is_list:
            self.refuse(key, "expected a list of names")
        return value

    def optional(self, key: str, kind: type[T]) -> T | None:
        """Returns None if the key is absent or null. A number must be positive."""
        value: Any = self.values.get(key)
        if value is None:
            return None
        if type(value) is not kind and not (kind is float and type(value) is int):
            self.refuse(key, f"expected {kind.__name__}")
        if kind is not bool and isinstance(value, int | float) and not 0 < value <= sys.maxsize:
            self.refuse(key, "expected a positive number below 2**63")
        return kind(value)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.optional(key, kind)
        if value is not None:
            return value
        if default is None:
            raise StartupError(f"{self._file} has no {self._prefix}{key}")
        return default

    def require(self, key: str, *supported: Any) -> Any:
        """Returns the value, which must be one of those supported. The first is the default."""
        value = self.values.get(key)
        if value is not None and value not in supported:
            choices = ", ".join(str(choice) for choice in supported if choice not in _UNSET)
            self.refuse(key, f"supported: {choices}" if choices else "it must be absent")
        return supported[0] if value is None else value

    def forbid(self, *keys: str) -> None:
        """Refuses each of these keys unless it is absent, null, false or empty."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, "it must be absent")

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = repr(self.values.get(key))[:200]
        raise StartupError(
            f"{self._file}: {self._prefix}{key} = {value} is not supported ({reason})"
        )


def end_token_ids(*configs: Mapping[str, Any]) -> list[int]:
    """Returns every end-of-sequence id that any of the configs declares."""
    ids: set[int] = set()
    for config in configs:
        declared = config.get("eos_token_id")
        for value in declared if isinstance(declared, list) else [declared]:
            if type(value) is int:
                ids.add(value)
            elif value is not None:
                raise StartupError(f"eos_token_id = {declared!r} is not an id or a list of ids")
    return sorted(ids)
