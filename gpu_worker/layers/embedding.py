"""The token embedding."""

import torch.nn.functional as F
from torch import Tensor

from gpu_worker.layers.adaptable import Adapt, Adaptable
from gpu_worker.loading.weights import Weights


class Embedding(Adaptable):
    """To an adapter, a linear layer whose input is one-hot."""

    def __init__(self, weights: Weights, name: str, vocab_size: int, hidden_size: int) -> None:
        super().__init__(vocab_size, {name: hidden_size})
        self.weight = weights.read(f"{name}.weight", vocab_size, hidden_size)

    def matrix(self) -> Tensor:
        return self.weight.T

    def __call__(self, token_ids: Tensor, adapt: Adapt) -> Tensor:
        y = F.embedding(token_ids, self.weight)
        if adapt:
            adapt(self, token_ids, y)
        return y
