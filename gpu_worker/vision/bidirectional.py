"""Lets the tokens of an image attend to one another in both directions, as Gemma's do.

The attention kernels stay causal. What each of an image's tokens sees of the later ones is computed
here, and merged into the kernel's result by log-sum-exp. The scheduler never ends a chunk inside
such an image, so those later tokens are always in the same step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import LayerCache
from octavo_kernels.attention.kv_layout import read_tokens
from octavo_kernels.runtime.tensors import Attend


class ImageSpans(NamedTuple):
    """Holds the runs of a step's tokens that are images, padded to the longest."""

    places: Tensor  # [spans, length] among the step's tokens; padding repeats a span's last
    is_hidden: Tensor  # [spans, 1, 1, queries, keys], for all but the later tokens of the span
    # These two index the tokens that have any later ones, in the flattened spans and in the step.
    sources: Tensor
    targets: Tensor

    @classmethod
    def of(cls, spans: Sequence[range], device: torch.device) -> "ImageSpans":
        firsts, lengths = np.array([(it.start, len(it)) for it in spans], np.int64).T[:, :, None]
        offsets = np.arange(lengths.max())
        places = firsts + np.minimum(offsets, lengths - 1)
        is_hidden = (offsets <= offsets[:, None]) | (offsets >= lengths)[:, None]
        sources = np.flatnonzero(offsets < lengths - 1)
        arrays = (places, is_hidden[:, None, None], sources, places.ravel()[sources])
        return cls(*(upload(it, device) for it in arrays))

    def widen(self, cache: LayerCache) -> LayerCache:
        """Return a layer's cache whose attention is bidirectional within the spans."""
        return replace(cache, attend=_Bidirectional(cache.attend, cache.slot_mapping, self))


@dataclass(frozen=True)
class _Bidirectional:
    causal: Attend
    slot_mapping: Tensor
    spans: ImageSpans

    def __call__(
        self, queries: Tensor, cache: Tensor, scale: float, *others: Any, **named: Any
    ) -> Tensor:
        assert not any([*others, *named.values()]), "no such model has a soft cap, bias or sinks"
        places, is_hidden, sources, targets = self.spans
        lse = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        out = self.causal(queries, cache, scale, lse)

        # Each of these is [spans, KV heads, heads that share them or 1, tokens, head dim].
        stored = read_tokens(cache, self.slot_mapping[places])
        keys, values = stored.permute(2, 0, 3, 1, 4).unsqueeze(3).unbind()
        own = queries[places].float().unflatten(2, (keys.shape[1], -1)).permute(0, 2, 3, 1, 4)
        scores = (own.mul_(scale) @ keys.mT).masked_fill_(is_hidden, -torch.inf)

        def by_token(x: Tensor) -> Tensor:
            return x.flatten(1, 2).transpose(1, 2).flatten(0, 1).index_select(0, sources)

        later, later_lse = by_token(scores.softmax(-1) @ values), by_token(scores.logsumexp(-1))
        share = (later_lse - lse[targets]).sigmoid_()[..., None]
        return out.index_copy_(0, targets, out[targets].float().lerp_(later, share).to(out.dtype))
