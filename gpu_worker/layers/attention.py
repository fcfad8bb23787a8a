"""A step as a model sees it, and the attention layer that uses it."""

from dataclasses import dataclass

from torch import Tensor

from gpu_worker.layers.adaptable import Adapt
from gpu_worker.layers.embedding import Embedding
from octavo_kernels.attention import rope_and_write_kv
from octavo_kernels.runtime.tensors import (
    Attend,
    AttentionBatch,
    HeadNorm,
    ScoreBias,
    StepInputs,
    StepRows,
)


@dataclass(frozen=True)
class LayerCache:
    """One layer's share of its cache group, bound to a step."""

    blocks: Tensor  # [blocks, KV factor, KV heads, tokens per block, head dim]
    slot_mapping: Tensor  # [tokens]
    batch: AttentionBatch
    attend: Attend  # the plain kernel, bound to the batch


@dataclass(frozen=True)
class CrossStep:
    """The encoder's keys and values, bound to a decoder's step."""

    blocks: tuple[Tensor, ...]  # by layer
    attend: Attend
    mask: ScoreBias | None
    skips: Tensor | None  # bool [tokens, 1]: those that leave out cross-attention


@dataclass(frozen=True)
class ForwardStep:
    rows: StepRows
    inputs: StepInputs
    caches: list[LayerCache]  # by layer
    cos_sins: list[Tensor | None]  # by layer
    adapt_tokens: Adapt  # for a matrix with all the step's tokens
    adapt_rows: Adapt  # for one with the tokens of `inputs.last_tokens`
    virtual_tokens: tuple[Tensor, Tensor] | None  # places among the tokens, and embeddings
    stage_input: Tensor | None = None  # the hidden states, if an earlier stage has computed them
    # Each [slots, ...]. A slot's is junk while the row in it starts at position 0.
    states: tuple[Tensor, ...] = ()
    cross: CrossStep | None = None

    def embed(self, embedding: Embedding) -> Tensor:
        x = embedding(self.inputs.token_ids, self.adapt_tokens)
        if self.virtual_tokens:
            places, rows = self.virtual_tokens
            x.index_copy_(0, places, rows.to(x.dtype))
        return x


@dataclass(frozen=True)
class SelfAttention:
    layer: int
    scale: float
    head_norm: HeadNorm | None = None
    soft_cap: float = 0.0
    bias: ScoreBias | None = None

    def __call__(self, qkv: Tensor, step: ForwardStep) -> Tensor:
        """From the fused projection, which it overwrites, to [tokens, heads * head dim]."""
        cache, cos_sin = step.caches[self.layer], step.cos_sins[self.layer]
        queries = rope_and_write_kv(
            qkv, step.inputs.positions, cache.slot_mapping, cache.blocks, cos_sin, self.head_norm
        )
        attended = cache.attend(queries, cache.blocks, self.scale, None, self.soft_cap, self.bias)
        return attended.flatten(1)
