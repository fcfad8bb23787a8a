"""Spreads each input over its neighbours, so that INT8 activations need no calibration.

A few inputs are many times larger than the rest, and a token's scale then leaves the rest only a
few steps. An orthogonal mix of the inputs, with the same mix of the weight's columns, flattens
them and leaves the product as it was.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.loading.matrix import Matrix
from gpu_worker.loading.weights import MatrixSource
from gpu_worker.quantization.matrices import QuantizedMatrix

# These are powers of four, whose Hadamard matrices every dtype holds exactly.
_RUN_SIZES = (64, 16, 4, 1)


@dataclass(frozen=True, eq=False)
class RotatedMatrix(QuantizedMatrix):
    rotation: Tensor

    @classmethod
    def of(cls, matrix: Matrix, rotation: Tensor) -> "RotatedMatrix":
        """`matrix` holds a weight that `rotate` has mixed."""
        assert isinstance(matrix, QuantizedMatrix)
        return cls(**vars(matrix), rotation=rotation)

    def rounds_for(self) -> None:
        return None

    def _arrange(self, x: Tensor) -> Tensor:
        return super()._arrange(rotate(x, self.rotation))

    def dense(self) -> Tensor:
        return rotate(super().dense(), self.rotation)


def make_rotation(source: MatrixSource, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Returns a Hadamard matrix, its own inverse, for runs of inputs that no shard cuts."""
    start, stop, _ = source.columns.indices(source.num_inputs)
    size = next(n for n in _RUN_SIZES if math.gcd(start, stop, source.num_inputs) % n == 0)
    signs = torch.ones(1, 1)
    while len(signs) < size:
        signs = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), signs)
    return (signs / math.isqrt(size)).to(device, dtype)


def rotate(rows: Tensor, rotation: Tensor) -> Tensor:
    return (rows.reshape(-1, len(rotation)) @ rotation).view(rows.shape)
