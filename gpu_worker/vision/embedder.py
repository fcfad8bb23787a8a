"""Runs the vision encoder for the image tokens of a step, in passes of a bounded size."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_worker.vision.encoder import PartialPass, VisionEncoder
from gpu_worker.vision.pieces import Piece
from octavo_api.media.image_layout import max_piece_tokens
from octavo_api.wire.limits import VISION_PATCHES_PER_TOKEN

# Warm-up uses small pieces, because attention takes as much memory on them but less time.
_WARM_UP_GRID = (16, 16)


class Need(NamedTuple):
    """Names the tokens of an image piece that a step computes, by their places in the prompt."""

    piece: Piece
    start: int
    end: int
    num_prompt_tokens: int


class ImageEmbedder:
    def __init__(
        self,
        encoder: VisionEncoder,
        row_size: int,
        max_batch_tokens: int,
        max_model_len: int,
        tokens_per_block: int,
    ) -> None:
        """`row_size` is the width of the encoder's output for a token."""
        self._encoder = encoder
        self._row_size = row_size
        self._max_batch_tokens = max_batch_tokens
        self._max_model_len = max_model_len
        self._tokens_per_block = tokens_per_block
        self._max_patches = VISION_PATCHES_PER_TOKEN * max_batch_tokens
        # The pass of one large piece may be under way before any step needs its tokens.
        self._ahead: tuple[Piece, PartialPass] | None = None

    def embed(self, needs: Sequence[Need]) -> Tensor:
        """Return the embedding of each token that is needed, in order."""
        counts, encoder = [need.end - need.start for need in needs], self._encoder
        rows = torch.empty(sum(counts), self._row_size, dtype=encoder.dtype, device=encoder.device)
        parts = rows.split(counts)
        by_piece: dict[Piece, list[int]] = defaultdict(list)
        for index, need in enumerate(needs):
            by_piece[need.piece].append(index)
        kept, due = [], []
        for piece, indices in by_piece.items():
            count = piece.end - min(needs[index].start for index in indices)
            if piece.last_embeddings is not None and len(piece.last_embeddings) >= count:
                kept.append((piece, piece.last_embeddings))
            else:
                due.append(piece)
        for piece, embeddings in chain(kept, self._run(due)):
            for index in by_piece[piece]:
                own = embeddings[needs[index].start - piece.end :][: counts[index]]
                parts[index].copy_(own, non_blocking=True)
            self._keep(piece, embeddings, [needs[index] for index in by_piece[piece]])
        return rows

    def run_ahead(self, piece: Piece, share: float) -> None:
        """Bring a piece's pass up to this share of its blocks. Any other such pass is dropped."""
        if not self._ahead or self._ahead[0] is not piece:
            self._ahead = None  # This frees the old pass before the new one allocates.
            self._ahead = (piece, self._encoder.begin([piece]))
        state = self._ahead[1]
        num_due = math.ceil(share * len(self._encoder.blocks)) - state.num_done
        self._encoder.advance(state, max(num_due, 0))

    def _keep(self, piece: Piece, embeddings: Tensor, needs: list[Need]) -> None:
        """Keep the embeddings that later chunks need, or the last block that each sample redoes."""
        size = self._tokens_per_block
        last_block = needs[0].num_prompt_tokens - size
        count = piece.end - min(last_block, *(need.end for need in needs))
        if count <= 0:
            piece.last_embeddings = None
        elif embeddings is not piece.last_embeddings or count <= size < len(embeddings):
            # They go to the host, where their size is not a danger. Only this stream may touch
            # that copy, so even cutting it down to the last block goes through the device.
            rest = embeddings[-count:].to(self._encoder.device, non_blocking=True)
            piece.last_embeddings = rest.to("cpu", non_blocking=True, copy=True)

    def warm_up(self) -> None:
        """Run the largest pass, while the largest step's rows and a pass run ahead are held."""
        config = self._encoder.config
        unit, per_token = config.patch_size * config.merge_size, config.merge_size**2
        largest = min(max_piece_tokens(config), self._max_model_len)
        grid = (config.tile_size // unit,) * 2 if config.tile_size else _WARM_UP_GRID
        count = -(-max(self._max_patches // per_token, largest) // (grid[0] * grid[1]))
        grids = [grid] * count + [(1, 1)] * (not config.tile_size)
        shapes = ((columns * rows * per_token, 3 * config.patch_size**2) for columns, rows in grids)
        pieces = [
            Piece(0, it, np.zeros(shape, np.uint8)) for it, shape in zip(grids, shapes, strict=True)
        ]
        held = torch.empty(self._max_batch_tokens, self._row_size, device=self._encoder.device)
        ahead = self._encoder.begin(pieces)
        self._encoder.advance(ahead, len(self._encoder.blocks))
        self._encoder(pieces)
        del held, ahead

    def _run(self, pieces: list[Piece]) -> Iterator[tuple[Piece, Tensor]]:
        if self._ahead and (piece := self._ahead[0]) in pieces:
            embeddings, self._ahead = self._encoder.finish(self._ahead[1]), None
            yield piece, embeddings
            pieces.remove(piece)
        due = sorted(pieces, key=lambda it: len(it.patches))
        while due:
            totals = np.cumsum([len(it.patches) for it in due])
            count = max(int((totals <= self._max_patches).sum()), 1)
            now, due = due[:count], due[count:]
            yield from zip(
                now, self._encoder(now).split([it.end - it.start for it in now]), strict=True
            )
