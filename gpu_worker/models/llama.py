"""The Llama family: Llama 2 and 3, SmolLM2, Mistral, Qwen2 and Qwen3. Others borrow its wiring."""

from dataclasses import dataclass, field, replace
from functools import partial

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.attention import SelfAttention
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.mlp import GatedMlp, Mlp
from gpu_worker.layers.norm import RmsNorm
from gpu_worker.layers.rope import Rope, read_rope
from gpu_worker.loading.attention_config import (
    read_head_dim,
    read_layer_kv_heads,
    read_layer_windows,
)
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model, ModelSpec
from gpu_worker.models.decoder import Decoder, Layer, ProjectedAttention
from octavo_kernels.runtime.tensors import HeadNorm

# These are transformers' defaults for keys that config.json omits.
_SHARED = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN = _SHARED | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS = {
    "llama": _SHARED
    | {"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048},
    "mistral": _SHARED
    | {
        "vocab_size": 32000,
        "intermediate_size": 14336,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}


@dataclass(frozen=True)
class LlamaSpec(ModelSpec):
    norm_eps: float
    has_qkv_bias: bool
    has_output_bias: bool
    has_mlp_bias: bool
    has_head_norm: bool
    has_output_norms: bool = field(default=False, kw_only=True)  # after attention and the MLP
    has_sinks: bool = field(default=False, kw_only=True)  # a learned logit for each head
    prefix: str = field(default="model.", kw_only=True)  # of every tensor but the head

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Llama(self, weights, shard)

    def load_mlp(self, weights: Weights, shard: Shard, index: int) -> Mlp:
        prefix, sizes = f"{self.prefix}layers.{index}.mlp.", (self.hidden_size, self.mlp_size)
        return GatedMlp.load(weights, prefix, sizes, shard, has_bias=self.has_mlp_bias)


def read_spec(config: Config, family: str) -> LlamaSpec:
    config = config.with_defaults(_DEFAULTS[family])
    has_bias = family in ("llama", "qwen3") and config.get("attention_bias", bool, False)
    return replace(
        read_plain_spec(config, read_rope(config, read_head_dim(config))),
        layer_windows=_layer_windows(config, family),
        has_qkv_bias=has_bias or family == "qwen2",
        has_output_bias=has_bias,
        has_mlp_bias=family == "llama" and config.get("mlp_bias", bool, False),
        has_head_norm=family == "qwen3",
    )


def read_plain_spec(config: Config, rope: Rope, window: int = 0) -> LlamaSpec:
    """Read a Llama whose layers are all alike, with no biases and no head norms."""
    config.require("hidden_act", "silu", "swish")
    layer_kv_heads = read_layer_kv_heads(config)
    return LlamaSpec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=config.get("hidden_size", int),
        num_heads=config.get("num_attention_heads", int),
        head_dim=read_head_dim(config),
        max_positions=rope.max_positions,
        layer_kv_heads=layer_kv_heads,
        layer_windows=(window,) * len(layer_kv_heads),
        layer_ropes=(rope,) * len(layer_kv_heads),
        mlp_size=config.get("intermediate_size", int),
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        is_tied=config.get("tie_word_embeddings", bool, False),
        has_qkv_bias=False,
        has_output_bias=False,
        has_mlp_bias=False,
        has_head_norm=False,
    )


def _layer_windows(config: Config, family: str) -> tuple[int, ...]:
    num_layers = config.get("num_hidden_layers", int)
    is_qwen = family.startswith("qwen")
    if family == "llama" or (is_qwen and not config.get("use_sliding_window", bool, False)):
        window = 0
    else:
        window = config.optional("sliding_window", int) or 0

    if declared := read_layer_windows(config, window):
        return declared
    first = config.values["max_window_layers"] if is_qwen and window else 0
    if type(first) is not int:
        config.refuse("max_window_layers", "expected int")
    return tuple(window if layer >= first else 0 for layer in range(num_layers))


def load_layer(
    spec: LlamaSpec, weights: Weights, shard: Shard, index: int, own_index: int
) -> Layer:
    """`index` is the layer's number in the checkpoint, and `own_index` is that of its KV."""
    prefix, hidden = f"{spec.prefix}layers.{index}.", spec.hidden_size
    attn = f"{prefix}self_attn."
    q_size, kv_size = spec.num_heads * spec.head_dim, spec.layer_kv_heads[index] * spec.head_dim
    qkv = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
    linear, by_heads = partial(Linear.load, weights), ColumnParallel(shard, spec.head_dim)
    head_norm = None
    if spec.has_head_norm:
        head_norm = HeadNorm(
            weights.read(f"{attn}q_norm.weight", spec.head_dim),
            weights.read(f"{attn}k_norm.weight", spec.head_dim),
            spec.norm_eps,
        )
    sinks = None
    if spec.has_sinks:
        heads = shard.share(spec.num_heads)
        sinks = weights.read_float32(f"{attn}sinks", spec.num_heads)[heads.start : heads.stop]
        sinks = sinks.clone()  # The kernels need an aligned tensor.
    return Layer(
        attention_norm=RmsNorm(weights, f"{prefix}input_layernorm", hidden, spec.norm_eps),
        attention=ProjectedAttention(
            linear(attn, hidden, qkv, by_heads, has_bias=spec.has_qkv_bias),
            SelfAttention(own_index, spec.head_dim**-0.5, head_norm, sink_logits=sinks),
        ),
        output=linear(
            attn, q_size, {"o_proj": hidden}, RowParallel(shard), has_bias=spec.has_output_bias
        ),
        mlp_norm=RmsNorm(weights, f"{prefix}post_attention_layernorm", hidden, spec.norm_eps),
        mlp=spec.load_mlp(weights, shard, index),
        output_norms=[
            RmsNorm(weights, f"{prefix}post_{block}_layernorm", hidden, spec.norm_eps)
            for block in ("self_attn", "mlp")
            if spec.has_output_norms
        ],
    )


class Llama(Decoder):
    def __init__(self, spec: LlamaSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        self._load_embedding(weights, f"{spec.prefix}embed_tokens")
        own = enumerate(shard.layers(spec.num_layers))
        self._layers = [load_layer(spec, weights, shard, index, number) for number, index in own]
        if shard.is_last:
            self._norm = RmsNorm(weights, f"{spec.prefix}norm", spec.hidden_size, spec.norm_eps)
            self._load_head(weights, f"{spec.prefix}embed_tokens")


FAMILIES = {
    family: Family((f"{family.capitalize()}ForCausalLM",), partial(read_spec, family=family))
    for family in _DEFAULTS
}
