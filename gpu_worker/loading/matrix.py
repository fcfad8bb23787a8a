"""The seam between a linear layer and the way that its weight is stored."""

import os
import platform
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_kernels.gemm import linear

# oneDNN and torch's wrapper of it each keep 1024 kernels, one for each batch size and weight
# shape. Steps of every size would grow a CPU worker by a gigabyte, and rebuilding one is quick.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


@dataclass(frozen=True, eq=False)
class Matrix(ABC):
    """Each tensor that it holds is a field of its own, so that streaming can move them."""

    num_outputs: int
    num_inputs: int

    @abstractmethod
    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        """[tokens, outputs] in the dtype of `x`, which it leaves as it is."""

    @abstractmethod
    def dense(self) -> Tensor:
        """[outputs, inputs], in the model's dtype."""

    def select(self, rows: range) -> "Matrix":
        """Those outputs alone, for `dense`. A quantised matrix stays quantised."""
        return DenseMatrix(len(rows), self.num_inputs, self.dense()[rows.start : rows.stop])

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def num_bytes(self) -> int:
        return sum(tensor.numel() * tensor.itemsize for tensor in self.tensors().values())


@dataclass(frozen=True, eq=False)
class DenseMatrix(Matrix):
    weight: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "DenseMatrix":
        """`weight` is [outputs, inputs]."""
        stored = weight.contiguous()
        if _packs_for_onednn(weight):
            stored = torch.ops.mkldnn._reorder_linear_weight(stored, None)
        return cls(weight.shape[0], weight.shape[1], stored)

    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        if not self.weight.is_mkldnn:
            return linear(x, self.weight, bias, out)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, bias, "none", [], "")
        return y if out is None else out.copy_(y)

    def dense(self) -> Tensor:
        return self.weight.to_dense() if self.weight.is_mkldnn else self.weight


def _packs_for_onednn(weight: Tensor) -> bool:
    # The plain product repacks the weight on every call, which dominates at decode batch sizes.
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )
