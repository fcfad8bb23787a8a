"""Where each slot's cross-attention reads, and which of it a step's rows may see."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import CrossStep, ForwardStep
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints
from octavo_kernels.attention import bind_attention
from octavo_kernels.runtime.tensors import ScoreBias

# A slot's words are the length of its encoder's output, and from 16 bytes on its blocks.
_FIRST_BLOCK = 4


class CrossTables:
    def __init__(self, limits: Limits, pool: Tensor) -> None:
        self.lengths = np.zeros(limits.max_batch_size, np.int32)
        self.has_mask = False
        # The spare one is where PyTorch's indexing puts a slot of PADDING.
        shape = (limits.max_batch_size + 1, _FIRST_BLOCK + limits.max_blocks_per_input)
        self._words = pool.new_zeros(shape, dtype=torch.int32)
        self._blocks = pool.unbind(1)
        self._mask_width = limits.max_blocks_per_input * limits.tokens_per_block
        self._masked: list[tuple[OptionRow, NDArray[np.uint8]]] = []
        self._skipping: list[OptionRow] = []

    @property
    def is_plain(self) -> bool:
        """Whether every row of the step sees all of its encoder's output."""
        return not (self.has_mask or self._skipping)

    def write(self, new: list[worker_pb2.NewSequence], rows: list[OptionRow]) -> None:
        self._skipping = [row for row in rows if row.options.asked.skip_cross_attention]
        self._masked = [
            (row, own.cross_attention_mask)
            for row in rows
            if (own := row.options.attachment) and own.cross_attention_mask.size
        ]
        self.has_mask = bool(self._masked)
        if not new:
            return
        words = np.zeros((len(new), self._words.shape[1]), np.int32)
        for row, sequence in zip(words, new, strict=True):
            block_ids = unpack_ints(sequence.encoding.block_ids)
            row[0], row[_FIRST_BLOCK:][: len(block_ids)] = sequence.encoding.num_tokens, block_ids
        slots, device = np.array([sequence.slot for sequence in new], np.int64), self._words.device
        self.lengths[slots] = words[:, 0]
        self._words.index_copy_(0, upload(slots, device), upload(words, device))

    def bind(self, step: ForwardStep) -> CrossStep:
        batch = replace(
            step.caches[0].batch,
            context_lens=self._words[:, 0][step.rows.slots],
            block_ids=self._words[:, _FIRST_BLOCK:],
            is_causal=False,
        )
        num_tokens = len(step.inputs.token_ids)
        mask = self._mask(num_tokens) if self.has_mask else None
        skips = self._skips(num_tokens) if self._skipping else None
        return CrossStep(self._blocks, bind_attention(batch), mask, skips)

    def _mask(self, num_tokens: int) -> ScoreBias:
        values = torch.zeros(num_tokens, self._mask_width, device=self._words.device)
        for row, mask in self._masked:
            given = mask.reshape(-1, self.lengths[row.options.slot])
            is_hidden = given[np.arange(row.start, row.end).clip(max=len(given) - 1)] == 0
            own = values[row.first_token :][: len(is_hidden), : given.shape[1]]
            own.masked_fill_(upload(is_hidden, values.device), -torch.inf)
        return ScoreBias(values, is_relative=False)

    def _skips(self, num_tokens: int) -> Tensor:
        skips = np.zeros((num_tokens, 1), np.bool_)
        for row in self._skipping:
            skips[row.first_token :][: row.end - row.start] = True
        return upload(skips, self._words.device)
