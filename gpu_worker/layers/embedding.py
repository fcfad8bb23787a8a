"""The token embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.adaptable import Adapt, Adaptable, Cut
from gpu_worker.loading.weights import ALL, Weights


class Embedding(Adaptable):
    """An adapter sees the embedding as a linear layer whose input is one-hot."""

    def __init__(self, weights: Weights, name: str, cut: Cut, shard: Shard, scale: float) -> None:
        super().__init__({name: cut})
        shape = (cut.num_inputs, cut.num_outputs)
        self.weight = weights.read(f"{name}.weight", *shape, index=(cut.columns,))
        self._shard = shard
        # The scale is rounded as in transformers, where in bfloat16 the root of 3072 is 55.5.
        self._scale = float(torch.tensor(scale).to(weights.dtype))

    @staticmethod
    def load(
        weights: Weights, name: str, shape: tuple[int, int], shard: Shard, scale: float = 1.0
    ) -> "Embedding":
        """`shape` is [vocabulary, hidden]."""
        if shard.tp == 1:
            return Embedding(weights, name, Cut(*shape, ALL), shard, scale)
        return _VocabParallelEmbedding(
            weights, name, Cut(*shape, shard.vocabulary(shape[0])), shard, scale
        )

    def matrix(self) -> Tensor:
        return self.weight.T

    def __call__(self, token_ids: Tensor, adapt: Adapt) -> Tensor:
        y = F.embedding(token_ids, self.weight)
        if adapt:
            adapt(self, token_ids, y)
        return y if self._scale == 1 else y.mul_(self._scale)


class _VocabParallelEmbedding(Embedding):
    """Each rank has a run of the vocabulary, and gives zeros for the other tokens."""

    def __call__(self, token_ids: Tensor, adapt: Adapt) -> Tensor:
        (cut,) = self.cuts.values()
        shifted = token_ids - cut.columns.start
        own = shifted.clamp(0, self.num_inputs - 1)
        y = super().__call__(own, adapt)
        return self._shard.all_reduce(y.masked_fill_((own != shifted)[:, None], 0))
