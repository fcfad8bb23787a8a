"""Mamba, in which no layer attends."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor

from gpu_worker.distributed.shard import WHOLE, Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.loading.config import Config
from gpu_worker.loading.weights import Weights
from gpu_worker.models.base import Family, Model
from gpu_worker.models.recurrent import (
    MAX_POSITIONS,
    CausalConv,
    LayerState,
    RecurrentSpec,
    read_num_taps,
)
from octavo_kernels.elementwise import add_rms_norm
from octavo_kernels.gemm import block_diagonal_matmul
from octavo_kernels.recurrent import selective_scan
from octavo_kernels.recurrent.tensors import ScanWeights


@dataclass(frozen=True)
class MambaSpec(RecurrentSpec):
    state_size: int
    time_step_rank: int
    norm_eps: float
    has_bias: bool
    has_conv_bias: bool
    has_float32_residual: bool

    @property
    def scan_state_sizes(self) -> tuple[int, ...]:
        return self.state_size, self.num_channels

    def split_sizes(self) -> dict[str, int]:
        return {"channels": self.num_channels}

    def share_of(self, shard: Shard) -> Self:
        return replace(super().share_of(shard), num_heads=self.num_heads)

    def load(self, weights: Weights, shard: Shard = WHOLE) -> Model:
        return Mamba(self, weights, shard)


def read_spec(config: Config) -> MambaSpec:
    config.require("hidden_act", "silu", "swish")
    hidden = config.get("hidden_size", int, 768)
    channels = config.get("intermediate_size", int, config.get("expand", int, 2) * hidden)
    is_auto = config.values.get("time_step_rank", "auto") == "auto"
    return MambaSpec(
        vocab_size=config.get("vocab_size", int, 50280),
        hidden_size=hidden,
        # The runner makes an attention backend for every model, which needs a head count.
        num_heads=1,
        head_dim=0,
        mlp_size=channels,
        max_positions=MAX_POSITIONS,
        is_tied=config.get("tie_word_embeddings", bool, True),
        layer_kv_heads=(),
        layer_windows=(),
        layer_ropes=(),
        num_rnn_layers=config.get("num_hidden_layers", int, 32),
        num_channels=channels,
        num_taps=read_num_taps(config, "conv_kernel"),
        state_size=config.get("state_size", int, 16),
        time_step_rank=-(-hidden // 16) if is_auto else config.get("time_step_rank", int),
        norm_eps=config.get("layer_norm_epsilon", float, 1e-5),
        has_bias=config.get("use_bias", bool, False),
        has_conv_bias=config.get("use_conv_bias", bool, True),
        has_float32_residual=config.get("residual_in_fp32", bool, True),
    )


class _Layer:
    def __init__(self, spec: MambaSpec, weights: Weights, shard: Shard, index: int) -> None:
        hidden, channels, rank = spec.hidden_size, spec.num_channels, spec.time_step_rank
        prefix = f"backbone.layers.{index}."
        mixer = f"{prefix}mixer."
        linear = partial(Linear.load, weights, mixer)
        self.norm = weights.read(f"{prefix}norm.weight", hidden)
        by_halves, by_inputs = ColumnParallel(shard, num_sections=2), RowParallel(shard)
        self.input = linear(hidden, {"in_proj": 2 * channels}, by_halves, has_bias=spec.has_bias)
        self._conv = CausalConv(
            spec, weights, shard, f"{mixer}conv1d", has_bias=spec.has_conv_bias, has_silu=True
        )
        selected = {"x_proj": rank + 2 * spec.state_size}
        self.selection = linear(channels, selected, by_inputs, has_bias=False)
        # This is not a Linear, so that adapters on it are refused. transformers reads the weight
        # without calling its module, so peft's change to it would have no effect there.
        time_step = weights.read(f"{mixer}dt_proj.weight", channels, rank)
        self._time_step = shard.take(time_step).T.contiguous()[None]
        log_rates = weights.read_float32(f"{mixer}A_log", channels, spec.state_size)
        self._scan = ScanWeights(
            a=-shard.take(log_rates).exp().T.contiguous(),
            d=shard.take(weights.read_float32(f"{mixer}D", channels)),
            time_step_bias=shard.take(weights.read_float32(f"{mixer}dt_proj.bias", channels)),
        )
        self.output = linear(channels, {"out_proj": hidden}, by_inputs, has_bias=spec.has_bias)

    def mix(self, x: Tensor, state: LayerState, step: ForwardStep) -> Tensor:
        """Run the mixer up to its output projection."""
        adapt, rank = step.adapt_tokens, self._time_step.shape[1]
        x, gate = self.input(x, adapt).chunk(2, dim=1)
        x = self._conv(x, state)
        selected = self.selection(x, adapt)
        time_steps, b_c = (
            block_diagonal_matmul(selected[:, :rank], self._time_step),
            selected[:, rank:],
        )
        return selective_scan(x, gate, time_steps, b_c, self._scan, state.scan, state.batch)


class Mamba(Model):
    def __init__(self, spec: MambaSpec, weights: Weights, shard: Shard) -> None:
        super().__init__(spec, shard)
        self._eps = spec.norm_eps
        self._has_float32_residual = spec.has_float32_residual
        # The Mamba authors' own checkpoints spell this name in the singular.
        name = "backbone.embedding" + "s" * (not weights.has("backbone.embedding.weight"))
        self._load_embedding(weights, name)
        self._layers = [_Layer(spec, weights, shard, index) for index in range(spec.num_layers)]
        self._norm = weights.read("backbone.norm_f.weight", spec.hidden_size)
        self._load_head(weights, name)

    def linears(self) -> list[Linear]:
        return [part for it in self._layers for part in (it.input, it.selection, it.output)]

    def forward(self, step: ForwardStep) -> Tensor:
        last_tokens = step.inputs.last_tokens
        x, residual, adapt = step.embed(self.embedding), None, step.adapt_tokens
        for layer, state in zip(self._layers, LayerState.of_layers(step), strict=True):
            x, residual = add_rms_norm(x, residual, layer.norm, self._eps)
            if self._has_float32_residual:
                residual = residual.float()
            x = layer.mix(x, state, step)
            if layer is self._layers[-1]:
                # The other tokens are in the state, and nobody needs their logits.
                x, residual = x.index_select(0, last_tokens), residual.index_select(0, last_tokens)
                adapt = step.adapt_rows
            x = layer.output(x, adapt)
        return add_rms_norm(x, residual, self._norm, self._eps)[0]


FAMILIES = {"mamba": Family(("MambaForCausalLM",), read_spec)}
