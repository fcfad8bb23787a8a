"""The routers of mixture-of-experts (MoE) layers, which choose each token's experts."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.layers.adaptable import Adapt, Cut
from gpu_worker.layers.linear import Linear
from gpu_worker.loading.matrix import DenseMatrix
from gpu_worker.loading.weights import MatrixPart, MatrixSource, Weights
from octavo_kernels.mla import per_head_matmul
from octavo_kernels.moe import choose_experts, choose_in_groups
from octavo_kernels.moe.tiles import GroupRule

# A router has few outputs, so its sums are cut into parts that run side by side.
_NUM_PARTS = 8
# cuBLAS is slow unless the number of outputs is a multiple of this.
_ALIGNED_OUTPUTS = 8


class Choice(NamedTuple):
    """Both are [tokens, k], and may hold anything for padding."""

    expert_ids: Tensor
    shares: Tensor


class Router(Protocol):
    @property
    def linear(self) -> Linear: ...

    def __call__(self, x: Tensor, adapt: Adapt) -> Choice: ...


def load_router_linear(
    weights: Weights,
    name: str,
    shape: tuple[int, int],
    stored_name: str = "",
    has_bias: bool = False,
) -> Linear:
    """`shape` is the number of experts and the hidden size. Every rank holds the whole matrix."""
    (count, hidden), stored = shape, stored_name or name
    bias = weights.read(f"{stored}.bias", count) if has_bias else None
    source = MatrixSource((MatrixPart(stored, count),), hidden, is_sensitive=True)
    return Linear(weights.read_matrix(source), {name: Cut(hidden, count)}, bias)


@dataclass(frozen=True)
class SoftmaxRouter:
    """Chooses the k largest logits. The shares are their softmax, over the k if `is_normalized`."""

    linear: Linear
    k: int
    is_normalized: bool = True
    expert_scales: Tensor | None = None  # [experts], by which the shares are then multiplied
    has_shared: bool = False  # `choose_experts` explains this

    def with_shared(self, gate: Linear) -> "SoftmaxRouter":
        """Returns a router that also has a shared expert's gate. It takes no adapter."""
        weight = torch.cat((self.linear.matrix(), gate.matrix()))
        padded = F.pad(weight, (0, 0, 0, -len(weight) % _ALIGNED_OUTPUTS))
        linear = Linear(DenseMatrix.of(padded), {"": Cut(gate.num_inputs, len(weight))})
        return replace(self, linear=linear, has_shared=True)

    def __call__(self, x: Tensor, adapt: Adapt) -> Choice:
        logits = self.linear(x, adapt)[:, : sum(self.linear.widths.values())]
        options = self.is_normalized, self.expert_scales, self.has_shared
        return Choice(*choose_experts(logits, self.k, *options))


class GroupRouter:
    """DeepSeek's router, whose logits are float32. `choose_in_groups` explains the arguments."""

    def __init__(self, linear: Linear, rule: GroupRule, choice_bias: Tensor | None) -> None:
        self.linear, self._rule, self._choice_bias = linear, rule, choice_bias
        weight = linear.matrix()
        parts = weight.view(len(weight), math.gcd(linear.num_inputs, _NUM_PARTS), -1)
        self._parts = parts.transpose(0, 1).contiguous()

    def __call__(self, x: Tensor, adapt: Adapt) -> Choice:
        logits = per_head_matmul(x.view(len(x), len(self._parts), -1), self._parts, torch.float32)
        if adapt:
            # Adapters work in the model's dtype, so only their change is taken from them.
            rounded = logits.sum(dim=1).to(x.dtype)
            adapt(self.linear, x, adapted := rounded.clone())
            logits[:, 0] += adapted - rounded
        return Choice(*choose_in_groups(logits, self._choice_bias, self._rule))
