import torch
from torch import Tensor


def block_diagonal_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """With a block-diagonal matrix, [blocks, inputs, outputs]: [tokens, blocks * outputs].

    x is [tokens, blocks * inputs], and its tokens may lie apart.
    """
    return (
        torch.bmm(x.unflatten(1, (len(weight), -1)).transpose(0, 1), weight)
        .transpose(0, 1)
        .flatten(1)
    )
