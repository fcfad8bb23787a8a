"""A step's rows and tiles on the device, at addresses that graphs can rely on."""

import numpy as np
import torch
from torch import Tensor

from gpu_worker.runner.ledger import HostRows
from gpu_worker.runner.shapes import StepShape
from gpu_worker.runner.transfer import staged
from octavo_kernels.attention_tiles import HostTiles
from octavo_kernels.tensors import PADDING, AttentionTiles, StepRows


class StepBuffer:
    """One buffer serves all steps: a step's upload runs after the step before, in stream order.

    Until the first `write` it holds only padding, which warm-up and capture run on.
    """

    def __init__(self, largest: StepShape, device: torch.device) -> None:
        lengths = {
            "slots": largest.rows,
            "query_starts": largest.rows + 1,
            "prefill": 4 * largest.prefill,
            "decode": 4 * largest.decode,
            "merges": 4 * largest.merges,
            "token_rows": largest.tokens,
        }
        self._starts, size = {}, 0
        for name, length in lengths.items():
            self._starts[name] = size
            size += -(-length // 4) * 4  # Each starts on 16 bytes.
        self._words = torch.full((size,), PADDING, dtype=torch.int32, device=device)

    def write(self, shape: StepShape, rows: HostRows, tiles: HostTiles) -> None:
        words = np.full(self._starts["token_rows"] + shape.tokens, PADDING, np.int32)
        query_starts = np.full(shape.rows + 1, rows.query_lens.sum())
        query_starts[: len(rows.slots)] = rows.query_lens.cumsum() - rows.query_lens
        for name, values in (
            ("slots", rows.slots),
            ("query_starts", query_starts),
            ("prefill", tiles.prefill),
            ("decode", tiles.decode),
            ("merges", tiles.merges),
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

    def tiles(self, shape: StepShape) -> AttentionTiles:
        return AttentionTiles(
            self._view("prefill", 4 * shape.prefill).view(shape.prefill, 4),
            self._view("decode", 4 * shape.decode).view(shape.decode, 4),
            self._view("merges", 4 * shape.merges).view(shape.merges, 4),
        )

    def _view(self, name: str, length: int) -> Tensor:
        return self._words[self._starts[name] : self._starts[name] + length]
