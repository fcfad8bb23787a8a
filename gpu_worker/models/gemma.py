"""Gemma 2 and Gemma 3."""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.adaptable import Adapt
from gpu_worker.layers.attention import SelfAttention
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.mlp import GatedMlp
from gpu_worker.layers.norm import RmsNorm
from gpu_worker.layers.rope import Rope, read_rope, read_ropes
from gpu_worker.loading.attention_config import (
    FULL,
    SLIDING,
    read_head_dim,
    read_layer_kv_heads,
    read_layer_windows,
)
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model, ModelSpec
from gpu_worker.models.decoder import Decoder, Layer, ProjectedAttention
from gpu_worker.vision.gemma import Gemma3Vision
from octavo_kernels.elementwise import soft_cap
from octavo_kernels.runtime.tensors import HeadNorm

# These are transformers' defaults for keys that config.json omits.
_SHARED = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_DEFAULTS = {
    2: _SHARED
    | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
    3: _SHARED | {"vocab_size": 262208, "max_position_embeddings": 131072},
}


@dataclass(frozen=True)
class GemmaSpec(ModelSpec):
    norm_eps: float
    has_attention_bias: bool
    has_head_norm: bool
    attention_scale: float
    # A soft cap of 0 turns the cap off.
    attention_cap: float
    logit_cap: float
    prefix: str = "model."  # of every tensor but the head

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Gemma(self, weights, shard)


def read_spec(config: Config, version: int) -> GemmaSpec:
    config = config.with_defaults(_DEFAULTS[version])
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
    config.require("use_bidirectional_attention", False)
    config.require("per_layer_config", None, {})
    attention_cap = config.optional("attn_logit_softcapping", float) or 0.0
    if attention_cap and version == 3:
        config.refuse("attn_logit_softcapping", "transformers' Gemma 3 would not apply it")
    head_dim, windows = read_head_dim(config), _layer_windows(config, version)
    full, sliding = _ropes(config, version, head_dim)
    return GemmaSpec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=config.get("hidden_size", int),
        num_heads=config.get("num_attention_heads", int),
        head_dim=head_dim,
        max_positions=full.max_positions,
        layer_kv_heads=read_layer_kv_heads(config),
        layer_windows=windows,
        layer_ropes=tuple(sliding if window else full for window in windows),
        mlp_size=config.get("intermediate_size", int),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        is_tied=config.get("tie_word_embeddings", bool, True),
        has_attention_bias=config.get("attention_bias", bool, False),
        has_head_norm=version == 3,
        attention_scale=config.get("query_pre_attn_scalar", float) ** -0.5,
        attention_cap=attention_cap,
        logit_cap=config.optional("final_logit_softcapping", float) or 0.0,
    )


def _read_multimodal(config: Config) -> GemmaSpec:
    text = config.section("text_config")
    # transformers' multimodal class would not apply the cap.
    text.forbid("final_logit_softcapping")
    own = read_spec(text, version=3)
    return replace(
        own,
        prefix="model.language_model.",
        is_tied=config.get("tie_word_embeddings", bool, True),
        vision=Gemma3Vision.read(config, own.vocab_size, own.hidden_size),
    )


def _layer_windows(config: Config, version: int) -> tuple[int, ...]:
    if declared := read_layer_windows(config, config.optional("sliding_window", int) or 0):
        return declared
    period = config.get("sliding_window_pattern", int, 6) if version == 3 else 2
    numbers = range(1, config.get("num_hidden_layers", int) + 1)
    return tuple(config.get("sliding_window", int) if n % period else 0 for n in numbers)


def _ropes(config: Config, version: int, head_dim: int) -> tuple[Rope, Rope]:
    """Return the RoPE of the full-attention layers, and that of the sliding-window ones."""
    if version == 2:
        rope = read_rope(config, head_dim)
        return rope, rope
    thetas = {
        FULL: config.get("rope_theta", float, 1e6),
        SLIDING: config.get("rope_local_base_freq", float, 1e4),
    }
    ropes = read_ropes(config, head_dim, thetas)
    return ropes[FULL], ropes[SLIDING]


def read_norm(weights: Weights, name: str, width: int) -> Tensor:
    """Gemma's norm scales by 1 plus its weight, a sum that would lose digits in 16 bits."""
    return 1 + weights.read(f"{name}.weight", width).float()


def _load_layer(spec: GemmaSpec, weights: Weights, shard: Shard, index: int) -> Layer:
    own_index = shard.layers(spec.num_layers).index(index)
    prefix, hidden = f"{spec.prefix}layers.{index}.", spec.hidden_size
    attn, norm = f"{prefix}self_attn.", partial(RmsNorm, weights, eps=spec.norm_eps, shift=1)
    projection = partial(Linear.load, weights, attn, has_bias=spec.has_attention_bias)
    q_size, kv_size = spec.num_heads * spec.head_dim, spec.layer_kv_heads[index] * spec.head_dim
    qkv = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
    head_norm = None
    if spec.has_head_norm:
        query_norm, key_norm = (norm(f"{attn}{it}_norm", spec.head_dim).weight for it in "qk")
        head_norm = HeadNorm(query_norm, key_norm, spec.norm_eps)
    attention_norm = norm(f"{prefix}input_layernorm", hidden)
    attention = ProjectedAttention(
        projection(hidden, qkv, ColumnParallel(shard, spec.head_dim)),
        SelfAttention(own_index, spec.attention_scale, head_norm, spec.attention_cap),
    )
    output = projection(q_size, {"o_proj": hidden}, RowParallel(shard))
    output_norm = norm(f"{prefix}post_attention_layernorm", hidden)
    mlp_norm = norm(f"{prefix}pre_feedforward_layernorm", hidden)
    mlp = GatedMlp.load(weights, f"{prefix}mlp.", (hidden, spec.mlp_size), shard, is_gelu=True)
    down_norm = norm(f"{prefix}post_feedforward_layernorm", hidden)
    return Layer(attention_norm, attention, output, mlp_norm, mlp, (output_norm, down_norm))


class Gemma(Decoder):
    def __init__(self, spec: GemmaSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        hidden, embedding = spec.hidden_size, f"{spec.prefix}embed_tokens"
        self._logit_cap = spec.logit_cap
        self._load_embedding(weights, embedding, scale=hidden**0.5)
        self._layers = [_load_layer(spec, weights, shard, i) for i in shard.layers(spec.num_layers)]
        if shard.is_last:
            self._norm = RmsNorm(weights, f"{spec.prefix}norm", hidden, spec.norm_eps, shift=1)
            self._load_head(weights, embedding)

    def logits(self, hidden: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        logits = super().logits(hidden, adapt, out)
        return soft_cap(logits, self._logit_cap) if self._logit_cap else logits


FAMILIES = {
    "gemma2": Family(("Gemma2ForCausalLM",), partial(read_spec, version=2), overflows_float16=True),
    "gemma3": Family(("Gemma3ForConditionalGeneration",), _read_multimodal, overflows_float16=True),
    "gemma3_text": Family(
        ("Gemma3ForCausalLM",), partial(read_spec, version=3), overflows_float16=True
    ),
}
