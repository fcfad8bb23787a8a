import torch.nn.functional as F
from torch import Tensor


def gated_silu(gate_up: Tensor) -> Tensor:
    """SiLU of the first half of each row of [tokens, 2 * width], times the second half."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


def gated_gelu(gate_up: Tensor) -> Tensor:
    """Likewise, with GELU's tanh approximation."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh").mul_(up).to(gate_up.dtype)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """Squeezes a contiguous [rows, width] into (-cap, cap), in place."""
    return x.copy_(x.float().div_(cap).tanh_().mul_(cap))
