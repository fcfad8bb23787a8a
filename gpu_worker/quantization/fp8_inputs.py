"""`--quantization w4a8`: has INT4 matrices multiply large steps in FP8."""

from dataclasses import replace

import torch

from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import MatrixReader, MatrixSource, Weights
from gpu_worker.quantization.fusing import StackedMatrix
from gpu_worker.quantization.matrices import QuantizedMatrix
from octavo_api.runtime.process import StartupError
from octavo_kernels.gemm.quantized_weight import RUN_INPUTS
from octavo_kernels.runtime.hardware import has_fp8

W4A8 = "w4a8"
# This is TensorRT-LLM's name for groups of INT4 with FP8 activations.
W4A8_NAME = "W4A8_AWQ"


def require_w4a8_support(device: torch.device, dtype: torch.dtype) -> None:
    if device.type != "cpu" and (not has_fp8(device) or dtype == torch.float32):
        raise StartupError(
            f"--quantization {W4A8} needs a GPU of compute capability 8.9 or more, and a 16-bit "
            "--dtype. The same weights serve with unquantised activations under "
            "--quantization int4, or with no flag if the checkpoint is quantised."
        )


def read_with_fp8_inputs(read: MatrixReader, weights: Weights, source: MatrixSource) -> Matrix:
    matrix = read(weights, source)
    if source.is_sensitive or source.num_experts:
        return matrix
    return _with_fp8_inputs(matrix, source.parts[0].module)


def _with_fp8_inputs(matrix: Matrix, module: str) -> Matrix:
    if isinstance(matrix, StackedMatrix):
        return replace(matrix, parts=tuple(_with_fp8_inputs(it, module) for it in matrix.parts))
    if not isinstance(matrix, QuantizedMatrix) or not matrix.weight.is_packed:
        return matrix
    weight = matrix.weight
    if weight.is_fp4 or not weight.dequantizes_by_block or weight.num_inputs % RUN_INPUTS:
        raise StartupError(
            f"--quantization {W4A8} needs INT4 groups that are a multiple of {RUN_INPUTS} inputs, "
            f"and those of {module} are not"
        )
    return replace(matrix, is_w4a8=True)
