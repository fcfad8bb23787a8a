"""The one linear layer. Every matrix product with a weight goes through it."""

import os
import platform
from collections.abc import Mapping

import torch
from torch import Tensor

from gpu_worker.layers.adaptable import Adapt, Adaptable
from gpu_worker.loading.weights import Weights
from octavo_kernels.backend import kernels_for

# oneDNN and torch's wrapper of it each keep 1024 kernels, one for each batch size and weight
# shape. Steps of every size would grow a CPU worker by a gigabyte, and rebuilding one is quick.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


class Linear(Adaptable):
    def __init__(self, weight: Tensor, widths: dict[str, int], bias: Tensor | None = None) -> None:
        """`weight` is [outputs, inputs]."""
        super().__init__(weight.shape[1], widths, bias)
        self._weight = weight.contiguous()
        self._linear = kernels_for(weight.device).linear
        if _packs_for_onednn(weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, None)

    @classmethod
    def load(
        cls,
        weights: Weights,
        prefix: str,
        num_inputs: int,
        parts: Mapping[str, int],
        *,
        has_bias: bool,
        is_transposed: bool = False,
    ) -> "Linear":
        """Fuses the modules under `prefix` that `parts` names, with their output widths."""
        matrices, biases = [], []
        for part, num_outputs in parts.items():
            name = prefix + part
            if is_transposed:
                matrices.append(weights.read(f"{name}.weight", num_inputs, num_outputs).T)
            else:
                matrices.append(weights.read(f"{name}.weight", num_outputs, num_inputs))
            if has_bias:
                biases.append(weights.read(f"{name}.bias", num_outputs))
        weight = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
        widths = {prefix + part: width for part, width in parts.items()}
        return cls(weight, widths, torch.cat(biases) if biases else None)

    @classmethod
    def load_head(cls, weights: Weights, embedding: Tensor, *, is_tied: bool) -> "Linear":
        """As in transformers, a stored head that differs from the embedding unties them."""
        widths = {"lm_head": len(embedding)}
        if is_tied and not weights.has("lm_head.weight"):
            return cls(embedding, widths)
        head = weights.read("lm_head.weight", *embedding.shape)
        return cls(embedding if is_tied and torch.equal(head, embedding) else head, widths)

    def matrix(self) -> Tensor:
        return self._weight.to_dense() if self._weight.is_mkldnn else self._weight

    def __call__(self, x: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        y = self._product(x, out)
        if adapt:
            adapt(self, x, y)
        return y

    def _product(self, x: Tensor, out: Tensor | None) -> Tensor:
        if not self._weight.is_mkldnn:
            return self._linear(x, self._weight, self.bias, out)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, self.bias, "none", [], "")
        return y if out is None else out.copy_(y)


def _packs_for_onednn(weight: Tensor) -> bool:
    # The plain product repacks the weight on every call, which dominates at decode batch sizes.
    return (
        weight.device.type == "cpu"
        and weight.dtype == torch.float32
        and platform.machine() == "x86_64"
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    )
