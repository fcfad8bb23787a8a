"""The nodes of a traced graph that our own layers compute.

transformers' tensors have a batch axis of one, and ours are [tokens, width]. `lead` is the shape
that the graph expects before the last axis, with -1 for the tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.adaptable import Adapt, Cut
from gpu_worker.layers.attention import ForwardStep, SelfAttention
from gpu_worker.layers.experts import Experts, ExpertSizes
from gpu_worker.layers.linear import Linear, RowParallel
from gpu_worker.layers.mlp import GatedMlp
from gpu_worker.layers.norm import LayerNorm, Norm, RmsNorm
from gpu_worker.layers.rope import Rope
from gpu_worker.layers.routers import Choice
from gpu_worker.loading.weights import Weights
from gpu_worker.models.fallback.graph import TRACED_DTYPE, Node, Operation, Program
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.runtime.tensors import HeadNorm

Function = Callable[..., Any]
RunExperts = Callable[[Tensor, Choice, ForwardStep, bool], Tensor]


class Loader:
    """Loads a rank's layers, once each however often the module calls them."""

    def __init__(self, weights: Weights, shard: Shard) -> None:
        self.weights, self.shard = weights, shard
        self.linears: list[Linear] = []
        self.norms: list[Norm] = []  # those with a row for each token, which adapters can change
        self._loaded: dict[object, Any] = {}

    def program(self, inputs: list[Node], outputs: list[Node]) -> Program:
        return Program(inputs, outputs, self, self.weights.device, self.weights.dtype)

    def rows(self, x: Tensor) -> Tensor:
        """Return x as our kernels take it: a contiguous matrix in the model's dtype."""
        return x.reshape(-1, x.shape[-1]).to(self.weights.dtype).contiguous()

    def linear(self, matmul: "Matmul") -> Linear:
        if matmul.parts not in self._loaded:
            cuts = {name: matmul.cut(self.shard, width) for name, width in matmul.parts}
            self._loaded[matmul.parts] = linear = Linear.load_cuts(
                self.weights,
                cuts,
                self.shard,
                has_bias=matmul.has_bias,
                is_transposed=matmul.is_transposed,
                is_sensitive=matmul.is_sensitive,
            )
            self.linears.append(linear)
        loaded: Linear = self._loaded[matmul.parts]
        return loaded

    def norm(self, form: "Normalize") -> RmsNorm | LayerNorm:
        if form.name not in self._loaded:
            arguments = self.weights, form.name, form.size, form.eps
            if form.kind == "rms":
                self._loaded[form.name] = RmsNorm(*arguments, form.shift)
            else:
                self._loaded[form.name] = LayerNorm(*arguments, has_bias=form.kind == "layer")
            if form.is_by_token:
                self.norms.append(self._loaded[form.name])
        loaded: RmsNorm | LayerNorm = self._loaded[form.name]
        return loaded

    def experts(self, form: "MixExperts") -> RunExperts:
        if form.name not in self._loaded:
            self._loaded[form.name] = experts = Experts.load(
                self.weights,
                form.name,
                form.sizes,
                self.shard,
                activation=form.activation,
                has_bias=form.has_bias,
                is_transposed=form.is_transposed,
            )
            self.linears += experts.linears()
        loaded: Experts = self._loaded[form.name]
        return loaded


def _adapters(step: ForwardStep | None, by_row: bool) -> Adapt:
    if step is None:
        return None
    return step.adapt_rows if by_row else step.adapt_tokens


@dataclass(frozen=True, eq=False)
class Constant(Operation[Loader]):
    """A tensor that follows from the config, such as RoPE's frequencies."""

    value: Tensor

    def load(self, loader: Loader, by_row: bool) -> Function:
        dtype = loader.weights.dtype if self.value.dtype == TRACED_DTYPE else self.value.dtype
        return lambda step: self.value.to(loader.weights.device, dtype)


@dataclass(frozen=True, eq=False)
class Stored(Operation[Loader]):
    """A tensor of the checkpoint that none of our layers holds."""

    name: str
    shape: tuple[int, ...]
    is_float32: bool
    default: Constant | None = None  # for a checkpoint that lacks it

    def load(self, loader: Loader, by_row: bool) -> Function:
        weights = loader.weights
        if self.default and not weights.header(self.name):
            return self.default.load(loader, by_row)
        read = weights.read_float32 if self.is_float32 else weights.read
        return lambda step: read(self.name, *self.shape)


@dataclass(frozen=True)
class Matmul(Operation[Loader]):
    """One or more of transformers' linear modules that share an input."""

    parts: tuple[tuple[str, int], ...]  # each module's name and number of outputs
    num_inputs: int
    has_bias: bool
    is_transposed: bool
    lead: tuple[int, ...]
    is_sensitive: bool = False
    # Tensor parallelism divides this side, and keeps `unit` outputs together.
    split: Literal["none", "outputs", "inputs"] = "none"
    unit: int = 1
    sections: tuple[int, ...] = ()  # the widths within a lone module that are each divided

    def cut(self, shard: Shard, width: int) -> Cut:
        if shard.tp == 1 or self.split == "none":
            return Cut(self.num_inputs, width)
        if self.split == "inputs":
            return RowParallel(shard).cut(self.num_inputs, width)
        runs = shard.runs([it // self.unit for it in self.sections or [width]])
        rows = tuple(slice(it.start * self.unit, it.stop * self.unit) for it in runs)
        return Cut(self.num_inputs, width, rows=rows)

    def load(self, loader: Loader, by_row: bool) -> Function:
        linear = loader.linear(self)
        shape = (*self.lead, sum(linear.widths.values()))
        return lambda step, x: linear(loader.rows(x), _adapters(step, by_row)).view(shape)


@dataclass(frozen=True)
class Mlp(Operation[Loader]):
    gate_up: Matmul
    down: Matmul
    activation: Activation

    def load(self, loader: Loader, by_row: bool) -> Function:
        mlp = GatedMlp(loader.linear(self.gate_up), loader.linear(self.down), self.activation)
        shape = (*self.down.lead, self.down.parts[0][1])
        return lambda step, x: mlp(loader.rows(x), step, by_row).view(shape)


@dataclass(frozen=True)
class Normalize(Operation[Loader]):
    name: str
    size: int
    eps: float
    kind: Literal["rms", "layer", "unbiased layer"]
    shift: float = 0.0
    is_by_token: bool = False  # or else by head

    def load(self, loader: Loader, by_row: bool) -> Function:
        norm = loader.norm(self)

        def run(step: ForwardStep | None, x: Tensor) -> Tensor:
            adapt = _adapters(step, by_row) if self.is_by_token else None
            return _add_and_normalize(norm, loader.rows(x), None, adapt)[0].view(x.shape)

        return run


@dataclass(frozen=True)
class AddAndNormalize(Operation[Loader]):
    """Adds a block's output to the residual in place, and gives the sum's norm and the sum."""

    form: Normalize

    def load(self, loader: Loader, by_row: bool) -> Function:
        norm = loader.norm(self.form)

        def run(step: ForwardStep, residual: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            adapt = _adapters(step, by_row)
            y, total = _add_and_normalize(norm, loader.rows(x), loader.rows(residual), adapt)
            return y.view(x.shape), total.view(x.shape)

        return run


def _add_and_normalize(
    norm: RmsNorm | LayerNorm, x: Tensor, residual: Tensor | None, adapt: Adapt
) -> tuple[Tensor, Tensor]:
    if isinstance(norm, RmsNorm):
        return norm.add(x, residual, adapt)
    if not adapt:
        return norm.add(x, residual)
    total = x if residual is None else residual.add_(x)
    return norm(total, adapt), total


@dataclass(frozen=True)
class PackHeads(Operation[Loader]):
    """Joins the rank's queries, keys and values, each [1, tokens, all heads, its size]."""

    head_dim: int

    def load(self, loader: Loader, by_row: bool) -> Function:
        def own(x: Tensor) -> Tensor:
            heads = loader.shard.share(x.shape[2])
            x = x[0, :, heads.start : heads.stop].to(loader.weights.dtype)
            # MLA's values are narrower than its keys, and our cache has one size for both.
            return x if x.shape[2] == self.head_dim else F.pad(x, (0, self.head_dim - x.shape[2]))

        return lambda step, *parts: torch.cat([own(it) for it in parts], dim=1).flatten(1)


@dataclass(frozen=True)
class Attention(Operation[Loader]):
    """Takes the rank's packed heads, which it overwrites, and gives [1, tokens, heads, size]."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    window: int
    soft_cap: float
    layer: int = 0
    rope: Rope | None = None
    head_norms: tuple[Normalize, ...] = ()  # of the queries and the keys, or none
    # If this is set, it gives the rank's heads alone, as [tokens, width].
    feeds_split_matmul: bool = False

    def head_norm(self, loader: Loader) -> HeadNorm | None:
        if not self.head_norms:
            return None
        query, key = map(loader.norm, self.head_norms)
        return HeadNorm(query.weight, key.weight, self.head_norms[0].eps)

    def load(self, loader: Loader, by_row: bool) -> Function:
        head_norm, shard = self.head_norm(loader), loader.shard

        def run(step: ForwardStep, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            attend = SelfAttention(
                self.layer, self.scale, head_norm, self.soft_cap, sink_logits=sinks
            )
            y = attend(loader.rows(qkv), step)
            if self.value_dim < self.head_dim:
                y = y.unflatten(1, (-1, self.head_dim))[:, :, : self.value_dim].flatten(1)
            if self.feeds_split_matmul:
                return y
            y = shard.all_gather(y) if shard.tp > 1 else y
            return y.reshape(1, len(y), -1, self.value_dim)

        return run


class OwnSinks(Operation[Loader]):
    def load(self, loader: Loader, by_row: bool) -> Function:
        return lambda step, sinks: loader.shard.take(sinks.flatten().float())


@dataclass(frozen=True)
class MixExperts(Operation[Loader]):
    name: str
    sizes: ExpertSizes
    activation: Activation
    has_bias: bool
    is_transposed: bool

    def load(self, loader: Loader, by_row: bool) -> Function:
        experts = loader.experts(self)

        def run(step: ForwardStep, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
            choice = Choice(ids.int().contiguous(), shares.float().contiguous())
            return experts(loader.rows(x), choice, step, by_row)

        return run


@dataclass(frozen=True)
class LastTokens(Operation[Loader]):
    axis: int

    def load(self, loader: Loader, by_row: bool) -> Function:
        return lambda step, x: x.index_select(self.axis, step.inputs.last_tokens)
