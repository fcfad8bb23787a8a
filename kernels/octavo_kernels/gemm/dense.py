"""Picks the matmul for an unquantised weight: our kernels where they are faster, or cuBLAS."""

import torch
from torch import Tensor

from octavo_kernels.elementwise.activation import activate
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm.matvec import matvec
from octavo_kernels.gemm.reference import dense as reference
from octavo_kernels.gemm.thin_matmul import fills_device, thin_matmul
from octavo_kernels.runtime.hardware import MAX_MATVEC_TOKENS, THIN_TOKEN_COUNTS, is_hopper

# For a narrow weight with long rows, such as a router's, cuBLAS takes two kernels and 5 us. The
# matrix-vector kernel is faster up to this many tokens and multiplications.
_NARROW_OUTPUTS, _NARROW_INPUTS = 512, 1024
_NARROW_TOKENS, _NARROW_PRODUCTS = 64, 18_000_000


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    is_faster = x.dtype != torch.float32 and is_hopper(x.device) and x.shape[1] % 16 == 0
    if is_faster and len(x) and (len(x) <= MAX_MATVEC_TOKENS or _is_narrow(weight, len(x))):
        return matvec(x, weight, bias, out)
    if is_faster and 0 < len(x) <= THIN_TOKEN_COUNTS[-1] and fills_device(weight):
        return thin_matmul(x, weight, bias, out)
    return reference.linear(x, weight, bias, out)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    return activate(linear(x, weight, bias, None), activation)


def _is_narrow(weight: Tensor, num_tokens: int) -> bool:
    # Fewer tokens count as the first class, which is the one that warm-up runs.
    num_products = max(num_tokens, THIN_TOKEN_COUNTS[0]) * weight.numel()
    has_shape = len(weight) <= _NARROW_OUTPUTS and weight.shape[1] >= _NARROW_INPUTS
    return has_shape and num_tokens <= _NARROW_TOKENS and num_products <= _NARROW_PRODUCTS
