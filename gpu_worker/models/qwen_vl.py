"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: a Qwen with multimodal RoPE, after a vision encoder."""

from dataclasses import replace
from functools import partial

from gpu_worker.loading.config import Config
from gpu_worker.models import llama, mixtral
from gpu_worker.models.base import Family
from gpu_worker.vision.mrope import consecutive_axes, interleaved_axes, without_mrope
from gpu_worker.vision.qwen import Qwen2Vision, Qwen3Vision, Qwen25Vision

_PREFIX = "model.language_model."
# These are transformers' defaults for keys that config.json omits, where the text models' differ.
_QWEN2 = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_QWEN3 = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_QWEN3_MOE = _QWEN3 | {
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts_per_tok": 4,
}


def _read_qwen2(config: Config, kind: type[Qwen2Vision | Qwen25Vision]) -> llama.LlamaSpec:
    # Older files have the language model's keys at the top level.
    text = config.section("text_config") if config.values.get("text_config") else config
    own = llama.read_spec(without_mrope(text).with_defaults(_QWEN2), "qwen2")
    axes = consecutive_axes(text, [16, 24, 24], own.head_dim // 2)
    return replace(
        own,
        prefix=_PREFIX,
        is_tied=own.is_tied or config.get("tie_word_embeddings", bool, False),
        vision=kind.read(config, own.vocab_size, own.hidden_size, axes),
    )


def _read_qwen3(config: Config, has_experts: bool) -> llama.LlamaSpec:
    text = config.section("text_config")
    # transformers' classes for these models read neither key.
    plain = without_mrope(text).with_values({"use_sliding_window": False, "norm_topk_prob": True})
    own: llama.LlamaSpec
    if has_experts:
        own = mixtral.read_qwen_spec(plain.with_defaults(_QWEN3_MOE))
    else:
        own = llama.read_spec(plain.with_defaults(_QWEN3), "qwen3")
    axes = interleaved_axes(text, [24, 20, 20], own.head_dim // 2)
    return replace(
        own,
        prefix=_PREFIX,
        is_tied=config.get("tie_word_embeddings", bool, False),
        vision=Qwen3Vision.read(config, own.vocab_size, own.hidden_size, axes),
    )


FAMILIES = {
    "qwen2_vl": Family(
        ("Qwen2VLForConditionalGeneration",), partial(_read_qwen2, kind=Qwen2Vision)
    ),
    "qwen2_5_vl": Family(
        ("Qwen2_5_VLForConditionalGeneration",), partial(_read_qwen2, kind=Qwen25Vision)
    ),
    "qwen3_vl": Family(
        ("Qwen3VLForConditionalGeneration",), partial(_read_qwen3, has_experts=False)
    ),
    "qwen3_vl_moe": Family(
        ("Qwen3VLMoeForConditionalGeneration",), partial(_read_qwen3, has_experts=True)
    ),
}
