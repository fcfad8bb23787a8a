"""Mixture-of-experts (MoE) layers: routed experts, and the block that adds a router to them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.adaptable import Adapt, Cut
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import Linear
from gpu_worker.layers.mlp import GatedMlp, Mlp
from gpu_worker.layers.routers import Choice, Router, SoftmaxRouter
from gpu_worker.loading.matrix import DenseMatrix, Matrix
from gpu_worker.loading.weights import ALL, MatrixPart, MatrixSource, Weights, read_plain
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise import activate
from octavo_kernels.elementwise.activation_kinds import SWIGLU, Activation
from octavo_kernels.moe import group_by_expert, mix_experts
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.tiles import Routing, is_worth_sorting

_MIXTRAL_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


class ExpertSizes(NamedTuple):
    num_experts: int
    hidden_size: int
    mlp_size: int  # of one expert


class GroupedLinear(Linear):
    """A linear layer for each expert, all in one matrix. Its cuts describe a single expert."""

    def __init__(
        self, stored: Matrix, cuts: dict[str, Cut], num_experts: int, biases: Tensor | None
    ) -> None:
        """`biases` is [experts, outputs]."""
        super().__init__(stored, cuts)
        self.num_experts, self.biases = num_experts, biases

    def with_expert(self, extra: Linear) -> "GroupedLinear":
        """Returns a layer that has `extra` as its last expert. All three then share one tensor."""
        weight, size = torch.cat((self.matrix(), extra.matrix())), self.stored.num_outputs
        self.stored = DenseMatrix.of(weight[:size], is_grouped=True)
        extra.stored = DenseMatrix.of(weight[size:])
        joined = DenseMatrix.of(weight, is_grouped=True)
        return GroupedLinear(joined, self.cuts, self.num_experts + 1, None)

    def project(
        self,
        x: Tensor,
        routing: Routing,
        adapt: Adapt,
        activation: Activation | None = None,
        shares: Tensor | None = None,
    ) -> Tensor:
        """Multiplies each pair of a token and an expert. `Epilogue` explains the last two."""
        if not adapt:
            epilogue = Epilogue(self.biases, activation, shares)
            return self.stored.grouped_matmul(x, routing, epilogue)
        # An adapter comes between the matmul and the steps that are otherwise fused with it.
        y = self.stored.grouped_matmul(x, routing, Epilogue(self.biases))
        adapt(self, x, y)
        y = activate(y, activation) if activation else y
        return y if shares is None else mix_experts(y, shares, routing)


@dataclass(frozen=True)
class Experts:
    """Each expert is an MLP of two matmuls. Each rank has a share of every expert's channels."""

    gate_up: GroupedLinear  # only the up projection, if the activation has no gate
    down: GroupedLinear
    activation: Activation
    shard: Shard
    is_plain: bool  # whether no weight of the model is quantised or streamed

    @staticmethod
    def load(
        weights: Weights,
        name: str,
        sizes: ExpertSizes,
        shard: Shard,
        stored_name: str = "",
        *,
        activation: Activation = SWIGLU,
        has_bias: bool = False,
        is_transposed: bool = False,
    ) -> "Experts":
        """`name` is the module's in transformers, such as "model.layers.0.mlp.experts".

        The checkpoint has its tensors under that name or `stored_name`, either stacked or apart.
        `has_bias` and `is_transposed` describe gpt-oss's: always stacked, with interleaved gates,
        and [experts, inputs, outputs] unless they are quantised.
        """
        count, hidden, width = sizes
        channels = _own_channels(width, weights.group_inputs, shard)
        down, inward = Cut(width, hidden, channels), _inward_cuts(sizes, activation, channels)
        stored = stored_name or name
        # Qwen3-VL's published stacks are transposed too, and only their shape shows it.
        header = weights.header(f"{stored}.down_proj")
        is_transposed |= bool(header and header.shape[1:] == (width, hidden) != (hidden, width))

        def load(cuts: dict[str, Cut], stack: str, adds_bias: bool) -> GroupedLinear:
            cut = next(iter(cuts.values()))
            parts = _find_parts(weights, stored, stack, cuts, count, is_transposed)
            biases = None
            if has_bias:
                whole = weights.read(f"{stored}.{stack}_bias", count, parts[0].num_outputs)
                biases = whole[:, cut.rows[0]].contiguous() if adds_bias else None
            source = MatrixSource(parts, cut.num_inputs, cut.columns, is_transposed, count)
            named = {f"{name}.{projection}": it for projection, it in cuts.items()}
            return GroupedLinear(weights.read_matrix(source), named, count, biases)

        # Only one rank adds the second bias, so that the all-reduce counts it once.
        return Experts(
            load(inward, "gate_up_proj" if activation.num_operands == 2 else "up_proj", True),
            load({"down_proj": down}, "down_proj", shard.tp_rank == 0),
            activation,
            shard,
            is_plain=weights.matrix_reader is read_plain,
        )

    def linears(self) -> list[Linear]:
        return [self.gate_up, self.down]

    def __call__(self, x: Tensor, choice: Choice, step: ForwardStep, by_row: bool) -> Tensor:
        """Returns the sum of each token's experts' outputs, weighted by its shares, on every rank.

        `by_row` says that x has only the tokens of `step.inputs.last_tokens`.
        """
        adapt, count = step.adapt_rows if by_row else step.adapt_tokens, self.down.num_experts
        routing = Routing(count, choice.expert_ids)
        if adapt or is_worth_sorting(choice.expert_ids, count):
            owners = step.rows.token_rows
            if by_row:
                owners = owners.index_select(0, step.inputs.last_tokens)
            routing = group_by_expert(choice.expert_ids, owners, count, x.dtype)
            adapt = adapt and adapt.routed(routing)
        inner = self.gate_up.project(x, routing, adapt, activation=self.activation)
        mixed = self.down.project(inner, routing, adapt, shares=choice.shares)
        return self.shard.all_reduce(mixed) if self.shard.is_split else mixed


class Moe:
    """A router, its experts, and perhaps a shared expert, which every token goes through.

    `shared_gate` has one output, by whose sigmoid the shared expert's result is multiplied. For
    weight streaming, load the routed experts before the shared one.
    """

    def __init__(
        self,
        router: Router,
        experts: Experts,
        shared: Mlp | None = None,
        shared_gate: Linear | None = None,
    ) -> None:
        self._router, self._experts = router, experts
        self._shared, self._shared_gate = shared, shared_gate
        self._joined = _join_shared(router, experts, shared, shared_gate)

    def linears(self) -> list[Linear]:
        shared = self._shared.linears() if self._shared else []
        gates = [self._shared_gate] if self._shared_gate else []
        return [self._router.linear, *self._experts.linears(), *shared, *gates]

    def __call__(self, x: Tensor, step: ForwardStep, by_row: bool) -> Tensor:
        adapt = step.adapt_rows if by_row else step.adapt_tokens
        if self._joined and not adapt:
            return self._joined(x, step, by_row)
        y = self._experts(x, self._router(x, adapt), step, by_row)
        if self._shared is None:
            return y
        shared = self._shared(x, step, by_row)
        if self._shared_gate is None:
            return y.add_(shared)
        return y.addcmul_(shared, self._shared_gate(x, adapt).sigmoid_())


def _join_shared(
    router: Router, experts: Experts, shared: Mlp | None, gate: Linear | None
) -> Moe | None:
    """Returns the block with its shared expert as one more routed one, if it has their form.

    That saves the shared expert's own kernels. Adapters name it apart, so they cannot use it.
    """
    if not (gate and isinstance(router, SoftmaxRouter) and isinstance(shared, GatedMlp)):
        return None
    biases = (experts.down.biases, experts.gate_up.biases, shared.gate_up.bias, router.linear.bias)
    is_alike = (
        experts.activation == shared.activation
        and [*shared.down.cuts.values()] == [*experts.down.cuts.values()]
        and all(bias is None for bias in (*biases, gate.bias))
    )
    if not (experts.is_plain and is_alike):
        return None
    gate_up, down = (
        experts.gate_up.with_expert(shared.gate_up),
        experts.down.with_expert(shared.down),
    )
    return Moe(router.with_shared(gate), replace(experts, gate_up=gate_up, down=down))


def _own_channels(width: int, group_inputs: int, shard: Shard) -> slice:
    """Returns the rank's channels. Shares are unequal if equal ones would cut a scale's group."""
    if shard.tp == 1:
        return ALL
    if width % shard.tp:
        raise StartupError(f"--tp {shard.tp} does not divide an expert's {width} channels")
    unit = math.gcd(width, group_inputs)
    unit = unit if width // unit >= shard.tp else 1
    start, stop = (width // unit * it // shard.tp for it in (shard.tp_rank, shard.tp_rank + 1))
    return slice(start * unit, stop * unit)


def _inward_cuts(sizes: ExpertSizes, activation: Activation, channels: slice) -> dict[str, Cut]:
    """Returns the modules of an expert's first matmul, as adapters name them."""
    _, hidden, width = sizes
    unit = 2 if activation.is_interleaved else 1
    rows = ALL if channels == ALL else slice(unit * channels.start, unit * channels.stop)
    cut = Cut(hidden, unit * width, rows=(rows,))
    if activation.is_interleaved:
        return {"gate_up_proj": cut}
    return {"gate_proj": cut, "up_proj": cut} if activation.num_operands == 2 else {"up_proj": cut}


def _find_parts(
    weights: Weights, name: str, stack: str, cuts: dict[str, Cut], count: int, is_stacked: bool
) -> tuple[MatrixPart, ...]:
    """Returns the parts of a matrix, by expert. `stack` names the tensor that may hold them all."""
    experts, cut = range(count), next(iter(cuts.values()))
    size, (rows,) = cut.num_outputs, cut.rows
    if is_stacked or weights.has_stack(f"{name}.{stack}"):
        own, total = range(size)[rows], len(cuts) * size
        runs = [slice(first + own.start, first + own.stop) for first in range(0, total, size)]
        runs = [ALL] if rows == ALL else runs
        return tuple(MatrixPart(f"{name}.{stack}", total, it, n) for n in experts for it in runs)
    is_mixtral = weights.has_module(f"{name}.0.w1")
    names = [_MIXTRAL_PROJECTIONS[it] if is_mixtral else it for it in cuts]
    return tuple(MatrixPart(f"{name}.{n}.{it}", size, rows) for n in experts for it in names)
