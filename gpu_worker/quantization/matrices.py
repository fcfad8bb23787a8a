"""Matrices that keep their weight quantised, and compute on it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpu_worker.loading.matrix import Matrix
from gpu_worker.quantization.codes import Codes
from octavo_api.runtime.process import StartupError
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm import quantized_gated_linear, quantized_linear
from octavo_kernels.gemm.quantized_weight import (
    FP8_BLOCK,
    QuantizedWeight,
    Tokens,
    pack_groups,
    pack_mxfp4_groups,
    pack_nvfp4_groups,
    pack_values,
)
from octavo_kernels.gemm.reference.quantized import dequantize
from octavo_kernels.moe import grouped_matmul
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.tiles import Routing
from octavo_kernels.runtime.hardware import has_fp8, has_int8_matmul

_REMEDY = "This one can serve the unquantised model with --quantization int8 or int4."


@dataclass(frozen=True, eq=False)
class QuantizedMatrix(Matrix):
    """`QuantizedWeight` and `Codes` describe the fields."""

    dtype: torch.dtype
    values: Tensor
    scales: Tensor
    groups: Tensor | None
    quantizes_inputs: bool
    input_scale: Tensor | None
    block_scales: Tensor | None
    input_order: Tensor | None
    is_w4a8: bool

    @property
    def weight(self) -> QuantizedWeight:
        return QuantizedWeight(
            self.num_inputs,
            self.values,
            self.scales,
            self.groups,
            self.quantizes_inputs,
            self.input_scale,
            self.block_scales,
            self.is_w4a8,
        )

    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        return quantized_linear(self._arrange(x), self.weight, bias, out)

    def gated_matmul(
        self, x: Tensor, bias: Tensor | None, activation: Activation, after: QuantizedWeight | None
    ) -> Tokens:
        return quantized_gated_linear(self._arrange(x), self.weight, bias, activation, after)

    def rounds_for(self) -> QuantizedWeight | None:
        weight = self.weight
        return weight if weight.takes_quantized_tokens and self.input_order is None else None

    def _arrange(self, x: Tensor) -> Tensor:
        """Returns the inputs as the stored columns take them."""
        return x if self.input_order is None else x.index_select(1, self.input_order)

    def grouped_matmul(self, x: Tensor, routing: Routing, epilogue: Epilogue) -> Tensor:
        return grouped_matmul(x, self.weight, routing, epilogue)

    def dense(self) -> Tensor:
        # This is the reference, because the kernel may not have been compiled at start-up.
        weight = dequantize(self.weight, self.dtype)
        if self.input_order is None:
            return weight
        return torch.empty_like(weight).index_copy_(1, self.input_order, weight)

    def select(self, rows: range) -> Matrix:
        own = self.weight.select(slice(rows.start, rows.stop))
        return replace(self, num_outputs=len(rows), **own._asdict())


def make_matrix(codes: Codes, dtype: torch.dtype) -> Matrix:
    """Returns a matrix on the device of `codes`, for inputs of `dtype`."""
    _require_card_support(codes)
    num_outputs, num_inputs = codes.values.shape
    if codes.is_in_blocks:
        scales, groups = codes.scales.new_ones(num_outputs), None
        block_scales = codes.scales[::FP8_BLOCK].contiguous()
    else:
        (scales, groups), block_scales = _pack_scales(codes, dtype), None
    if codes.quantizes_inputs and groups is not None:
        raise StartupError("quantised activations need 8-bit weights with no groups or zero points")
    return QuantizedMatrix(
        num_outputs,
        num_inputs,
        dtype,
        pack_values(codes.values),
        scales,
        groups,
        codes.quantizes_inputs and block_scales is None,
        codes.input_scale,
        block_scales,
        codes.input_order,
        is_w4a8=False,
    )


def _require_card_support(codes: Codes) -> None:
    device = codes.values.device
    if codes.kind == "fp8" and not has_fp8(device):
        raise StartupError(f"FP8 weights need a GPU of compute capability 8.9 or more. {_REMEDY}")
    if codes.quantizes_inputs and not has_int8_matmul(device):
        raise StartupError(
            "W8A8 (--quantization w8a8, or a checkpoint with INT8 activations) needs a GPU of "
            f"compute capability 8.0 or more. {_REMEDY}"
        )


def _pack_scales(codes: Codes, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if codes.kind == "mxfp4":
        return pack_mxfp4_groups(codes.scales)
    if codes.global_scales is not None:
        return pack_nvfp4_groups(codes.scales, codes.global_scales)
    zeros = codes.zeros
    if zeros is None:
        zeros = torch.full_like(codes.scales, 8 * (codes.kind == "int4"))
    if codes.kind == "int4" or codes.scales.shape[1] > 1 or codes.zeros is not None:
        return pack_groups(codes.scales, zeros, dtype)
    return codes.scales[:, 0].clone(memory_format=torch.contiguous_format), None
