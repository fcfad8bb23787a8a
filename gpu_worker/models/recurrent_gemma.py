"""RecurrentGemma, which mixes RG-LRU layers with windowed attention."""

from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.adaptable import Adapt
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.layers.rope import read_rope
from gpu_worker.loading.attention_config import read_head_dim, read_layer_kv_heads
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.gemma import read_norm
from gpu_worker.models.recurrent import (
    MAX_POSITIONS,
    CausalConv,
    LayerState,
    RecurrentSpec,
    read_num_taps,
)
from octavo_kernels.elementwise import add_rms_norm, gated_gelu, soft_cap
from octavo_kernels.gemm import block_diagonal_matmul
from octavo_kernels.recurrent import rg_lru
from octavo_kernels.recurrent.tensors import LruWeights

_EMBEDDING = "model.embed_tokens"
_RECURRENT, _ATTENTION = "recurrent", "attention"
# This is the constant c of the Griffin paper.
_DECAY_POWER = 8
# These are transformers' defaults for keys that config.json omits. It has no position limit.
_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2560,
    "intermediate_size": 7680,
    "num_hidden_layers": 26,
    "num_attention_heads": 10,
    "attention_window_size": 2048,
    "logits_soft_cap": 30,
    "block_types": [_RECURRENT, _RECURRENT, _ATTENTION],
    "max_position_embeddings": MAX_POSITIONS,
}


@dataclass(frozen=True)
class RecurrentGemmaSpec(RecurrentSpec):
    layer_kinds: tuple[str, ...]
    norm_eps: float
    has_attention_bias: bool
    logit_cap: float

    @property
    def scan_state_sizes(self) -> tuple[int, ...]:
        return (self.num_channels,)

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return RecurrentGemma(self, weights, shard)


def read_spec(config: Config) -> RecurrentGemmaSpec:
    config = config.with_defaults(_DEFAULTS)
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "gelu_fast")
    config.require("embeddings_scale_by_sqrt_dim", True)
    config.require("per_layer_config", None, {})
    config.forbid("rope_scaling")
    config.section("rope_parameters").require("rope_type", "default")
    kinds = tuple(
        islice(cycle(config.names("block_types") or ()), config.get("num_hidden_layers", int))
    )
    if set(kinds) != {_RECURRENT, _ATTENTION}:
        config.refuse("block_types", f"the layers must be a mix of {_RECURRENT} and {_ATTENTION}")
    hidden, num_heads = config.get("hidden_size", int), config.get("num_attention_heads", int)
    if (channels := config.get("lru_width", int, hidden)) % num_heads:
        config.refuse("lru_width", "num_attention_heads must divide it")
    head_dim, num_attending = read_head_dim(config), kinds.count(_ATTENTION)
    rope = read_rope(config, head_dim, default_share=0.5)
    # transformers takes the first name for the second.
    window = config.get("sliding_window", int, config.get("attention_window_size", int))
    return RecurrentGemmaSpec(
        vocab_size=config.get("vocab_size", int),
        hidden_size=hidden,
        num_heads=num_heads,
        head_dim=head_dim,
        # The config counts the gate's channels too.
        mlp_size=config.get("intermediate_size", int) // 2,
        max_positions=rope.max_positions,
        is_tied=config.get("tie_word_embeddings", bool, True),
        layer_kv_heads=read_layer_kv_heads(config)[:num_attending],
        layer_windows=(window,) * num_attending,
        layer_ropes=(rope,) * num_attending,
        num_rnn_layers=kinds.count(_RECURRENT),
        num_channels=channels,
        num_taps=read_num_taps(config, "conv1d_width"),
        layer_kinds=kinds,
        norm_eps=config.get("rms_norm_eps", float, 1e-6),
        has_attention_bias=config.get("attention_bias", bool, False),
        logit_cap=config.get("logits_soft_cap", float),
    )


class _Attention:
    def __init__(
        self, spec: RecurrentGemmaSpec, weights: Weights, shard: Shard, prefix: str, index: int
    ) -> None:
        """`index` counts the layers of its kind."""
        hidden, linear = spec.hidden_size, partial(Linear.load, weights, prefix)
        q_size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        qkv = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        by_heads = ColumnParallel(shard, spec.head_dim)
        self.input = linear(hidden, qkv, by_heads, has_bias=spec.has_attention_bias)
        self._attention = SelfAttention(index, spec.head_dim**-0.5)
        self.output = linear(q_size, {"o_proj": hidden}, RowParallel(shard), has_bias=True)

    def mix(self, projected: Tensor, states: list[LayerState], step: ForwardStep) -> Tensor:
        return self._attention(projected, step)


class _Recurrence:
    def __init__(
        self, spec: RecurrentGemmaSpec, weights: Weights, shard: Shard, prefix: str, index: int
    ) -> None:
        """`index` counts the layers of its kind."""
        hidden, channels, lru = spec.hidden_size, spec.num_channels, f"{prefix}rg_lru."
        linear = partial(Linear.load, weights, prefix, has_bias=True)
        blocks = (spec.num_heads, channels // spec.num_heads)

        def read_gates(name: str, *shape: int) -> Tensor:
            both = [weights.read(f"{lru}{it}_gate_{name}", *shape) for it in ("input", "recurrent")]
            return shard.take(torch.stack(both, dim=-1))

        self._index = index
        inputs = {"linear_x": channels, "linear_y": channels}
        self.input = linear(hidden, inputs, ColumnParallel(shard))
        self._conv = CausalConv(
            spec, weights, shard, f"{prefix}conv_1d", has_bias=True, has_silu=False
        )
        self._gates = read_gates("weight", *blocks, blocks[1]).flatten(2)
        rates = F.softplus(shard.take(weights.read(f"{lru}recurrent_param", channels)).float())
        self._lru = LruWeights(
            read_gates("bias", *blocks).flatten(0, 1).float(), -_DECAY_POWER * rates
        )
        self.output = linear(channels, {"linear_out": hidden}, RowParallel(shard))

    def mix(self, projected: Tensor, states: list[LayerState], step: ForwardStep) -> Tensor:
        state = states[self._index]
        x, gate = projected.chunk(2, dim=1)
        x = self._conv(x, state)
        logits = block_diagonal_matmul(x, self._gates)
        return rg_lru(x, gate, logits, self._lru, state.scan, state.batch)


class _Layer:
    def __init__(
        self, spec: RecurrentGemmaSpec, weights: Weights, shard: Shard, index: int
    ) -> None:
        prefix, hidden, kind = f"model.layers.{index}.", spec.hidden_size, spec.layer_kinds[index]
        linear = partial(Linear.load, weights, f"{prefix}mlp_block.", has_bias=True)
        make = _Recurrence if kind == _RECURRENT else _Attention
        self.mixer_norm = read_norm(weights, f"{prefix}temporal_pre_norm", hidden)
        self.mixer: _Recurrence | _Attention = make(
            spec, weights, shard, f"{prefix}temporal_block.", spec.layer_kinds[:index].count(kind)
        )
        self.mlp_norm = read_norm(weights, f"{prefix}channel_pre_norm", hidden)
        inputs = {"gate_proj": spec.mlp_size, "up_proj": spec.mlp_size}
        self.gate_up = linear(hidden, inputs, ColumnParallel(shard))
        self.down = linear(spec.mlp_size, {"down_proj": hidden}, RowParallel(shard))


class RecurrentGemma(Model):
    def __init__(self, spec: RecurrentGemmaSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        self._eps = spec.norm_eps
        self._logit_cap = spec.logit_cap
        # Unlike Gemma's, this scale is rounded to bfloat16 in every dtype, and applies to virtual
        # tokens too.
        self._input_scale = float(torch.tensor(spec.hidden_size**0.5, dtype=torch.bfloat16))
        self._load_embedding(weights, _EMBEDDING)
        self._layers = [_Layer(spec, weights, shard, index) for index in range(spec.num_layers)]
        self._norm = read_norm(weights, "model.final_norm", spec.hidden_size)
        self._load_head(weights, _EMBEDDING)

    def linears(self) -> list[Linear]:
        return [
            part
            for it in self._layers
            for part in (it.mixer.input, it.mixer.output, it.gate_up, it.down)
        ]

    def forward(self, step: ForwardStep) -> Tensor:
        last_tokens = step.inputs.last_tokens
        states, adapt = LayerState.of_layers(step), step.adapt_tokens
        x, residual = step.embed(self.embedding).mul_(self._input_scale), None
        for layer in self._layers:
            x, residual = add_rms_norm(x, residual, layer.mixer_norm, self._eps)
            x = layer.mixer.mix(layer.mixer.input(x, adapt), states, step)
            if layer is self._layers[-1]:
                # The other tokens are in the state or the cache, and nobody needs their logits.
                x, residual = x.index_select(0, last_tokens), residual.index_select(0, last_tokens)
                adapt = step.adapt_rows
            x, residual = add_rms_norm(
                layer.mixer.output(x, adapt), residual, layer.mlp_norm, self._eps
            )
            x = layer.down(gated_gelu(layer.gate_up(x, adapt)), adapt)
        return add_rms_norm(x, residual, self._norm, self._eps)[0]

    def logits(self, hidden: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        return soft_cap(super().logits(hidden, adapt, out), self._logit_cap)


FAMILIES = {"recurrent_gemma": Family(("RecurrentGemmaForCausalLM",), read_spec)}
