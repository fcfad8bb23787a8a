"""`--quantization`: rounds each matrix as it is read, so the model never has to fit unquantised."""

from functools import partial

import torch
from torch import Tensor

from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import ALL, MatrixPart, MatrixSource, Weights, read_plain
from gpu_worker.quantization.codes import Codes
from gpu_worker.quantization.fusing import fuse
from gpu_worker.quantization.matrices import make_matrix
from gpu_worker.quantization.rotation import RotatedMatrix, make_rotation, rotate
from gpu_worker.quantization.schemes import MIN_GROUP_SIZE, WHOLE, Scheme
from gpu_worker.quantization.shards import cut, groups_of
from octavo_api.runtime.process import StartupError
from octavo_kernels.runtime.tensors import LARGEST_CODES

_GROUP_SIZES = (128, 64, 32, MIN_GROUP_SIZE)
MODES = {
    "fp8": Scheme("fp8", inputs="per-token"),
    "fp8-per-tensor": Scheme("fp8", outputs_per_scale=WHOLE, inputs="per-token"),
    "int8": Scheme("int8"),
    "int4": Scheme("int4", inputs_per_scale=_GROUP_SIZES[0]),
    "w8a8": Scheme("int8", inputs="per-token"),
}
# Rounding makes float32 copies of this many values at a time.
_CHUNK_ELEMENTS = 1 << 24


def read_rounded(scheme: Scheme, weights: Weights, source: MatrixSource) -> Matrix:
    if source.is_sensitive:
        return read_plain(weights, source)
    if scheme.kind == "int4":
        return fuse(source, partial(_read_int4, weights, source), weights.dtype)
    # Only INT8 activations need rotating. FP8's steps shrink with its values, so large inputs do
    # it no harm, and experts take their activations unquantised.
    is_rotated = scheme.kind == "int8" and scheme.inputs != "plain" and not source.num_experts
    rotation = make_rotation(source, weights.device, weights.dtype) if is_rotated else None
    matrix = fuse(source, partial(_read_8_bit, weights, scheme, source, rotation), weights.dtype)
    return matrix if rotation is None else RotatedMatrix.of(matrix, rotation)


def round_head(scheme: Scheme, weight: Tensor) -> Matrix:
    """`--head-quantization`: rounds each row to eight bits, whatever the layers' format is."""
    return make_matrix(_round_8_bit(scheme, weight), weight.dtype)


def _read_8_bit(
    weights: Weights,
    scheme: Scheme,
    source: MatrixSource,
    rotation: Tensor | None,
    part: MatrixPart,
) -> Codes:
    # Each rank reads all weights that share a scale, so scales do not depend on the number of
    # ranks.
    is_per_tensor = scheme.outputs_per_scale == WHOLE
    needed = part._replace(rows=ALL) if is_per_tensor else part
    weight = weights.read_dense(source._replace(parts=(needed,), columns=ALL))
    if rotation is not None:
        weight = rotate(weight, rotation)
    return cut(_round_8_bit(scheme, weight), part.rows if is_per_tensor else ALL, source.columns)


def _round_8_bit(scheme: Scheme, weight: Tensor) -> Codes:
    peaks = torch.maximum(weight.amax(1, keepdim=True), -weight.amin(1, keepdim=True)).float()
    if scheme.outputs_per_scale == WHOLE:
        peaks = peaks.max().expand_as(peaks)
    dtype = torch.float8_e4m3fn if scheme.kind == "fp8" else torch.int8
    limit = LARGEST_CODES[dtype]
    scales = _usable(peaks / limit)
    values = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for rows in _chunks(weight):
        scaled = (weight[rows] / scales[rows]).clamp_(-limit, limit)
        values[rows] = scaled if dtype.is_floating_point else scaled.round_()
    return Codes(scheme.kind, values, scales, quantizes_inputs=scheme.inputs != "plain")


def _read_int4(weights: Weights, source: MatrixSource, part: MatrixPart) -> Codes:
    size = next((size for size in _GROUP_SIZES if source.num_inputs % size == 0), None)
    if size is None:
        raise StartupError(
            f"--quantization int4 needs a multiple of {MIN_GROUP_SIZE} inputs, "
            f"and {part.module} has {source.num_inputs}"
        )
    wanted = groups_of(part.module, source.columns, source.num_inputs, source.num_inputs // size)
    # If a row is one group, it is read whole and cut afterwards, so that all ranks share its scale.
    before, after = (ALL, source.columns) if wanted == ALL else (source.columns, ALL)
    weight = weights.read_dense(source._replace(parts=(part,), columns=before))
    groups = weight.unflatten(1, (-1, size))  # [outputs, groups, inputs of a group]
    low, high = (it.float() for it in groups.aminmax(dim=2, keepdim=True))
    low, high = low.clamp(max=0), high.clamp(min=0)
    # Scales that the model's dtype holds exactly lose nothing when a matrix stores them so.
    scales = _usable(((high - low) / 15).to(weight.dtype).float())
    zeros = (-low / scales).round_().clamp_(0, 15)
    values = torch.empty(groups.shape, dtype=torch.uint8, device=weight.device)
    for rows in _chunks(weight):
        values[rows] = (groups[rows] / scales[rows]).round_().add_(zeros[rows]).clamp_(0, 15)
    return cut(Codes("int4", values.flatten(1), scales[:, :, 0], zeros[:, :, 0]), ALL, after)


def _usable(scales: Tensor) -> Tensor:
    """Replaces the scale of 0 that weights of all zeros would get."""
    return scales.masked_fill(scales == 0, 1)


def _chunks(weight: Tensor) -> list[slice]:
    size = max(_CHUNK_ELEMENTS // weight.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(weight), size)]
