"""`--random-weights` with a quantised config: makes each module's codes on the device.

The weights have no mean, and the standard deviation of unquantised random ones.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import (
    HEAD,
    RANDOM_STD,
    MatrixPart,
    MatrixSource,
    RandomWeights,
    Weights,
)
from gpu_worker.quantization.codes import Codes, Kind
from gpu_worker.quantization.formats.stored import Format
from gpu_worker.quantization.fusing import fuse
from gpu_worker.quantization.schemes import Scheme
from gpu_worker.quantization.shards import ModuleShard
from octavo_kernels.gemm.quantized_weight import FP4_MAGNITUDES
from octavo_kernels.runtime.tensors import LARGEST_CODES

_FP4_STD = math.sqrt(sum(it**2 for it in FP4_MAGNITUDES) / len(FP4_MAGNITUDES))
# These are the standard deviations of the values that `_random_values` makes.
_VALUE_STDS = {
    "fp8": 32.0,
    "int8": math.sqrt(127 * 128 / 3),
    "int4": math.sqrt(7 * 8 / 3),
    "mxfp4": _FP4_STD,
    "nvfp4": _FP4_STD,
}
# A static scale covers activations up to this size.
_LARGEST_INPUT = 8.0


def read_random(form: Format, weights: Weights, source: MatrixSource) -> Matrix:
    assert isinstance(weights, RandomWeights)

    def read_part(part: MatrixPart) -> Codes | Tensor:
        # Configs need not list routers as exceptions, since few of them are linear modules.
        is_router = source.is_sensitive and part.module != HEAD
        if is_router or (scheme := form.scheme_of(part.module)) is None:
            return weights.read_dense(source._replace(parts=(part,)))
        return _random_codes(ModuleShard(source, part), scheme, weights.generator)

    return fuse(source, read_part, weights.dtype)


def _random_codes(module: ModuleShard, scheme: Scheme, generator: torch.Generator) -> Codes:
    """Makes the whole module and then cuts it, so that the ranks hold parts of one model."""
    values = _random_values(scheme.kind, module.shape, generator)[module.index]
    scale = RANDOM_STD / _VALUE_STDS[scheme.kind]
    scales = torch.full(module.grid(scheme), scale, device=generator.device)
    if scheme.kind == "nvfp4":
        codes = module.codes(scheme, values, torch.ones_like(scales))
        return replace(codes, global_scales=scales.new_full((len(values),), scale))
    if scheme.kind == "mxfp4":
        # The powers of two on either side are mixed, so that the mean square is the scale's.
        lower = 2.0 ** math.floor(math.log2(scale))
        scales.bernoulli_(((scale / lower) ** 2 - 1) / 3, generator=generator).add_(1).mul_(lower)
    input_scale = None
    if scheme.inputs == "static":
        input_scale = scales.new_full((1,), _LARGEST_INPUT / LARGEST_CODES[values.dtype])
    return module.codes(scheme, values, scales, input_scale=input_scale)


def _random_values(kind: Kind, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    if kind == "fp8":
        normal = torch.empty(shape, dtype=torch.bfloat16, device=generator.device)
        return normal.normal_(0, _VALUE_STDS[kind], generator=generator).to(torch.float8_e4m3fn)
    dtype, low, high = torch.uint8, int(kind == "int4"), 16
    if kind == "int8":
        dtype, low, high = torch.int8, -127, 128
    return torch.randint(
        low, high, shape, dtype=dtype, device=generator.device, generator=generator
    )
