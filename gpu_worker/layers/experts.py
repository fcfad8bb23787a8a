"""The routed experts of a mixture-of-experts (MoE) layer. The model's own router chooses them."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.adaptable import Adapt, Cut
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.loading.weights import MatrixPart, MatrixSource, Weights
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise import gated_silu
from octavo_kernels.moe import group_by_expert, mix_experts
from octavo_kernels.moe.tiles import Routing

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


class ExpertSizes(NamedTuple):
    num_experts: int
    hidden_size: int
    mlp_size: int  # of one expert


class GroupedLinear(Linear):
    """A linear layer for each expert, all in one matrix. Its cuts describe a single expert."""

    def __init__(self, weights: Weights, source: MatrixSource, cuts: dict[str, Cut]) -> None:
        super().__init__(weights.read_matrix(source), cuts)
        self.num_experts = source.num_experts

    def project(self, x: Tensor, routing: Routing, adapt: Adapt, is_gated: bool = False) -> Tensor:
        """Returns a row for each pair of a token and an expert, after SwiGLU if `is_gated`."""
        if not adapt:
            return self.stored.grouped_matmul(x, routing, is_gated)
        # An adapter comes between the matmul and the activation, which are otherwise one kernel.
        y = self.stored.grouped_matmul(x, routing, False)
        adapt(self, x, y)
        return gated_silu(y) if is_gated else y


@dataclass(frozen=True)
class Experts:
    """Each expert is a gated SiLU MLP. Each rank has a share of every expert's channels."""

    gate_up: GroupedLinear
    down: GroupedLinear
    shard: Shard

    @staticmethod
    def load(
        weights: Weights, name: str, sizes: ExpertSizes, shard: Shard, stored_name: str = ""
    ) -> "Experts":
        """`name` is the module's in transformers, such as "model.layers.0.mlp.experts".

        The checkpoint has its tensors under that name or `stored_name`, either stacked or apart.
        """
        count, hidden, width = sizes
        if width % shard.tp:
            raise StartupError(f"--tp {shard.tp} does not divide an expert's {width} channels")
        up = ColumnParallel(shard).cut(hidden, width) if shard.tp > 1 else Cut(hidden, width)
        down = RowParallel(shard).cut(width, hidden) if shard.tp > 1 else Cut(width, hidden)
        inward, outward = _find_parts(weights, stored_name or name, sizes, down.columns)
        return Experts(
            GroupedLinear(
                weights,
                MatrixSource(inward, hidden, num_experts=count),
                {f"{name}.gate_proj": up, f"{name}.up_proj": up},
            ),
            GroupedLinear(
                weights,
                MatrixSource(outward, width, down.columns, num_experts=count),
                {f"{name}.down_proj": down},
            ),
            shard,
        )

    def linears(self) -> list[Linear]:
        return [self.gate_up, self.down]

    def __call__(
        self, x: Tensor, expert_ids: Tensor, shares: Tensor, step: ForwardStep, by_row: bool = False
    ) -> Tensor:
        """Returns the sum of each token's experts' outputs, weighted by `shares`, on every rank.

        `expert_ids` and `shares` are [tokens, k], and may hold anything for padding. `by_row`
        says that x has only the tokens of `step.inputs.last_tokens`.
        """
        owners, adapt = step.rows.token_rows, step.adapt_tokens
        if by_row:
            owners, adapt = owners.index_select(0, step.inputs.last_tokens), step.adapt_rows
        routing = group_by_expert(expert_ids, owners, self.down.num_experts, x.dtype)
        adapt = adapt and adapt.routed(routing)
        inner = self.gate_up.project(x, routing, adapt, is_gated=True)
        mixed = mix_experts(self.down.project(inner, routing, adapt), shares, routing)
        return self.shard.all_reduce(mixed) if self.shard.tp > 1 else mixed


def _find_parts(
    weights: Weights, name: str, sizes: ExpertSizes, channels: slice
) -> tuple[tuple[MatrixPart, ...], tuple[MatrixPart, ...]]:
    """Returns the parts of the gate and up matrix and those of the down matrix, by expert."""
    count, hidden, width = sizes
    experts = range(count)
    if weights.has(gate_up := f"{name}.gate_up_proj"):
        own = range(width)[channels]
        halves = [slice(first + own.start, first + own.stop) for first in (0, width)]
        return (
            tuple(MatrixPart(gate_up, 2 * width, rows, n) for n in experts for rows in halves),
            tuple(MatrixPart(f"{name}.down_proj", hidden, expert=n) for n in experts),
        )
    *inward, outward = _MIXTRAL_PROJECTIONS if weights.has_module(f"{name}.0.w1") else _PROJECTIONS
    return (
        tuple(MatrixPart(f"{name}.{n}.{it}", width, channels) for n in experts for it in inward),
        tuple(MatrixPart(f"{name}.{n}.{outward}", hidden) for n in experts),
    )
