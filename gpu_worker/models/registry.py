"""Chooses how a model is served: by the FAMILIES of a module in this folder, or by the fallback."""

import importlib
import pkgutil
from collections.abc import Sequence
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


def overflows_float16(config: Config) -> bool:
    """Returns whether the model's published weights are known to give activations above 65504."""
    types = [str(it.values.get("model_type")) for it in (config, config.section("text_config"))]
    # Every Gemma does, with or without a file here.
    return any(
        "gemma" in it or (it in families() and families()[it].overflows_float16) for it in types
    )


def read_spec(config: Config, model_impl: str = "auto") -> tuple[str, ModelSpec]:
    """Returns the name of the model's class in transformers, and its checked config."""
    family = families().get(config.get("model_type", str))
    if model_impl == "native" or (model_impl == "auto" and family and _is_own(config, family)):
        return _read_own_spec(config)
    return _read_traced_spec(config, families() if model_impl == "auto" else {})


def _is_own(config: Config, family: Family) -> bool:
    """An encoder's type may also have a decoder class, such as BartForCausalLM, which we lack."""
    declared = config.names("architectures") or []
    is_decoder = any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in declared)
    return not is_decoder or any(_declares(config, name) for name in family.architectures)


def _read_traced_spec(config: Config, own: dict[str, Family]) -> tuple[str, ModelSpec]:
    # These import transformers, which takes seconds.
    from gpu_worker.models.fallback.model import read_traced_spec
    from gpu_worker.models.fallback.skeleton import class_names

    if not (names := class_names(config.get("model_type", str))):
        config.refuse(
            "model_type",
            "the installed transformers has no such decoder, and a model's own code is never run",
        )
    architecture = _declared_class(config, names)
    return architecture, read_traced_spec(config, architecture, own)


def _read_own_spec(config: Config) -> tuple[str, ModelSpec]:
    supported = [name for family in families().values() for name in family.architectures]
    if not any(_declares(config, name) for name in supported):
        config.refuse("architectures", f"supported: {', '.join(supported)}")
    family = families()[config.require("model_type", *families())]
    return _declared_class(config, family.architectures), family.read_spec(config)


def _declared_class(config: Config, names: Sequence[str]) -> str:
    architecture = next((name for name in names if _declares(config, name)), None)
    if architecture is None:
        config.refuse("architectures", f"its model_type calls for {' or '.join(names)}")
    config.require("is_causal", True)
    return architecture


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
