"""The architectures that can be served: those in the FAMILIES of each module in this folder."""

import importlib
import pkgutil
from functools import cache

from gpu_worker import models
from gpu_worker.loading.config import Config
from gpu_worker.models.base import Family, ModelSpec


@cache
def families() -> dict[str, Family]:
    """Returns each family by its `model_type`."""
    names = (f"{models.__name__}.{it.name}" for it in pkgutil.iter_modules(models.__path__))
    found = (getattr(importlib.import_module(name), "FAMILIES", {}) for name in names)
    return dict(sorted(item for own in found for item in own.items()))


def family_of(config: Config) -> Family:
    config.get("model_type", str)
    return families()[config.require("model_type", *families())]


def read_spec(config: Config) -> tuple[str, ModelSpec]:
    """Returns the name of the model's class in transformers, and its checked config."""
    supported = [name for family in families().values() for name in family.architectures]
    if not any(_declares(config, name) for name in supported):
        config.refuse("architectures", f"supported: {', '.join(supported)}")
    family = family_of(config)
    architecture = next((name for name in family.architectures if _declares(config, name)), None)
    if architecture is None:
        wanted = " or ".join(family.architectures)
        config.refuse("architectures", f"its model_type calls for {wanted}")
    config.require("is_causal", True)
    return architecture, family.read_spec(config)


def _declares(config: Config, architecture: str) -> bool:
    """Returns whether `architectures` allows this class. An absent list allows any.

    Trainers save the name of the subclass that they trained, such as FSDPQwen2ForCausalLM, and
    transformers loads the plain class for it. A class that comes with its own code is not plain.
    """
    declared = config.names("architectures")
    if not declared or architecture in declared:
        return True
    code = config.section("auto_map").values.values()
    custom = tuple({str(path).rpartition(".")[2] for path in code} - {architecture})
    return any(
        name.lower().endswith(architecture.lower()) and not name.endswith(custom)
        for name in declared
    )
