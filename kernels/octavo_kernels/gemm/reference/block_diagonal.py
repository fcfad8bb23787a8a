import torch
from torch import Tensor


def block_diagonal_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies by a matrix of [blocks, inputs, outputs], and returns [tokens, blocks * outputs].

    x is [tokens, blocks * inputs], and may have any stride between tokens.
    """
    return (
        torch.bmm(x.unflatten(1, (len(weight), -1)).transpose(0, 1), weight)
        .transpose(0, 1)
        .flatten(1)
    )
