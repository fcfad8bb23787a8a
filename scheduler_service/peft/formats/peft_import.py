"""Reads an adapter that peft saved."""

import re
from collections.abc import Mapping
from typing import BinaryIO

from octavo_api.adapter_folder import PEFT_WEIGHTS
from octavo_api.adapter_pages import part_shapes
from octavo_api.v1.worker_pb2 import AdapterCapacity, AdapterModule
from scheduler_service.peft.formats.fit import check_shape
from scheduler_service.peft.formats.peft_classifier import take_classifier
from scheduler_service.peft.formats.peft_config import PeftConfig
from scheduler_service.peft.formats.peft_experts import take_experts
from scheduler_service.peft.formats.peft_vocabulary import SavedModule, import_vocabulary
from scheduler_service.peft.formats.spellings import WRAPPER, find_module, without_wrappers
from scheduler_service.peft.formats.stored_file import ImportedAdapter, ImportedModule
from scheduler_service.peft.formats.tensors import MAX_HEADER_BYTES, Tensor, read_safetensors
from scheduler_service.peft.refusals import refuse

# A file may have an A and a B for each projection of each of thousands of experts.
_HEADER_BYTES_PER_EXPERT = 512
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_ROUTERS = (".mlp.gate", ".mlp.router")
# These tables give the role of a tensor by the ending of its name, for each kind of module.
_BIAS_ROLES = {"base_layer.bias": "bias", "bias": "bias"}
_DORA_ROLES = {"lora_magnitude_vector": "magnitude", "lora_magnitude_vector.weight": "magnitude"}
_LINEAR_ROLES = {"lora_A.weight": "a", "lora_B.weight": "b", "lora_B.bias": "b_bias", **_DORA_ROLES}
_EMBEDDING_ROLES = {"lora_embedding_A": "a", "lora_embedding_B": "b", **_DORA_ROLES}
# peft writes these for the embedding and the head when it saves "embedding layers".
_WHOLE_ROLES = {
    "token_adapter.trainable_tokens_delta": "rows",
    "token_adapter.base_layer.weight": "base",
    "base_layer.weight": "base",
    "original_module.weight": "base",
    "modules_to_save.weight": "duplicate",
    "modules_to_save.default.weight": "duplicate",
    "weight": "weight",
}
_NORM_ROLES = {"weight": "norm_weight", "bias": "bias"}
_ENDINGS = (*_LINEAR_ROLES, *_EMBEDDING_ROLES, *_WHOLE_ROLES, *_BIAS_ROLES)
# With bias = "all", peft also saves the biases inside the wrapper of a module that it saves whole.
_SPARE_BIAS = re.compile(r"\.(original_module|modules_to_save(\.default)?)\.bias$")
_LOW_RANK_ROLES = ("a", "b", "b_bias", "magnitude")


def import_peft(
    config_file: BinaryIO, weights_file: BinaryIO, capacity: AdapterCapacity
) -> ImportedAdapter:
    config = PeftConfig(config_file)
    served = {module.name: module for module in capacity.modules if not module.num_experts}
    experts = {module.name: module for module in capacity.modules if module.num_experts}
    expert_bytes = _HEADER_BYTES_PER_EXPERT * sum(it.num_experts for it in experts.values())
    tensors = read_safetensors(weights_file, PEFT_WEIGHTS, MAX_HEADER_BYTES + expert_bytes)
    tensors = _with_plain_keys(tensors)
    classifier = take_classifier(tensors, capacity.classifier_layers, config)
    imported = take_experts(tensors, experts, config)
    saved: dict[str, SavedModule] = {}
    for key, tensor in tensors.items():
        if _is_untrained_elsewhere(key, tensors, served, config):
            continue
        spelling, module, role = _identify(key, served, config)
        own = saved.setdefault(module.name, SavedModule(module, spelling, {}))
        if role in own.tensors or own.spelling != spelling:
            raise refuse(key, f"{module.name} is given twice")
        own.tensors[role] = tensor
    for name, own in saved.items():
        _read_scale(own, config)
        if not (own.module.is_embedding or own.module.is_head):
            imported[name] = _import_layer(own)
    imported |= import_vocabulary(saved, capacity, config)
    if not imported:
        raise refuse(PEFT_WEIGHTS, "holds no adapter weights")
    if config.invocation_tokens:
        _check_activated(imported, served)
    return ImportedAdapter(imported | classifier, config.invocation_tokens)


def _with_plain_keys(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops the tensors that only training reads, and the wrappers' names from the other keys."""
    plain: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if _TRAINING_STATE.search(key) or _SPARE_BIAS.search(key):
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
    if ending not in ("A.weight", "B.weight") or config.uses_dora or config.has_lora_bias:
        return False
    b = tensors.get(f"{spelling}.lora_B.weight")
    return b is not None and not find_module(spelling.removeprefix(WRAPPER), served) and b.is_zero()


def _identify(
    key: str, served: Mapping[str, AdapterModule], config: PeftConfig
) -> tuple[str, AdapterModule, str]:
    """Returns a tensor's module, as the file spells it and as it is served, and its role."""
    ending = next((ending for ending in _ENDINGS if key.endswith(f".{ending}")), None)
    if ending is None:
        raise refuse(key, "is not a LoRA tensor, so it would go unused")
    spelling = key.removeprefix(WRAPPER).removesuffix(f".{ending}")
    module = find_module(spelling, served)
    roles = _roles_of(module) if module else {}
    if ending in _WHOLE_ROLES and ending not in roles:
        raise refuse(
            key,
            "modules_to_save is supported only for the embedding, the head, hidden-state norms "
            "and a classification head for SEQ_CLS",
        )
    if module is None:
        raise refuse(key, "the served model has no such module that an adapter can change")
    if ending in _BIAS_ROLES and not module.has_bias:
        raise refuse(key, f"the served model's {module.name} has no bias")
    if ending not in roles:
        raise refuse(key, f"is for another kind of layer than {module.name}")
    if ending == "weight" and not _is_saved(spelling, module, served, config):
        if module.is_norm:
            raise refuse(key, "would go unused, as modules_to_save leaves the module out")
        return spelling, module, "base"
    return spelling, module, roles[ending]


def _roles_of(module: AdapterModule) -> dict[str, str]:
    if module.is_norm:
        return _NORM_ROLES
    if module.is_embedding:
        return _EMBEDDING_ROLES | _WHOLE_ROLES
    return _LINEAR_ROLES | (_WHOLE_ROLES if module.is_head else _BIAS_ROLES)


def _is_saved(
    spelling: str, module: AdapterModule, served: Mapping[str, AdapterModule], config: PeftConfig
) -> bool:
    if config.saves(spelling):
        return True
    # For a tied head, peft's config names only the embedding.
    embeddings = (other.name for other in served.values() if other.is_embedding)
    return module.is_head and config.ties_weights and any(map(config.saves, embeddings))


def _read_scale(saved: SavedModule, config: PeftConfig) -> None:
    """Checks a module's A and B against the config, and notes their rank and scale."""
    spelling, module = saved.spelling, saved.module
    if saved.tensors.keys().isdisjoint(_LOW_RANK_ROLES):
        return
    if config.targets_parameter(f"{spelling}.weight"):
        if not module.name.endswith(_ROUTERS):
            raise refuse("target_parameters", f"names {spelling}, which is no router or expert")
        spelling += ".weight"
    _check_low_rank(spelling, module, saved.tensors, config)
    saved.rank = config.rank(spelling)
    saved.scale = config.scale(spelling, saved.rank)


def _import_layer(saved: SavedModule) -> ImportedModule:
    shapes = part_shapes(saved.module, saved.rank)
    for role, tensor in saved.tensors.items():
        check_shape(tensor, shapes[role], saved.rank if role in ("a", "b") else None)
    return ImportedModule(saved.tensors, saved.scale)


def _check_low_rank(
    spelling: str, module: AdapterModule, group: Mapping[str, Tensor], config: PeftConfig
) -> None:
    label = next(group[role].label for role in _LOW_RANK_ROLES if role in group)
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
    if config.has_lora_bias and "b_bias" not in group and not module.is_embedding:
        raise refuse(label, "lora_bias is set, but the module has no lora_B.bias")
    if "b_bias" in group and not config.has_lora_bias:
        raise refuse(group["b_bias"].label, "would go unused, as lora_bias is not set")
    if "b_bias" in group and config.uses_dora:
        raise refuse("lora_bias", "peft does not allow it together with use_dora")


def _check_activated(
    imported: Mapping[str, ImportedModule], served: Mapping[str, AdapterModule]
) -> None:
    """Refuses whatever peft would apply to the tokens before the invocation too."""
    for name, own in imported.items():
        is_linear = name in served and not served[name].is_embedding
        if not is_linear or own.vocab_size or own.tensors.keys() - {"a", "b", "b_bias"}:
            raise refuse(
                "alora_invocation_tokens",
                f"the adapter changes {name} before the invocation too. An activated adapter may "
                "hold only plain LoRA on linear layers",
            )
