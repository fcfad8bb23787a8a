"""Picks the matmul for an unquantised weight: our kernels where they are faster, or cuBLAS."""

import torch
from torch import Tensor

from octavo_kernels.gemm.matvec import matvec
from octavo_kernels.gemm.reference import dense as reference
from octavo_kernels.gemm.thin_matmul import fills_device, thin_matmul
from octavo_kernels.runtime.hardware import MAX_MATVEC_TOKENS, THIN_TOKEN_COUNTS, is_hopper


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    is_faster = x.dtype != torch.float32 and is_hopper(x.device) and x.shape[1] % 16 == 0
    if is_faster and 0 < len(x) <= MAX_MATVEC_TOKENS:
        return matvec(x, weight, bias, out)
    if is_faster and 0 < len(x) <= THIN_TOKEN_COUNTS[-1] and fills_device(weight):
        return thin_matmul(x, weight, bias, out)
    return reference.linear(x, weight, bias, out)
