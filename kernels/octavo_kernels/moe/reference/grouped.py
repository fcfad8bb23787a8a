from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from octavo_kernels.gemm.quantized_weight import QuantizedWeight
from octavo_kernels.gemm.reference.quantized import quantized_linear
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.reference.activation import activate
from octavo_kernels.moe.reference.experts import mix_experts
from octavo_kernels.moe.tiles import Routing


def grouped_matmul(
    x: Tensor,  # [tokens, inputs] or [pairs, inputs]
    weight: Tensor,  # [experts * outputs, inputs]
    routing: Routing,
    epilogue: Epilogue,
) -> Tensor:
    """Multiplies each pair's input by its expert's matrix, and applies the epilogue.

    Without shares the result has a row for each pair, which is undefined if the pair is unrouted.
    """

    def multiply(own: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        return F.linear(own, weight[rows], bias)

    return _by_expert(x, len(weight), routing, epilogue, multiply)


def quantized_grouped_matmul(
    x: Tensor, weight: QuantizedWeight, routing: Routing, epilogue: Epilogue
) -> Tensor:
    """Does as `grouped_matmul`, with a weight that does not quantise its inputs."""

    def multiply(own: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        return quantized_linear(own, weight.select(rows), bias, None)

    return _by_expert(x, len(weight.values), routing, epilogue, multiply)


def _by_expert(
    x: Tensor,
    num_rows: int,
    routing: Routing,
    epilogue: Epilogue,
    multiply: Callable[[Tensor, slice, Tensor | None], Tensor],
) -> Tensor:
    """`multiply` takes some pairs' inputs, and their expert's rows of the weight and its bias."""
    size, (bias, activation, shares) = num_rows // routing.num_experts, epilogue
    y = x.new_zeros(len(routing.members), size)
    for expert, first, count, _ in routing.tiles.tolist():
        pairs = routing.members[first : first + count]
        rows = slice(expert * size, (expert + 1) * size)
        own_bias = None if bias is None else bias[expert]
        y[pairs] = multiply(x[pairs // (len(y) // len(x))], rows, own_bias)
    y = activate(y, activation) if activation else y
    return y if shares is None else mix_experts(y, shares, routing)
