from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.elementwise.reference.activation import gated_silu
from octavo_kernels.gemm.quantized_weight import QuantizedWeight
from octavo_kernels.gemm.reference.quantized import quantized_linear
from octavo_kernels.moe.tiles import Routing


def grouped_matmul(
    x: Tensor,  # [tokens, inputs] or [pairs, inputs]
    weight: Tensor,  # [experts * outputs, inputs]
    routing: Routing,
    is_gated: bool,
) -> Tensor:
    """Multiplies each pair's input by its expert's matrix, and returns [pairs, outputs].

    If `is_gated`, it returns `gated_silu` of that. The rows of unrouted pairs are undefined.
    """
    y = _by_expert(x, len(weight), routing, lambda own, rows: F.linear(own, weight[rows]))
    return gated_silu(y) if is_gated else y


def quantized_grouped_matmul(
    x: Tensor, weight: QuantizedWeight, routing: Routing, is_gated: bool
) -> Tensor:
    """Does as `grouped_matmul`, with a weight that does not quantise its inputs."""

    def multiply(own: Tensor, rows: slice) -> Tensor:
        return quantized_linear(own, weight.select(rows), None, None)

    y = _by_expert(x, len(weight.values), routing, multiply)
    return gated_silu(y) if is_gated else y


def _by_expert(
    x: Tensor, num_rows: int, routing: Routing, multiply: Callable[[Tensor, slice], Tensor]
) -> Tensor:
    """`multiply` takes some pairs' inputs, and the rows of the weight that are their expert's."""
    size = num_rows // routing.num_experts
    y = x.new_zeros(len(routing.members), size)
    for expert, first, count, _ in routing.tiles.tolist():
        pairs = routing.members[first : first + count]
        rows = slice(expert * size, (expert + 1) * size)
        y[pairs] = multiply(x[pairs // (len(y) // len(x))], rows)
    return y
