"""The seam between a linear layer and the way that its weight is stored."""

import os
import platform
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from octavo_kernels.elementwise import activate
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.gemm import gated_linear, linear, linear_before_lora
from octavo_kernels.gemm.quantized_weight import QuantizedWeight, Tokens
from octavo_kernels.moe import grouped_matmul
from octavo_kernels.moe.epilogue import Epilogue
from octavo_kernels.moe.tiles import Routing

# oneDNN and torch's wrapper of it each keep 1024 kernels, one for each batch size and weight
# shape. Steps of every size would grow a CPU worker by a gigabyte, and rebuilding one is quick.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


@dataclass(frozen=True, eq=False)
class Matrix(ABC):
    """A weight, which may be plain, quantised or streamed from the host.

    For a layer of experts it holds each expert's rows after the previous one's. Each tensor is a
    field of its own, so that streaming can move them all.
    """

    num_outputs: int
    num_inputs: int

    @abstractmethod
    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        """Returns [tokens, outputs] in the dtype of `x`, and leaves `x` as it is."""

    def gated_matmul(
        self, x: Tensor, bias: Tensor | None, activation: Activation, after: QuantizedWeight | None
    ) -> Tokens:
        """Returns the activation of the matmul, whose outputs are the gates and then the ups.

        `after` is the next matrix's `rounds_for`, and the result may be quantised for it.
        """
        return activate(self.matmul(x, bias, None), activation)

    def matmul_before_lora(
        self, x: Tensor, bias: Tensor | None, out: Tensor | None
    ) -> tuple[Tensor, bool]:
        """Returns the matmul, and whether the next kernel may read x while the matmul runs."""
        return self.matmul(x, bias, out), False

    def rounds_for(self) -> QuantizedWeight | None:
        """Returns the weight if `matmul` only quantises x for it, and multiplies the two.

        The kernel that makes x can then quantise it too.
        """
        return None

    def grouped_matmul(self, x: Tensor, routing: Routing, epilogue: Epilogue) -> Tensor:
        """Returns each token times each of its experts' rows, after the epilogue."""
        return grouped_matmul(x, self.dense(), routing, epilogue)

    @abstractmethod
    def dense(self) -> Tensor:
        """Returns the weight as [outputs, inputs], in the model's dtype."""

    def select(self, rows: range) -> "Matrix":
        """Returns those outputs alone, to call `dense` on. A quantised matrix stays quantised."""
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
    def of(cls, weight: Tensor, is_grouped: bool = False) -> "DenseMatrix":
        """`weight` is [outputs, inputs]. If `is_grouped`, it is for `grouped_matmul`."""
        stored = weight.contiguous()
        if not is_grouped and _packs_for_onednn(weight):
            stored = torch.ops.mkldnn._reorder_linear_weight(stored, None)
        return cls(weight.shape[0], weight.shape[1], stored)

    def matmul(self, x: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
        if not self.weight.is_mkldnn:
            return linear(x, self.weight, bias, out)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.weight, bias, "none", [], "")
        return y if out is None else out.copy_(y)

    def gated_matmul(
        self, x: Tensor, bias: Tensor | None, activation: Activation, after: QuantizedWeight | None
    ) -> Tokens:
        if self.weight.is_mkldnn:
            return super().gated_matmul(x, bias, activation, after)
        return gated_linear(x, self.weight, bias, activation)

    def matmul_before_lora(
        self, x: Tensor, bias: Tensor | None, out: Tensor | None
    ) -> tuple[Tensor, bool]:
        if self.weight.is_mkldnn:
            return super().matmul_before_lora(x, bias, out)
        return linear_before_lora(x, self.weight, bias, out)

    def dense(self) -> Tensor:
        return self.weight.to_dense() if self.weight.is_mkldnn else self.weight


def _packs_for_onednn(weight: Tensor) -> bool:
    # PyTorch's own matmul repacks the weight on every call, which dominates at decode batch sizes.
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )
