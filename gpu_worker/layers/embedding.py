"""The token embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.layers.adaptable import Adapt, Adaptable
from gpu_worker.loading.weights import Weights


class Embedding(Adaptable):
    """To an adapter, a linear layer whose input is one-hot."""

    def __init__(
        self, weights: Weights, name: str, vocab_size: int, hidden_size: int, scale: float = 1.0
    ) -> None:
        super().__init__(vocab_size, {name: hidden_size})
        self.weight = weights.read(f"{name}.weight", vocab_size, hidden_size)
        # Rounded, as in transformers: in bfloat16 the root of 3072 is 55.5.
        self._scale = float(torch.tensor(scale).to(weights.dtype))

    def matrix(self) -> Tensor:
        return self.weight.T

    def __call__(self, token_ids: Tensor, adapt: Adapt) -> Tensor:
        y = F.embedding(token_ids, self.weight)
        if adapt:
            adapt(self, token_ids, y)
        return y if self._scale == 1 else y.mul_(self._scale)
