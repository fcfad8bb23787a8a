"""Declares one setting, as a field of a settings dataclass."""

import dataclasses
from typing import Any


def setting(default: Any, help: str, **rules: Any) -> Any:
    """The rules are an inclusive `range`, or a `pattern` with an optional `hint` for its error.

    With `is_json`, an array or a table in the config file is read as its JSON text.
    """
    return dataclasses.field(default=default, metadata={"help": help, **rules})
