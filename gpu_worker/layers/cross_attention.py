"""Cross-attention lets a decoder attend to its encoder's output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import Linear
from octavo_kernels.attention import rope_and_write_kv


@dataclass(frozen=True)
class CrossAttention:
    layer: int
    scale: float
    query: Linear
    key_value: Linear
    output: Linear

    def write(self, encoded: Tensor, step: ForwardStep, blocks: Tensor, places: Tensor) -> None:
        """Project the encoder's output to keys and values, and write them to the cache."""
        key_value = self.key_value(encoded, step.adapt_tokens)
        rope_and_write_kv(key_value, step.inputs.positions, places, blocks, None, None)

    def __call__(self, x: Tensor, step: ForwardStep) -> Tensor:
        assert step.cross
        blocks, adapt = step.cross.blocks[self.layer], step.adapt_tokens
        queries = self.query(x, adapt).unflatten(1, (-1, blocks.shape[-1]))
        attended = step.cross.attend(queries, blocks, self.scale, bias=step.cross.mask)
        return self.output(attended.flatten(1), adapt)


def unless_skipped(step: ForwardStep, after: Tensor, before: Tensor | float) -> Tensor:
    """Choose `before` for the tokens that skip cross-attention, and `after` for the rest."""
    assert step.cross
    return after if step.cross.skips is None else torch.where(step.cross.skips, before, after)
