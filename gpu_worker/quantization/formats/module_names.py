"""Matches the names of modules with the lists in a `quantization_config`."""

import fnmatch
import re

from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import older_names

# Files, configs and versions of transformers disagree on these parts of a module's name.
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")


def short_name(module: str) -> str:
    return _WRAPPERS.sub("", module)


def matches(pattern: re.Pattern[str], module: str) -> bool:
    """Returns whether a regular expression matches any of the names that a module has had."""
    return any(pattern.match(name) for name in (module, *older_names(module)))


def lineage(module: str) -> list[str]:
    """Returns the short names of a module and of those that contain it, the innermost first."""
    parts = short_name(module).split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


class Exclusions:
    """The modules left unquantised. Each entry is any run of a name's parts, with wildcards."""

    def __init__(self, config: Config, *keys: str) -> None:
        entries = [short_name(entry) for key in keys for entry in config.names(key) or []]
        self._names = set(entries)
        self._patterns = [re.compile(fnmatch.translate(it)) for it in entries if "*" in it]

    def __contains__(self, module: str) -> bool:
        outer = lineage(module)
        runs = (
            name.split(".", start)[-1] for name in outer for start in range(name.count(".") + 1)
        )
        return not self._names.isdisjoint(runs) or any(
            pattern.match(name) for pattern in self._patterns for name in outer
        )
