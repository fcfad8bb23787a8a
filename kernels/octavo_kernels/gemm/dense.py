"""Picks the matmul for an unquantised weight: our kernels where they are faster, or cuBLAS."""

import torch
from torch import Tensor

from octavo_kernels.elementwise.activation import activate
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm.hopper_matmul import hopper_matmul, suits_hopper_matmul
from octavo_kernels.gemm.matvec import matvec
from octavo_kernels.gemm.reference import dense as reference
from octavo_kernels.gemm.thin_matmul import fills_device, thin_matmul
from octavo_kernels.runtime.hardware import MAX_MATVEC_TOKENS, THIN_TOKEN_COUNTS, is_hopper

# For a narrow weight with long rows, such as a router's, cuBLAS takes two kernels and 5 us. The
# matrix-vector kernel is faster up to this many tokens and multiplications.
_NARROW_OUTPUTS, _NARROW_INPUTS = 512, 1024
_NARROW_TOKENS, _NARROW_PRODUCTS = 64, 18_000_000
# The adapters' shrink starts this many tiles before the thin matmul ends, and runs beside it.
_LORA_LEAD_TILES = 12


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if _takes_matvec(x, weight):
        return matvec(x, weight, bias, out)
    if _takes_thin_matmul(x, weight):
        return thin_matmul(x, weight, bias, out)
    return reference.linear(x, weight, bias, out)


def linear_before_lora(
    x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None
) -> tuple[Tensor, bool]:
    if _takes_matvec(x, weight):
        return matvec(x, weight, bias, out), True
    if _takes_thin_matmul(x, weight):
        return thin_matmul(x, weight, bias, out, _LORA_LEAD_TILES), True
    return linear(x, weight, bias, out), False


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    if suits_hopper_matmul(len(x), weight):
        out = x.new_empty(len(x), len(weight) // 2)
        return hopper_matmul(x.contiguous(), weight, None, bias, activation, out)
    return activate(linear(x, weight, bias, None), activation)


def _has_own_kernels(x: Tensor) -> bool:
    return x.dtype != torch.float32 and is_hopper(x.device) and x.shape[1] % 16 == 0 and len(x) > 0


def _takes_matvec(x: Tensor, weight: Tensor) -> bool:
    return _has_own_kernels(x) and (len(x) <= MAX_MATVEC_TOKENS or _is_narrow(weight, len(x)))


def _takes_thin_matmul(x: Tensor, weight: Tensor) -> bool:
    return _has_own_kernels(x) and len(x) <= THIN_TOKEN_COUNTS[-1] and fills_device(weight)


def _is_narrow(weight: Tensor, num_tokens: int) -> bool:
    # Fewer tokens count as the first class, which is the one that warm-up runs.
    num_products = max(num_tokens, THIN_TOKEN_COUNTS[0]) * weight.numel()
    has_shape = len(weight) <= _NARROW_OUTPUTS and weight.shape[1] >= _NARROW_INPUTS
    return has_shape and num_tokens <= _NARROW_TOKENS and num_products <= _NARROW_PRODUCTS
