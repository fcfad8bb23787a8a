"""A step's rows and tiles on the device, at addresses that graphs can rely on."""

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.transfer import staged
from octavo_kernels.attention.tiles import HostTiles
from octavo_kernels.runtime.tensors import (
    PADDING,
    TILE_WORDS,
    AttentionTiles,
    SharedTiles,
    StepRows,
)


class StepBuffer:
    """One buffer serves all steps: a step's upload runs after the step before, in stream order.

    Until the first `write` it holds only padding, which warm-up and capture run on.
    """

    def __init__(self, largest: StepShape, queries_per_tile: int, device: torch.device) -> None:
        self._queries_per_tile = queries_per_tile
        lengths = {
            "slots": largest.rows,
            "nodes": largest.rows,
            "query_starts": largest.rows + 1,
            "prefill": TILE_WORDS * largest.prefill,
            "decode": TILE_WORDS * largest.decode,
            "merges": TILE_WORDS * largest.merges,
            "num_shared": 1,
            "token_rows": largest.tokens,
            # A step uploads as far as it needs to, and most stop before these.
            "members": 2 * largest.shared,
            "shared": TILE_WORDS * largest.shared,
        }
        self._starts, size = {}, 0
        for name, length in lengths.items():
            self._starts[name] = size
            size += -(-length // 4) * 4  # Each starts on 16 bytes.
        self._words = torch.full((size,), PADDING, dtype=torch.int32, device=device)
        self._view("num_shared", 1).zero_()

    def write(self, shape: StepShape, rows: HostRows, tiles: HostTiles) -> None:
        size = self._starts["token_rows"] + shape.tokens
        if len(tiles.shared):
            size = self._starts["shared"] + tiles.shared.size
        words = np.full(size, PADDING, np.int32)
        query_starts = np.full(shape.rows + 1, rows.query_lens.sum())
        query_starts[: len(rows.slots)] = rows.query_lens.cumsum() - rows.query_lens
        for name, values in (
            ("slots", rows.slots),
            ("nodes", rows.nodes),
            ("query_starts", query_starts),
            ("prefill", tiles.prefill),
            ("decode", tiles.decode),
            ("merges", tiles.merges),
            ("num_shared", np.array(len(tiles.shared))),
            ("members", tiles.members),
            ("shared", tiles.shared),
            ("token_rows", np.arange(len(rows.slots)).repeat(rows.query_lens)),
        ):
            words[self._starts[name] :][: values.size] = values.ravel()
        self._words[: len(words)].copy_(staged(words, self._words.device), non_blocking=True)

    def rows(self, num_rows: int, num_tokens: int) -> StepRows:
        return StepRows(
            self._view("slots", num_rows),
            self._view("query_starts", num_rows + 1),
            self._view("token_rows", num_tokens),
        )

    def nodes(self, num_rows: int) -> Tensor:
        return self._view("nodes", num_rows)

    def tiles(self, shape: StepShape) -> AttentionTiles:
        shared = None
        if shape.shared:
            shared = SharedTiles(
                self._view("num_shared", 1),
                self._entries("shared", shape.shared),
                self._entries("members", shape.shared, 2),
                shape.shared,
            )
        return AttentionTiles(
            self._entries("prefill", shape.prefill),
            self._entries("decode", shape.decode),
            self._entries("merges", shape.merges),
            shared,
            self._queries_per_tile,
        )

    def _entries(self, name: str, count: int, width: int = TILE_WORDS) -> Tensor:
        return self._view(name, count * width).view(count, width)

    def _view(self, name: str, length: int) -> Tensor:
        return self._words[self._starts[name] : self._starts[name] + length]
