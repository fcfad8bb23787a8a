"""A tiny random model of each family that must pass tests/integration/models/test_families.py.

To add a family, write a function that makes transformers' model, and list it in FAMILIES.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import gpt_oss
from tests.support.causal_types import tiny_causal_model
from tests.support.recurrent import VOCAB_SIZE, recurrent_model
from tests.support.vision import tiny_text_config, tiny_vision_model


def save_pretrained(model, folder):
    model.save_pretrained(folder)


@dataclass(frozen=True)
class Family:
    make: Callable  # returns transformers' model, in float32 and with sizes that two ranks divide
    save: Callable = save_pretrained  # writes it to a folder with the published files' names
    adapter: dict = field(default_factory=lambda: {"target_modules": "all-linear"})  # LoraConfig's
    has_drafts: bool = True


@torch.no_grad()
def random_model(model_type, **values):
    """Norms and biases are random too: at their defaults, ignoring them would go unnoticed."""
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if "vision_config" in values else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(model_type, **values))
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            # Some heads then remember for hundreds of tokens, and others for one.
            tensor.copy_(torch.linspace(-5, 1, len(tensor))[torch.randperm(len(tensor))])
        elif tensor.ndim == 1:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
        else:
            tensor.normal_(0, 1.4 * tensor.shape[-1] ** -0.5)
    return model.eval()


_SHARED = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "eos_token_id": 2,
}
_QWEN = _SHARED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_QWEN_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 24,
}
_QWEN_ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
    "mrope_interleaved": True,
    "mrope_section": [2, 1, 1],
}
_NEMOTRON = _SHARED | {
    "hybrid_override_pattern": "M-*EME",
    "n_groups": 2,
    "mamba_num_heads": 6,
    "mamba_head_dim": 8,
    "ssm_state_size": 16,
    "chunk_size": 32,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
}


def qwen3_5(model_type, **overrides):
    """A `model_type` that does not end in "_text" has a vision encoder too."""
    text = _QWEN | {"rope_parameters": dict(_QWEN_ROPE)}
    text |= (_QWEN_EXPERTS if "moe" in model_type else {}) | overrides
    if model_type.endswith("_text"):
        return random_model(model_type, **text)
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "num_position_embeddings": 16,
        "out_hidden_size": text["hidden_size"],
    }
    # No test's prompt has ids this low.
    ids = {"image_token_id": 1, "video_token_id": 0}
    return random_model(model_type, text_config=text, vision_config=vision, **ids)


def qwen3_next(**overrides):
    return random_model("qwen3_next", **_QWEN | _QWEN_EXPERTS | overrides)


def nemotron_h(**overrides):
    model = random_model("nemotron_h", **_NEMOTRON | overrides)
    # Older versions of transformers, such as 5.23, ignore this key and clamp to `time_step_min`.
    # That changes long prompts' answers by more than bfloat16 does.
    for module in model.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = model.config.time_step_limit
    return model


def traced(model_type, **overrides):
    return tiny_causal_model(model_type, max_position_embeddings=512, **overrides)


def with_images(name):
    return tiny_vision_model(name).model


def gemma4_text(name):
    """Gemma 4's images have more tokens than the test's steps, so this has no vision encoder."""
    return random_model("gemma4_text", **tiny_text_config(name))


def save_with_prediction_layer(model, folder, **options):
    """Published files have a layer for multi-token prediction, which transformers leaves out."""
    model.save_pretrained(folder, **options)
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": torch.ones(4, 4)}, path, {"format": "pt"})


def _adapter(modules, parameters=""):
    return {"target_modules": modules.split(), "target_parameters": parameters.split() or None}


_ATTENTION = "q_proj k_proj v_proj o_proj"
_QWEN_MIXERS = f"{_ATTENTION} in_proj_qkv in_proj_z in_proj_b in_proj_a out_proj"
_QWEN_MLP = "gate_proj up_proj down_proj"
_LANGUAGE_MODEL = {"target_modules": ".*language_model.*(self_attn|mlp)\\.[a-z]+_proj"}

FAMILIES = {
    "qwen3_5": Family(
        partial(qwen3_5, "qwen3_5", attention_bias=True),
        save_with_prediction_layer,
        _adapter(f"{_QWEN_MIXERS} {_QWEN_MLP}") | {"use_dora": True},
    ),
    "qwen3_5_moe": Family(
        partial(qwen3_5, "qwen3_5_moe"),
        # Its published experts are stacked.
        partial(save_with_prediction_layer, save_original_format=False),
        _adapter(f"{_QWEN_MIXERS} shared_expert_gate", "experts.gate_up_proj experts.down_proj"),
    ),
    "qwen3_next": Family(
        partial(qwen3_next, mlp_only_layers=[1], norm_topk_prob=False),
        save_with_prediction_layer,
        _adapter(f"{_ATTENTION} in_proj_qkvz in_proj_ba out_proj"),
    ),
    "nemotron_h": Family(
        nemotron_h,
        save_with_prediction_layer,
        _adapter(f"{_ATTENTION} in_proj", "experts.up_proj experts.down_proj"),
    ),
    "gemma3": Family(partial(with_images, "gemma3"), adapter=_LANGUAGE_MODEL),
    "gemma4": Family(partial(gemma4_text, "gemma4")),
    "gemma4_moe": Family(
        partial(gemma4_text, "gemma4_moe"),
        adapter=_adapter(
            f"{_ATTENTION} {_QWEN_MLP} proj", "experts.gate_up_proj experts.down_proj"
        ),
    ),
    "gemma4_small": Family(partial(gemma4_text, "gemma4_small")),
    "qwen2_5_vl": Family(partial(with_images, "qwen2_5_vl"), adapter=_LANGUAGE_MODEL),
    "qwen3_vl": Family(partial(with_images, "qwen3_vl"), adapter=_LANGUAGE_MODEL),
    "qwen3_vl_moe": Family(partial(with_images, "qwen3_vl_moe"), adapter=_LANGUAGE_MODEL),
    "gpt_oss": Family(gpt_oss.tiny_gpt_oss, gpt_oss.save_mxfp4, gpt_oss.ADAPTER),
    # These two have no file of ours.
    "glm4_moe": Family(
        partial(traced, "glm4_moe", use_qk_norm=True, attention_bias=True),
        adapter=_adapter(_ATTENTION, "experts.gate_up_proj experts.down_proj"),
    ),
    "phi3": Family(partial(traced, "phi3", sliding_window=None)),
    "mamba": Family(
        partial(recurrent_model, "mamba"), adapter=_adapter("in_proj x_proj"), has_drafts=False
    ),
    "recurrent_gemma": Family(
        partial(recurrent_model, "recurrent_gemma", num_attention_heads=2), has_drafts=False
    ),
}
