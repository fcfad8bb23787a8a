"""One setting: its default, its help, and the rules that `settings.gather` checks."""

import dataclasses
from typing import Any


def setting(default: Any, help: str, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, **rules})
