"""ModernBERT: an encoder with RoPE, gated MLPs, and local attention in most layers."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.activations import ACTIVATIONS, Activation, read_activation
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.embedding import Embedding
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.norm import LayerNorm
from gpu_worker.layers.rope import Rope, read_ropes
from gpu_worker.loading.attention_config import FULL, SLIDING, read_layer_windows
from gpu_worker.loading.config import Config
from gpu_worker.loading.pooling_plan import HeadLayer, HeadLayout
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.encoders import EncoderInputs, EncoderOnly, EncoderOnlySpec, read_heads
from octavo_api.v1.executor_pb2 import EncoderConfig
from octavo_kernels.runtime.tensors import ScoreBias

# These are transformers' defaults for keys that config.json omits.
_DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "intermediate_size": 1152,
    "max_position_embeddings": 8192,
}
# A score with this bias has a weight of exactly 0. Minus infinity would give NaN where a query
# sees none of a tile's keys.
_HIDDEN = -1e9


@dataclass(frozen=True)
class ModernBertSpec(EncoderOnlySpec):
    norm_eps: float
    activation: Activation
    has_norm_bias: bool
    has_attention_bias: bool
    has_mlp_bias: bool
    # A local layer's query sees this many tokens on either side.
    reach: int
    are_local: tuple[bool, ...]
    ropes: dict[str, Rope]

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return ModernBert(self, weights, shard)


def read_spec(config: Config) -> ModernBertSpec:
    config = config.with_defaults(_DEFAULTS)
    hidden_size, num_layers = config.get("hidden_size", int), config.get("num_hidden_layers", int)
    num_heads, head_dim = read_heads(config, "num_attention_heads", hidden_size)
    limit, period = (
        config.get("max_position_embeddings", int),
        config.get("global_attn_every_n_layers", int, 3),
    )
    windows = read_layer_windows(config, 1) or [index % period for index in range(num_layers)]
    thetas = {
        FULL: config.get("global_rope_theta", float, 160000.0),
        SLIDING: config.get("local_rope_theta", float, 10000.0),
    }
    config.forbid("rope_scaling")
    eps, has_norm_bias = config.get("norm_eps", float, 1e-5), config.get("norm_bias", bool, False)
    head = (
        HeadLayer(
            "head.dense",
            config.get("classifier_bias", bool, False),
            config.require("classifier_activation", *ACTIVATIONS),
        ),
        HeadLayer("head.norm", has_norm_bias, norm_eps=eps),
        HeadLayer("classifier"),
    )
    return ModernBertSpec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=hidden_size,
        num_heads=num_heads,
        head_dim=head_dim,
        mlp_size=config.get("intermediate_size", int),
        max_positions=limit,
        is_tied=False,
        layer_kv_heads=(),
        layer_windows=(),
        layer_ropes=(),
        head_layout=HeadLayout(config.require("classifier_pooling", "cls", "mean"), head),
        encoder=EncoderConfig(max_tokens=limit),
        num_encoder_layers=num_layers,
        num_encoder_heads=num_heads,
        encoder_head_dim=head_dim,
        norm_eps=eps,
        activation=read_activation(config, "hidden_activation", "gelu"),
        has_norm_bias=has_norm_bias,
        has_attention_bias=config.get("attention_bias", bool, False),
        has_mlp_bias=config.get("mlp_bias", bool, False),
        reach=config.get("local_attention", int, 128) // 2,
        are_local=tuple(map(bool, windows)),
        ropes=read_ropes(config, head_dim, thetas),
    )


def _load_norm(spec: ModernBertSpec, weights: Weights, name: str) -> LayerNorm:
    return LayerNorm(weights, f"model.{name}", spec.hidden_size, spec.norm_eps, spec.has_norm_bias)


class _Layer:
    def __init__(
        self, spec: ModernBertSpec, weights: Weights, shard: Shard, index: int, window: ScoreBias
    ) -> None:
        prefix, hidden = f"layers.{index}.", spec.hidden_size
        attention = partial(
            Linear.load, weights, f"model.{prefix}attn.", hidden, has_bias=spec.has_attention_bias
        )
        mlp = partial(Linear.load, weights, f"model.{prefix}mlp.", has_bias=spec.has_mlp_bias)
        self.is_local = spec.are_local[index]
        self.attention_norm = _load_norm(spec, weights, f"{prefix}attn_norm") if index else None
        self.qkv = attention({"Wqkv": 3 * hidden}, ColumnParallel(shard, spec.head_dim, 3))
        self.attention = SelfAttention(
            0, spec.head_dim**-0.5, bias=window if self.is_local else None
        )
        self.output = attention({"Wo": hidden}, RowParallel(shard))
        self.mlp_norm = _load_norm(spec, weights, f"{prefix}mlp_norm")
        self.up = mlp(hidden, {"Wi": 2 * spec.mlp_size}, ColumnParallel(shard, num_sections=2))
        self.down = mlp(spec.mlp_size, {"Wo": hidden}, RowParallel(shard))


class ModernBert(EncoderOnly):
    _spec: ModernBertSpec

    def __init__(self, spec: ModernBertSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        # This is the head for training, which the hidden states do not depend on.
        weights.ignore("decoder.")
        shape, count = (spec.vocab_size, spec.hidden_size), spec.max_positions
        self.embedding = Embedding.load(weights, "model.embeddings.tok_embeddings", shape, shard)
        self._first_norm = _load_norm(spec, weights, "embeddings.norm")
        distances = torch.arange(1 - count, count, device=weights.device).abs()
        biases = torch.where(distances > spec.reach, _HIDDEN, 0.0).float()
        window = ScoreBias(biases.repeat(spec.num_heads // shard.tp, 1), is_relative=True)
        self._layers = [
            _Layer(spec, weights, shard, index, window) for index in range(spec.num_encoder_layers)
        ]
        self._last_norm = _load_norm(spec, weights, "final_norm")
        self._cos_sins = [spec.ropes[it].cos_sin(count, weights.device) for it in (FULL, SLIDING)]

    def linears(self) -> list[Linear]:
        return [part for it in self._layers for part in (it.qkv, it.output, it.up, it.down)]

    def encode(self, step: ForwardStep, inputs: EncoderInputs) -> Tensor:
        adapt = step.adapt_tokens
        by_locality = [replace(step, cos_sins=[table]) for table in self._cos_sins]
        x = residual = self._first_norm(step.embed(self.embedding))
        for layer in self._layers:
            if layer.attention_norm:
                x, residual = layer.attention_norm.add(x, residual)
            x = layer.attention(layer.qkv(x, adapt), by_locality[layer.is_local])
            x, residual = layer.mlp_norm.add(layer.output(x, adapt), residual)
            activated, gate = layer.up(x, adapt).chunk(2, dim=1)
            x = layer.down(self._spec.activation(activated) * gate, adapt)
        return self._last_norm.add(x, residual)[0]


FAMILIES = {"modernbert": Family(("ModernBertModel", "ModernBertForMaskedLM"), read_spec)}
