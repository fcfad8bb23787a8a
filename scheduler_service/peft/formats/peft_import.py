"""Reads an adapter that peft saved."""

import re
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np

from octavo_api.adapter_folder import PEFT_WEIGHTS
from octavo_api.v1.worker_pb2 import AdapterCapacity, AdapterModule
from scheduler_service.peft.formats.fit import check_base, check_shape, expected_shape
from scheduler_service.peft.formats.peft_config import PeftConfig
from scheduler_service.peft.formats.peft_experts import take_experts
from scheduler_service.peft.formats.spellings import WRAPPER, find_module, without_wrappers
from scheduler_service.peft.formats.stored_file import ImportedModule
from scheduler_service.peft.formats.tensors import MAX_HEADER_BYTES, Tensor, read_safetensors
from scheduler_service.peft.refusals import refuse

# A file may have an A and a B for each projection of each of thousands of experts.
_HEADER_BYTES_PER_EXPERT = 512
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_ROUTERS = (".mlp.gate", ".mlp.router")
_LINEAR_ROLES = {"lora_A.weight": "a", "lora_B.weight": "b"}
_EMBEDDING_ROLES = {"lora_embedding_A": "a", "lora_embedding_B": "b"}
_DORA_ROLES = {"lora_magnitude_vector": "magnitude", "lora_magnitude_vector.weight": "magnitude"}
# peft writes these for the embedding and the head when it saves "embedding layers".
_WHOLE_ROLES = {
    "base_layer.weight": "base",
    "original_module.weight": "base",
    "modules_to_save.weight": "duplicate",
    "modules_to_save.default.weight": "duplicate",
    "weight": "weight",
}
_ENDINGS = (*_LINEAR_ROLES, *_EMBEDDING_ROLES, *_DORA_ROLES, *_WHOLE_ROLES)


def import_peft(
    config_file: BinaryIO, weights_file: BinaryIO, capacity: AdapterCapacity
) -> dict[str, ImportedModule]:
    config = PeftConfig(config_file)
    served = {module.name: module for module in capacity.modules if not module.num_experts}
    experts = {module.name: module for module in capacity.modules if module.num_experts}
    expert_bytes = _HEADER_BYTES_PER_EXPERT * sum(it.num_experts for it in experts.values())
    tensors = read_safetensors(weights_file, PEFT_WEIGHTS, MAX_HEADER_BYTES + expert_bytes)
    tensors = _with_plain_keys(tensors)
    imported = take_experts(tensors, experts, config)
    spellings: dict[str, str] = {}
    groups: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        if _is_untrained_elsewhere(key, tensors, served, config):
            continue
        spelling, module, role = _identify(key, served, config)
        group = groups.setdefault(module.name, {})
        if role in group or spellings.setdefault(module.name, spelling) != spelling:
            raise refuse(key, f"{module.name} is given twice")
        group[role] = tensor
    for name, group in groups.items():
        own = _import_module(spellings[name], served[name], group, config)
        if own.tensors:
            imported[name] = own
    if not imported:
        raise refuse(PEFT_WEIGHTS, "holds no adapter weights")
    _check_embedding_and_head(imported, capacity, config)
    return imported


def _with_plain_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops the tensors that only training reads, and the wrappers' names from the other keys."""
    plain: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if _TRAINING_STATE.search(key):
            continue
        if plain.setdefault(without_wrappers(key), tensor) is not tensor:
            raise refuse(key, "is given twice")
    return plain


def _is_untrained_elsewhere(
    key: str, tensors: Mapping[str, Tensor], served: Mapping[str, AdapterModule], config: PeftConfig
) -> bool:
    """Returns whether a tensor is for a module that cannot be adapted, but leaves it unchanged.

    Training a vision model on text alone leaves every B of its vision encoder at zero.
    """
    spelling, _, ending = key.rpartition(".lora_")
    if ending not in ("A.weight", "B.weight") or config.uses_dora:
        return False
    b = tensors.get(f"{spelling}.lora_B.weight")
    return b is not None and not find_module(spelling.removeprefix(WRAPPER), served) and b.is_zero()


def _identify(
    key: str, served: Mapping[str, AdapterModule], config: PeftConfig
) -> tuple[str, AdapterModule, str]:
    """Returns a tensor's module, as the file spells it and as it is served, and its role."""
    ending = next((ending for ending in _ENDINGS if key.endswith(f".{ending}")), None)
    if key.endswith(".bias"):
        raise refuse(key, "trained biases (bias or lora_bias in the config) are not supported")
    if ending is None:
        raise refuse(key, "is not a LoRA tensor, so it would go unused")
    spelling = key.removeprefix(WRAPPER).removesuffix(f".{ending}")
    module = find_module(spelling, served)
    if ending in _WHOLE_ROLES:
        if module is None or not (module.is_embedding or module.is_head):
            raise refuse(key, "modules_to_save is supported only for the embedding and the head")
        is_copy = ending == "weight" and not _is_saved(spelling, module, served, config)
        return spelling, module, "base" if is_copy else _WHOLE_ROLES[ending]
    if module is None:
        raise refuse(key, "the served model has no such module that an adapter can change")
    roles = (_EMBEDDING_ROLES if module.is_embedding else _LINEAR_ROLES) | _DORA_ROLES
    if ending not in roles:
        raise refuse(key, f"is for another kind of layer than {module.name}")
    return spelling, module, roles[ending]


def _is_saved(
    spelling: str, module: AdapterModule, served: Mapping[str, AdapterModule], config: PeftConfig
) -> bool:
    if config.saves(spelling):
        return True
    # For a tied head, peft's config names only the embedding.
    embeddings = (other.name for other in served.values() if other.is_embedding)
    return module.is_head and config.ties_weights and any(map(config.saves, embeddings))


def _import_module(
    spelling: str, module: AdapterModule, group: dict[str, Tensor], config: PeftConfig
) -> ImportedModule:
    is_low_rank = bool(group.keys() & {"a", "b", "magnitude"})
    if is_low_rank and config.targets_parameter(f"{spelling}.weight"):
        if not module.name.endswith(_ROUTERS):
            raise refuse("target_parameters", f"names {spelling}, which is no router or expert")
        spelling += ".weight"
    rank = config.rank(spelling) if is_low_rank else 0
    if is_low_rank:
        _check_low_rank(spelling, module, group, config)
    for role, tensor in group.items():
        shape = expected_shape(module, "weight" if role in ("base", "duplicate") else role, rank)
        check_shape(tensor, shape, rank if role in ("a", "b") else None)
    duplicate = group.pop("duplicate", None)
    if duplicate and not ("weight" in group and duplicate.digests() == group["weight"].digests()):
        raise refuse(duplicate.label, f"is not the same as {spelling}.weight")
    digests = {}
    if base := group.pop("base", None):
        digests = base.digests()
        check_base(base.label, digests, module)
    return ImportedModule(group, config.scale(spelling, rank) if is_low_rank else 1.0, digests)


def _check_low_rank(
    spelling: str, module: AdapterModule, group: Mapping[str, Tensor], config: PeftConfig
) -> None:
    label = next(group[role].label for role in ("a", "b", "magnitude") if role in group)
    if not {"a", "b"} <= group.keys():
        raise refuse(label, "the module needs both its A and its B")
    if "weight" in group:
        raise refuse(group["weight"].label, "the module also has an A and a B")
    field = None if config.targets_parameter(spelling) else config.field_that_omits(spelling)
    if field and not (module.is_head and config.ties_weights):
        raise refuse(label, f"would go unused, as {field} leaves the module out")
    if config.uses_dora and "magnitude" not in group:
        raise refuse(label, "use_dora is set, but the module has no lora_magnitude_vector")
    if "magnitude" in group and not config.uses_dora:
        raise refuse(group["magnitude"].label, "would go unused, as use_dora is not set")


def _check_embedding_and_head(
    imported: Mapping[str, ImportedModule], capacity: AdapterCapacity, config: PeftConfig
) -> None:
    """Checks that the file has whatever the config promises for the embedding and the head."""
    ends = [module for module in capacity.modules if module.is_embedding or module.is_head]
    tensors = [imported[end.name].tensors if end.name in imported else {} for end in ends]
    for end, own in zip(ends, tensors, strict=True):
        if config.saves(end.name) and "weight" not in own:
            raise refuse("modules_to_save", f"names {end.name}, whose weight is not in the file")
    is_tied = len(ends) == 2 and ends[0].weight_digest == ends[1].weight_digest
    if config.ties_weights and is_tied and not _are_tied(*tensors):
        raise refuse("ensure_weight_tying", "the embedding's and the head's tensors differ")


def _are_tied(one: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> bool:
    if one.keys() != other.keys():
        return False
    if "weight" in one:
        return one["weight"].digests() == other["weight"].digests()
    return not one or all(
        np.array_equal(one[part].values(), other[opposite].values().T)
        for part, opposite in (("a", "b"), ("b", "a"))
    )
