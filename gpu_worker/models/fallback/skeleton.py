"""Builds transformers' module with small random stand-ins for its weights.

It takes a few megabytes whatever the model's size, so it can be traced and checked before any
weight is fetched.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import configuration_auto, modeling_auto

from gpu_worker.loading.config import Config
from gpu_worker.models.fallback.graph import TRACED_DTYPE, UnsupportedError

_CLASS_NAMES = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
# These keys of config.json choose transformers' kernels and loaders, which are not used.
_UNUSED_KEYS = re.compile(r"_?(attn|experts)_implementation|(quantization|compression)_config")
_CONTEXT_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")
_DEFAULT_CONTEXT = 32768
_build_part = AutoModel.from_config


@dataclass(frozen=True)
class Skeleton:
    module: PreTrainedModel
    max_positions: int
    # These two hold the tensors that a checkpoint stores. Tied names have the same stand-in.
    stand_ins: dict[str, Tensor]
    defaults: dict[str, Tensor]  # what transformers makes for those that a checkpoint may lack


def class_names(model_type: str) -> list[str]:
    """List transformers' classes that generate text for this model type."""
    return list(dict.fromkeys(it[model_type] for it in _CLASS_NAMES if model_type in it))


def build_skeleton(config: Config, class_name: str) -> Skeleton:
    """Only classes of the installed transformers are built, so none of a model's own code runs."""
    kind: type[PreTrainedModel] = getattr(transformers, class_name)
    config_class = configuration_auto.CONFIG_MAPPING[config.values["model_type"]]
    values = _without_unused_keys(copy.deepcopy(dict(config.values)))
    own = config_class.from_dict(config_class._decode_special_floats(values))
    if own.is_encoder_decoder:
        raise UnsupportedError("it has an encoder, and only decoders are traced")
    if kind.config_class is own.sub_configs.get("text_config"):
        own = own.get_text_config()
    with torch.device("meta"), patch.object(AutoModel, "from_config", part_or_nothing):
        module = kind._from_config(
            own, dtype=TRACED_DTYPE, attn_implementation="eager", experts_implementation="eager"
        )
    stand_ins, defaults = _fill(module.eval())
    max_positions = _context(own.get_text_config(decoder=True))
    for part in module.modules():
        _hold_frequencies(part)
    return Skeleton(module, max_positions, stand_ins, defaults)


def part_or_nothing(config: PreTrainedConfig, **options: Any) -> nn.Module:
    """Leave out a vision encoder that needs a further library, as Gemma 3n's needs timm."""
    try:
        part: nn.Module = _build_part(config, **options)
    except ImportError:
        return nn.Module()
    return part


def _without_unused_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_unused_keys(it) if isinstance(it, dict) else it
        for key, it in values.items()
        if not _UNUSED_KEYS.fullmatch(str(key))
    }


def _fill(module: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Compute the buffers as loading a checkpoint does, and put in the stand-ins."""
    for part in module.modules():
        for name, buffer in part.named_buffers(recurse=False):
            if buffer.is_meta:
                part._buffers[name] = torch.zeros_like(buffer, device="cpu")
    for parameter in module.parameters():
        parameter._is_hf_initialized = True
    module.initialize_weights()

    generator, kept = torch.Generator().manual_seed(0), module._keep_in_fp32_modules_strict
    stand_ins: dict[str, Tensor] = {}
    defaults, made = {}, {}
    # The list keeps each original alive, so that its id is not reused.
    for name, original in [*module.state_dict(keep_vars=True).items()]:
        if not original.is_floating_point():
            continue
        if not isinstance(original, nn.Parameter):
            defaults[name] = original
        if id(original) not in made:
            is_float32 = any(re.search(it, name) for it in kept or ())
            dtype = torch.float32 if is_float32 else original.dtype
            made[id(original)] = _stand_in(original.shape, dtype, generator)
        owner, _, attribute = name.rpartition(".")
        stand_ins[name] = made[id(original)]
        setattr(module.get_submodule(owner), attribute, stand_ins[name])
    return stand_ins, defaults


def _stand_in(shape: torch.Size, dtype: torch.dtype, generator: torch.Generator) -> nn.Parameter:
    """Each row of a matrix is the one before it shifted by one, so all rows share their memory."""
    values = torch.randn(sum(shape) + 1, generator=generator).to(dtype)
    values = values * shape[-1] ** -0.5 if len(shape) > 1 else 0.25 * values + 0.75
    return nn.Parameter(values.as_strided(shape, [1] * len(shape)), requires_grad=False)


def in_float32(stand_in: Tensor) -> Tensor:
    """Convert a stand-in, and keep its rows' memory shared."""
    values = stand_in.detach().as_strided([sum(stand_in.shape) + 1], [1])
    return values.float().as_strided(stand_in.shape, stand_in.stride())


def _context(text: PreTrainedConfig) -> int:
    """Return the longest context in which a token's keys do not depend on the tokens after it."""
    declared = next(filter(None, (getattr(text, key, None) for key in _CONTEXT_KEYS)), None)
    limit = declared if isinstance(declared, int) and declared > 0 else _DEFAULT_CONTEXT
    ropes = getattr(text, "rope_parameters", None) or {}
    limits = []
    for rope in [it for it in ropes.values() if isinstance(it, dict)] or [ropes]:
        trained = rope.get("original_max_position_embeddings") or limit
        if rope.get("rope_type") == "longrope":
            # Past this length, transformers turns every earlier token by other frequencies too.
            limits.append(min(limit, trained))
        elif rope.get("rope_type") == "yarn":
            limits.append(max(limit, int(trained * (rope.get("factor") or 1))))
        else:
            limits.append(limit)
    return min(limits)


def _hold_frequencies(part: nn.Module) -> None:
    """Stop a RoPE module from looking for lengths past the context, which reads the device."""

    def held(kind: str) -> str:
        return "default" if kind in ("dynamic", "longrope") else kind

    kinds = getattr(part, "rope_type", None)
    if isinstance(kinds, dict):
        kinds.update({key: held(it) for key, it in kinds.items()})
    elif isinstance(kinds, str) and hasattr(part.forward, "__wrapped__"):
        vars(part)["rope_type"] = held(kinds)
