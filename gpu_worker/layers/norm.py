"""LayerNorm and RMSNorm, whose weights an adapter may replace."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.layers.adaptable import Adapt, Adaptable, Cut
from gpu_worker.layers.linear import Linear
from gpu_worker.loading.weights import Weights
from octavo_kernels.elementwise import add_layer_norm, add_rms_norm
from octavo_kernels.gemm import quantize_norm
from octavo_kernels.gemm.quantized_weight import Tokens
from octavo_kernels.lora import add_adapted_norm


class Norm(Adaptable):
    shift = 0.0  # The norm scales by this plus the weight that is stored.

    def __init__(self, name: str, weight: Tensor, bias: Tensor | None, eps: float) -> None:
        super().__init__({name: Cut(len(weight), len(weight))}, bias)
        self.weight = weight
        self._eps = eps

    def matrix(self) -> Tensor:
        return self.weight.diag()


class LayerNorm(Norm):
    def __init__(
        self, weights: Weights, name: str, size: int, eps: float, has_bias: bool = True
    ) -> None:
        weight = weights.read(f"{name}.weight", size)
        bias = weights.read(f"{name}.bias", size) if has_bias else None
        super().__init__(name, weight, bias, eps)
        # The kernels take a norm without a bias for an RMSNorm.
        self._kernel_bias = torch.zeros_like(weight) if bias is None else bias

    def __call__(self, x: Tensor, adapt: Adapt = None) -> Tensor:
        if adapt and (changes := adapt.norm_changes(self)):
            return add_adapted_norm(x, None, self.weight, self._kernel_bias, self._eps, changes)[0]
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self._eps)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds x to the residual in place, and returns the sum's norm and the sum."""
        return add_layer_norm(x, residual, self.weight, self._kernel_bias, self._eps)


class RmsNorm(Norm):
    def __init__(
        self, weights: Weights, name: str, size: int, eps: float, shift: float = 0.0
    ) -> None:
        """Gemma's norms have a shift of 1. That sum would lose digits in 16 bits."""
        weight = weights.read(f"{name}.weight", size)
        super().__init__(name, shift + weight.float() if shift else weight, None, eps)
        self.shift = shift

    def add(self, x: Tensor, residual: Tensor | None, adapt: Adapt) -> tuple[Tensor, Tensor]:
        """Adds x to the residual in place, and returns the sum's norm and the sum."""
        if adapt and (changes := adapt.norm_changes(self)):
            return add_adapted_norm(x, residual, self.weight, None, self._eps, changes)
        return add_rms_norm(x, residual, self.weight, self._eps)

    def add_for(
        self, layer: Linear, x: Tensor, residual: Tensor | None, adapt: Adapt
    ) -> tuple[Tokens, Tensor]:
        """Does the same for a norm that only `layer` reads, and quantises it if the layer would."""
        if weight := layer.rounds_for(len(x), adapt):
            return quantize_norm(x, residual, self.weight, self._eps, weight)
        return self.add(x, residual, adapt)
