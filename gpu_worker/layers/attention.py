"""Defines a step as a model sees it, and the self-attention layer that uses it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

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
    """Holds one layer's KV blocks, with the attention metadata of its cache group for a step."""

    blocks: Tensor  # [blocks, KV factor, KV heads, tokens per block, head dim]
    slot_mapping: Tensor  # [tokens] where each token's key and value are written
    batch: AttentionBatch
    attend: Attend  # the paged attention kernel, bound to the batch


@dataclass(frozen=True)
class CrossStep:
    """Holds the encoder's keys and values, bound to a step of the decoder."""

    blocks: tuple[Tensor, ...]  # by layer
    attend: Attend
    mask: ScoreBias | None = None
    skips: Tensor | None = None  # bool [tokens, 1], true for tokens that skip cross-attention


class Overlay(NamedTuple):
    """Gives a value for some of a step's tokens, in tensors whose sizes do not depend on which."""

    is_set: Tensor  # bool [tokens]
    values: Tensor  # [tokens, width], with anything where it is not set

    def over(self, others: Tensor | float) -> Tensor:
        return self.values.where(self.is_set[:, None], others)


@dataclass(frozen=True)
class ForwardStep:
    """Holds all that a model reads in one forward pass, in tensors on the device."""

    rows: StepRows
    inputs: StepInputs
    caches: list[LayerCache]  # by layer
    cos_sins: list[Tensor | None]  # the RoPE table of each layer
    adapt_tokens: Adapt = None  # LoRA for a matrix that has all the step's tokens
    adapt_rows: Adapt = None  # LoRA for one that has the tokens of `inputs.last_tokens`
    embeddings: tuple[Overlay, ...] = ()  # of images and virtual tokens
    deepstack: tuple[Overlay, ...] = ()  # image features to add after each of the first layers
    stage_input: Tensor | None = None  # the hidden states from an earlier pipeline stage
    # Recurrent state, each [slots, ...]. A slot's is junk while its row starts at position 0.
    states: tuple[Tensor, ...] = ()
    cross: CrossStep | None = None
    # If this is set, the runner copies as many rows of the head's input to it as it has.
    kept_hidden: Tensor | None = None
    # A `Decoder` copies the inputs of these layers into these tensors, for an EAGLE-3 drafter.
    taps: dict[int, Tensor] | None = None

    def with_embeddings(self, given: Overlay) -> "ForwardStep":
        """Replace some tokens' embeddings. Their ids may be outside the table, so they become 0."""
        self.inputs.token_ids.masked_fill_(given.is_set, 0)
        return replace(self, embeddings=(*self.embeddings, given))

    def embed(self, embedding: Embedding) -> Tensor:
        x = embedding(self.inputs.token_ids, self.adapt_tokens)
        for overlay in self.embeddings:
            x = overlay.over(x)
        return x


@dataclass(frozen=True)
class SelfAttention:
    layer: int
    scale: float
    head_norm: HeadNorm | None = None
    soft_cap: float = 0.0
    bias: ScoreBias | None = None
    sink_logits: Tensor | None = None  # float32 [heads], for learned attention sinks
    # `rope_and_write_kv` explains these two. With "q", `layer` is the one whose KV is shared.
    parts: str = "qkv"
    norms_values: bool = False

    def write_kv(self, qkv: Tensor, step: ForwardStep) -> Tensor:
        """Write the KV, overwriting `qkv`, and return the rotated queries."""
        cache, cos_sin = step.caches[self.layer], step.cos_sins[self.layer]
        return rope_and_write_kv(
            qkv,
            step.inputs.positions,
            cache.slot_mapping,
            cache.blocks,
            cos_sin,
            self.head_norm,
            self.parts,
            self.norms_values,
        )

    def __call__(self, qkv: Tensor, step: ForwardStep) -> Tensor:
        """Write the KV and attend, overwriting `qkv`. The result is [tokens, heads * head dim]."""
        cache, queries = step.caches[self.layer], self.write_kv(qkv, step)
        attended = cache.attend(
            queries, cache.blocks, self.scale, None, self.soft_cap, self.bias, self.sink_logits
        )
        return attended.flatten(1)
