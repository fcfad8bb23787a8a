"""The matmul of a quantised weight with any number of tokens."""

import torch
from torch import Tensor

from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.elementwise.reference.activation import activate
from octavo_kernels.gemm.quantized_weight import (
    FP4_MAGNITUDES,
    FP8_BLOCK,
    MAX_W4A16_TOKENS,
    NVFP4_SCALE_DIVISOR,
    QuantizedWeight,
    Tokens,
)
from octavo_kernels.gemm.reference.quantize_tokens import quantize_activation, quantize_inputs

# This many values are dequantised at a time, so that they stay in the processor's cache.
_SLICE_VALUES = 1 << 19


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Returns the weight as [outputs, inputs]."""
    dense = weight.scales.new_empty(len(weight.values), weight.num_inputs, dtype=dtype)
    for rows in _slices(weight):
        dense[rows] = _unscaled(weight, rows).mul_(weight.scales[rows, None])
    return dense


def round_to_fp8(weight: QuantizedWeight) -> QuantizedWeight:
    """Returns an INT4 weight as an FP8 one that has the same rows' scales, and rounds its inputs.

    Each value times its group's scale is rounded to the model's dtype, and then to FP8.
    """
    assert weight.groups is not None
    dtype, shape = weight.groups.dtype, (len(weight.values), weight.num_inputs)
    values = weight.values.new_empty(shape, dtype=torch.float8_e4m3fn)
    for rows in _slices(weight):
        values[rows] = _unscaled(weight, rows).to(dtype)
    return QuantizedWeight(weight.num_inputs, values, weight.scales, None, True, None)


def quantized_linear(
    x: Tokens, weight: QuantizedWeight, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    if weight.is_w4a8 and len(x) > MAX_W4A16_TOKENS:
        weight = round_to_fp8(weight)
    if isinstance(x, Tensor) and weight.takes_quantized_tokens:
        x = quantize_inputs(x, weight)
    token_scales = None
    if isinstance(x, Tensor):
        inputs = x.float()
    elif weight.block_scales is None:
        inputs, token_scales = x.codes[:, : weight.num_inputs].float(), x.scales
    else:
        inputs = (x.codes.float() * x.scales.T.repeat_interleave(FP8_BLOCK, 1))[: len(x)]
    y = torch.cat([inputs @ _unscaled(weight, rows).T for rows in _slices(weight)], 1)
    y *= weight.scales
    if token_scales is not None:
        y *= token_scales
    if bias is not None:
        y += bias
    return y.to(x.dtype) if out is None else out.copy_(y)


def quantized_gated_linear(
    x: Tokens,
    weight: QuantizedWeight,
    bias: Tensor | None,
    activation: Activation,
    next_weight: QuantizedWeight | None,
) -> Tokens:
    """Applies SwiGLU or GeGLU to the matmul's outputs, which are the gates and then the ups.

    With `next_weight`, the result may be quantised for that weight.
    """
    y = quantized_linear(x, weight, bias, None)
    if next_weight is None:
        return activate(y, activation)
    return quantize_activation(y, activation, next_weight)


def _slices(weight: QuantizedWeight) -> list[slice]:
    step = -(-_SLICE_VALUES // weight.num_inputs)
    return [slice(first, first + step) for first in range(0, len(weight.values), step)]


def _unscaled(weight: QuantizedWeight, rows: slice) -> Tensor:
    """Returns float32 weights, [rows, inputs], without the rows' own scales."""
    weight = weight.select(rows)
    values = weight.values
    if weight.is_packed:
        words = values.unflatten(1, (-1, 8))
        values = torch.stack([words >> shift & 15 for shift in (0, 4, 8, 12)], 2).flatten(1)
    values = values[:, : weight.num_inputs]
    if weight.block_scales is not None:
        return _scale_groups(values.float(), weight.block_scales, FP8_BLOCK)
    if weight.groups is None:
        return values.float()
    if weight.is_fp4:
        table = weight.scales.new_tensor([*FP4_MAGNITUDES, *(-it for it in FP4_MAGNITUDES)])
        bits = weight.groups.transpose(0, 1).flatten(1)
        if bits.dtype == torch.uint8:
            scales = (bits.float() - 127).exp2()
        else:
            scales = bits.view(torch.float8_e4m3fn).float() / NVFP4_SCALE_DIVISOR
        return _scale_groups(table[values.int()], scales, weight.group_inputs)
    scales, zeros = weight.groups.transpose(0, 1).split(1, 2)
    groups = values.float().reshape(len(values), len(weight.groups), -1)
    return groups.sub_(zeros).mul_(scales).flatten(1)


def _scale_groups(values: Tensor, padded_scales: Tensor, group_inputs: int) -> Tensor:
    groups: Tensor = values.unflatten(1, (-1, group_inputs))
    return groups.mul_(padded_scales[:, : groups.shape[1], None]).flatten(1)
