"""The MLP that follows attention in a decoder's layer."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.loading.weights import Weights
from octavo_kernels.elementwise.activation_kinds import GEGLU, SWIGLU, Activation
from octavo_kernels.gemm.quantized_weight import Tokens


class Mlp(Protocol):
    def linears(self) -> list[Linear]: ...

    def __call__(self, x: Tensor, step: ForwardStep, by_row: bool) -> Tensor:
        """`by_row` says that x has only the tokens of `step.inputs.last_tokens`."""


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linear
    down: Linear
    activation: Activation

    @staticmethod
    def load(
        weights: Weights,
        prefix: str,
        sizes: tuple[int, int],
        shard: Shard,
        *,
        has_bias: bool = False,
        is_fused: bool = False,
        is_gelu: bool = False,
    ) -> "GatedMlp":
        """`sizes` are the hidden and inner sizes. If `is_fused`, gate and up are one module."""
        hidden, width = sizes
        parts = {"gate_up_proj": 2 * width} if is_fused else {"gate_proj": width, "up_proj": width}
        split = ColumnParallel(shard, num_sections=2 if is_fused else 1)
        down = {"down_proj": hidden}
        return GatedMlp(
            Linear.load(weights, prefix, hidden, parts, split, has_bias=has_bias),
            Linear.load(weights, prefix, width, down, RowParallel(shard), has_bias=has_bias),
            GEGLU if is_gelu else SWIGLU,
        )

    def linears(self) -> list[Linear]:
        return [self.gate_up, self.down]

    def __call__(self, x: Tokens, step: ForwardStep, by_row: bool) -> Tensor:
        adapt = step.adapt_rows if by_row else step.adapt_tokens
        return self.down(self.gate_up.gated(x, adapt, self.activation, self.down), adapt)
