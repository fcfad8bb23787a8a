"""Reads the classification head that peft saves with an adapter for SEQ_CLS."""

import re
from collections.abc import Mapping, Sequence

from octavo_api.adapter_pages import classifier_problem
from octavo_api.v1.worker_pb2 import AdapterModule
from scheduler_service.peft.formats.peft_config import PeftConfig
from scheduler_service.peft.formats.spellings import WRAPPER, find_module
from scheduler_service.peft.formats.stored_file import ImportedModule
from scheduler_service.peft.formats.tensors import Tensor
from scheduler_service.peft.refusals import refuse

_KEY = re.compile(r"(.+?)\.(?:base_layer\.)?(weight|bias|lora_A\.weight|lora_B\.weight)")
_PARTS = {"weight": "weight", "bias": "bias", "lora_A.weight": "a", "lora_B.weight": "b"}
# A raw state dict has the trained copy of a module under the first name, and the untrained one
# under the second.
_TRAINED_COPY, _UNTRAINED_COPY = re.compile(r"\.modules_to_save(\.default)?\b"), ".original_module."


def take_classifier(
    tensors: dict[str, Tensor], layers: Sequence[AdapterModule], config: PeftConfig
) -> dict[str, ImportedModule]:
    """Removes a head's tensors from `tensors`, and returns its modules by their served names."""
    if not config.classifies_sequences:
        return {}
    if not layers:
        raise refuse("task_type", "the served model takes no classification head")
    served = {layer.name: layer for layer in layers}
    found: dict[str, dict[str, Tensor]] = {}
    spellings: dict[str, str] = {}
    for key in list(tensors):
        plain = _TRAINED_COPY.sub("", key.removeprefix(WRAPPER)).replace(_UNTRAINED_COPY, ".")
        if not ((match := _KEY.fullmatch(plain)) and (layer := find_module(match[1], served))):
            continue
        tensor, parts = tensors.pop(key), found.setdefault(layer.name, {})
        spellings[layer.name] = match[1]
        if _UNTRAINED_COPY not in key and parts.setdefault(_PARTS[match[2]], tensor) is not tensor:
            raise refuse(key, "is given twice")
    found = {name: parts for name, parts in found.items() if parts}
    shapes = {name: {part: it.shape for part, it in own.items()} for name, own in found.items()}
    if found and (problem := classifier_problem(shapes, layers)):
        raise refuse(*problem)
    return {
        name: ImportedModule(
            parts,
            _scale(spellings[name], parts, config),
            is_classifier=True,
            num_labels=0 if served[name].num_outputs else parts["weight"].shape[0],
        )
        for name, parts in found.items()
    }


def _scale(spelling: str, parts: Mapping[str, Tensor], config: PeftConfig) -> float:
    if "a" not in parts:
        return 1.0
    if parts["a"].shape[0] != (rank := config.rank(spelling)):
        raise refuse(parts["a"].label, f"does not have the rank {rank}, from r or rank_pattern")
    return config.scale(spelling, rank)
