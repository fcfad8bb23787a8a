"""Matrices that keep their weight quantised, and compute on it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.layers.matrix import Matrix
from gpu_worker.quantization.codes import Codes
from octavo_kernels.quantized_weight import QuantizedWeight
from octavo_kernels.reference.quantized import dequantize, quantized_linear


@dataclass(frozen=True, eq=False)
class QuantizedMatrix(Matrix):
    dtype: torch.dtype
    values: Tensor
    scales: Tensor
    zeros: Tensor | None
    quantizes_inputs: bool
    input_scale: Tensor | None
    input_order: Tensor | None

    def product(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        if self.input_order is not None:
            x = x.index_select(1, self.input_order)
        return quantized_linear(x, self._weight(), bias, out)

    def dense(self) -> Tensor:
        weight = dequantize(self._weight(), self.dtype)
        if self.input_order is None:
            return weight
        return torch.empty_like(weight).index_copy_(1, self.input_order, weight)

    def _weight(self) -> QuantizedWeight:
        return QuantizedWeight(
            self.values, self.scales, self.zeros, self.quantizes_inputs, self.input_scale
        )


def make_matrix(codes: Codes, dtype: torch.dtype) -> Matrix:
    """On the device of `codes`, for inputs of `dtype`."""
    num_outputs, num_inputs = codes.values.shape
    values, zeros = codes.values, codes.zeros
    if codes.kind == "int4":
        values = values[:, ::2] | values[:, 1::2] << 4
        zeros = torch.full_like(codes.scales, 8) if zeros is None else zeros
    return QuantizedMatrix(
        num_outputs,
        num_inputs,
        dtype,
        values.contiguous(),
        codes.scales.contiguous(),
        None if zeros is None else zeros.contiguous(),
        codes.quantizes_inputs,
        codes.input_scale,
        codes.input_order,
    )
