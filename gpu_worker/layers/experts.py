"""A layer's routed experts. Choosing among them is the model's own business."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.adaptable import Cut
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import ColumnParallel, Linear, RowParallel
from gpu_worker.loading.matrix import DenseMatrix
from gpu_worker.loading.weights import ALL, Weights
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise import gated_silu
from octavo_kernels.moe import group_by_expert, grouped_matmul, mix_experts

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


class ExpertSizes(NamedTuple):
    num_experts: int
    hidden_size: int
    mlp_size: int  # of one expert


class _Stack(Linear):
    """One matrix for each expert. Its cuts are one expert's."""

    def __init__(self, weight: Tensor, cuts: dict[str, Cut]) -> None:
        rows = weight.flatten(0, 1)
        super().__init__(DenseMatrix(rows.shape[0], rows.shape[1], rows), cuts)
        self.num_experts = len(weight)
        self.weight = weight  # [experts, outputs, inputs]


@dataclass(frozen=True)
class Experts:
    """Gated SiLU MLPs. Each rank has a share of every expert's channels.

    They are never quantised or streamed, so a model that has them lacks those features.
    """

    gate_up: _Stack
    down: _Stack
    shard: Shard

    @staticmethod
    def load(
        weights: Weights, name: str, sizes: ExpertSizes, shard: Shard, stored_name: str = ""
    ) -> "Experts":
        """`name` is the module's in transformers, such as "model.layers.0.mlp.experts".

        Its tensors lie under that or `stored_name`, either fused or each expert's apart.
        """
        _, hidden, width = sizes
        if width % shard.tp:
            raise StartupError(f"--tp {shard.tp} does not divide an expert's {width} channels")
        up = ColumnParallel(shard).cut(hidden, width) if shard.tp > 1 else Cut(hidden, width)
        down = RowParallel(shard).cut(width, hidden) if shard.tp > 1 else Cut(width, hidden)
        stored_name = stored_name or name
        read = _read_fused if weights.has(f"{stored_name}.gate_up_proj") else _read_apart
        gate_up_weight, down_weight = read(weights, stored_name, sizes, down.columns)
        return Experts(
            _Stack(gate_up_weight, {f"{name}.gate_proj": up, f"{name}.up_proj": up}),
            _Stack(down_weight, {f"{name}.down_proj": down}),
            shard,
        )

    def linears(self) -> list[Linear]:
        """For `Model.linears`, which is all that adapters need."""
        return [self.gate_up, self.down]

    def __call__(
        self, x: Tensor, expert_ids: Tensor, shares: Tensor, step: ForwardStep, by_row: bool = False
    ) -> Tensor:
        """Each token's experts' outputs, weighted by `shares` and added up over the ranks too.

        `expert_ids` and `shares` are [tokens, k], and may hold anything for padding. `by_row`
        says that x has only the tokens of `step.inputs.last_tokens`.
        """
        owners, adapt = step.rows.token_rows, step.adapt_tokens
        if by_row:
            owners, adapt = owners.index_select(0, step.inputs.last_tokens), step.adapt_rows
        routing = group_by_expert(expert_ids, owners, self.down.num_experts, x.dtype)
        adapt = adapt and adapt.routed(routing)
        # An adapter comes between the product and the activation, which are otherwise one kernel.
        inner = grouped_matmul(x, self.gate_up.weight, routing, adapt is None)
        if adapt:
            adapt(self.gate_up, x, inner)
            inner = gated_silu(inner)
        y = grouped_matmul(inner, self.down.weight, routing, False)
        if adapt:
            adapt(self.down, inner, y)
        mixed = mix_experts(y, shares, routing)
        return self.shard.all_reduce(mixed) if self.shard.tp > 1 else mixed


def _read_fused(
    weights: Weights, name: str, sizes: ExpertSizes, channels: slice
) -> tuple[Tensor, Tensor]:
    count, hidden, width = sizes
    own = range(width)[channels]
    halves = [
        weights.read(f"{name}.gate_up_proj", count, 2 * width, hidden, index=(ALL, rows))
        for rows in (slice(own.start, own.stop), slice(width + own.start, width + own.stop))
    ]
    down = weights.read(f"{name}.down_proj", count, hidden, width, index=(ALL, ALL, channels))
    return torch.cat(halves, dim=1), down.contiguous()


def _read_apart(
    weights: Weights, name: str, sizes: ExpertSizes, channels: slice
) -> tuple[Tensor, Tensor]:
    count, hidden, width = sizes
    parts = _MIXTRAL_PROJECTIONS if weights.has(f"{name}.0.w1.weight") else _PROJECTIONS
    num_own = len(range(width)[channels])
    gate_up = torch.empty(count, 2, num_own, hidden, dtype=weights.dtype, device=weights.device)
    down = gate_up.new_empty(count, hidden, num_own)
    for expert in range(count):
        *inward, outward = (f"{name}.{expert}.{part}.weight" for part in parts)
        for half, key in enumerate(inward):
            gate_up[expert, half] = weights.read(key, width, hidden, index=(channels,))
        down[expert] = weights.read(outward, hidden, width, index=(ALL, channels))
    return gate_up.flatten(1, 2), down
