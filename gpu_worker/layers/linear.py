"""The one linear layer. Every matrix product with a weight goes through it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpu_worker.layers.adaptable import Adapt, Adaptable
from gpu_worker.layers.matrix import DenseMatrix, Matrix
from gpu_worker.loading.weights import MatrixPart, MatrixSource, Weights


class Linear(Adaptable):
    def __init__(self, stored: Matrix, widths: dict[str, int], bias: Tensor | None = None) -> None:
        super().__init__(stored.num_inputs, widths, bias)
        self.stored = stored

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
        widths = {prefix + part: width for part, width in parts.items()}
        own = tuple(MatrixPart(name, width) for name, width in widths.items())
        stored = weights.read_matrix(MatrixSource(own, num_inputs, is_transposed=is_transposed))
        biases = [weights.read(f"{name}.bias", n) for name, n in widths.items() if has_bias]
        return cls(stored, widths, torch.cat(biases) if biases else None)

    @classmethod
    def load_head(cls, weights: Weights, embedding: Tensor, *, is_tied: bool) -> "Linear":
        """As in transformers, a stored head that differs from the embedding unties them."""
        head = embedding
        if not is_tied or weights.has("lm_head.weight"):
            head = weights.read("lm_head.weight", *embedding.shape)
        stored = DenseMatrix.of(embedding if is_tied and torch.equal(head, embedding) else head)
        return cls(stored, {"lm_head": len(embedding)})

    def matrix(self) -> Tensor:
        return self.stored.dense()

    def __call__(self, x: Tensor, adapt: Adapt, out: Tensor | None = None) -> Tensor:
        y = self.stored.product(x, self.bias, out)
        if adapt:
            adapt(self, x, y)
        return y
