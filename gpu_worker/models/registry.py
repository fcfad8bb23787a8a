"""The architectures that can be served: those in the FAMILIES of each module in this folder."""

import importlib
import pkgutil
from functools import cache

from gpu_worker import models
from gpu_worker.loading.config import Config
from gpu_worker.models.base import Family, ModelSpec


@cache
def families() -> dict[str, Family]:
    """By model type."""
    names = (f"{models.__name__}.{it.name}" for it in pkgutil.iter_modules(models.__path__))
    found = (getattr(importlib.import_module(name), "FAMILIES", {}) for name in names)
    return dict(sorted(item for own in found for item in own.items()))


def read_spec(config: Config) -> tuple[str, ModelSpec]:
    """The architecture's name and its checked config."""
    supported = [name for family in families().values() for name in family.architectures]
    declared = config.names("architectures")
    if declared and not any(name in declared for name in supported):
        config.refuse("architectures", f"supported: {', '.join(supported)}")
    config.get("model_type", str)
    own, read = families()[config.require("model_type", *families())]
    architecture = next((name for name in own if not declared or name in declared), None)
    if architecture is None:
        config.refuse("architectures", f"its model_type calls for {' or '.join(own)}")
    config.require("is_causal", True)
    return architecture, read(config)
