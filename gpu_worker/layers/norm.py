"""Layer normalisation, with a weight and a bias."""

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.loading.weights import Weights
from octavo_kernels.elementwise import add_layer_norm


class LayerNorm:
    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self._weight = weights.read(f"{name}.weight", size)
        self._bias = weights.read(f"{name}.bias", size)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)

    def add(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Adds x to the residual in place, and returns the sum's norm and the sum."""
        return add_layer_norm(x, residual, self._weight, self._bias, self._eps)
