"""Layer normalisation, with a weight and a bias."""

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.loading.weights import Weights


class LayerNorm:
    def __init__(self, weights: Weights, name: str, size: int, eps: float) -> None:
        self._weight = weights.read(f"{name}.weight", size)
        self._bias = weights.read(f"{name}.bias", size)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)
