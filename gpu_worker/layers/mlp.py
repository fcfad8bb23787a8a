"""The MLP that follows attention in a decoder's layer."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.loading.weights import Weights
from octavo_kernels.elementwise import gated_gelu, gated_silu


class Mlp(Protocol):
    def linears(self) -> list[Linear]: ...

    def __call__(self, x: Tensor, step: ForwardStep, by_row: bool) -> Tensor:
        """`by_row` says that x has only the tokens of `step.inputs.last_tokens`."""


@dataclass(frozen=True)
class GatedMlp:
    gate_up: Linear
    down: Linear
    is_gelu: bool  # or else SiLU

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
            is_gelu,
        )

    def linears(self) -> list[Linear]:
        return [self.gate_up, self.down]

    def __call__(self, x: Tensor, step: ForwardStep, by_row: bool) -> Tensor:
        adapt = step.adapt_rows if by_row else step.adapt_tokens
        activate = gated_gelu if self.is_gelu else gated_silu
        return self.down(activate(self.gate_up(x, adapt)), adapt)
