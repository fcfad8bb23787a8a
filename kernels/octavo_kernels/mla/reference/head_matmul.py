import torch
from torch import Tensor


def per_head_matmul(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies [tokens, heads, inputs] by each head's own matrix, [heads, outputs, inputs].

    The result is contiguous. `dtype` is that of the operands, or float32.
    """
    return torch.einsum("thi,hoi->tho", x.to(dtype), weight.to(dtype)).contiguous()
