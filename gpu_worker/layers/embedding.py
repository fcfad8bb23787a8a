"""The token embedding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.shard import Shard
from gpu_worker.layers.adaptable import Adapt, Adaptable, Cut
from gpu_worker.loading.weights import ALL, Weights


def read_vocabulary(
    weights: Weights, name: str, shape: tuple[int, int], rows: slice, num_spare: int
) -> Tensor:
    """Reads some rows of a [vocabulary, hidden] weight. Its last `num_spare` rows are zeros."""
    if not num_spare:
        return weights.read(name, *shape, index=(rows,))
    own, num_stored = range(shape[0])[rows], shape[0] - num_spare
    stored = slice(min(own.start, num_stored), min(own.stop, num_stored))
    weight = weights.read(name, num_stored, shape[1], index=(stored,))
    return F.pad(weight, (0, 0, 0, len(own) - len(weight)))


class Embedding(Adaptable):
    """An adapter sees the embedding as a linear layer whose input is one-hot."""

    def __init__(
        self, weights: Weights, name: str, cut: Cut, shard: Shard, scale: float, num_spare: int
    ) -> None:
        super().__init__({name: cut})
        shape = (cut.num_inputs, cut.num_outputs)
        self.weight = read_vocabulary(weights, f"{name}.weight", shape, cut.columns, num_spare)
        self._shard = shard
        # The scale is rounded as in transformers, where in bfloat16 the root of 3072 is 55.5.
        self._scale = float(torch.tensor(scale).to(weights.dtype))

    @staticmethod
    def load(
        weights: Weights,
        name: str,
        shape: tuple[int, int],
        shard: Shard,
        scale: float = 1.0,
        num_spare: int = 0,
    ) -> "Embedding":
        """`shape` is [vocabulary, hidden]."""
        if not shard.is_split:
            return Embedding(weights, name, Cut(*shape, ALL), shard, scale, num_spare)
        return _VocabParallelEmbedding(
            weights, name, Cut(*shape, shard.vocabulary(shape[0])), shard, scale, num_spare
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
