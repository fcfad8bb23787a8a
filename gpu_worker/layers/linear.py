"""The one linear layer. Every matrix product with a weight goes through it."""

import platform
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.loading.weights import Weights


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        """`weight` is [outputs, inputs]."""
        self._bias = bias
        self._weight = weight.contiguous()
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
        return cls(weight, torch.cat(biases) if biases else None)

    @classmethod
    def load_head(cls, weights: Weights, embedding: Tensor, *, is_tied: bool) -> "Linear":
        """As in transformers, a stored head that differs from the embedding unties them."""
        if is_tied and not weights.has("lm_head.weight"):
            return cls(embedding)
        head = weights.read("lm_head.weight", *embedding.shape)
        return cls(embedding if is_tied and torch.equal(head, embedding) else head)

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if self._weight.is_mkldnn:
            y: Tensor = torch.ops.mkldnn._linear_pointwise(
                x, self._weight, self._bias, "none", [], ""
            )
        elif out is not None and self._bias is None:
            return torch.mm(x, self._weight.T, out=out)
        else:
            y = F.linear(x, self._weight, self._bias)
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
