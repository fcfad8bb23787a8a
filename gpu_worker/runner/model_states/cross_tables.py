"""Keeps the block tables of cross-attention, and builds its masks."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import HostRows, Ints
from gpu_worker.batch.slot_options import OptionRow
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import CrossStep, ForwardStep
from gpu_worker.runner.model_states.base import StepEdit
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints
from octavo_kernels.attention import bind_attention
from octavo_kernels.runtime.tensors import ScoreBias

# A slot's row starts with the length of its encoder's output. Its block ids start 16 bytes in.
_FIRST_BLOCK = 4


class CrossTables:
    def __init__(self, limits: Limits, pool: Tensor) -> None:
        self._lengths = np.zeros(limits.max_batch_size, np.int32)
        # PyTorch's indexing sends a slot of PADDING, which is -1, to the spare last row.
        shape = (limits.max_batch_size + 1, _FIRST_BLOCK + limits.max_blocks_per_input)
        self._words = pool.new_zeros(shape, dtype=torch.int32)
        self._blocks = pool.unbind(1)
        self._mask_width = limits.max_blocks_per_input * limits.tokens_per_block

    def add_sequences(self, step: worker_pb2.StepRequest) -> None:
        if not (new := step.new_sequences):
            return
        words = np.zeros((len(new), self._words.shape[1]), np.int32)
        for row, sequence in zip(words, new, strict=True):
            block_ids = unpack_ints(sequence.encoding.block_ids)
            row[0], row[_FIRST_BLOCK:][: len(block_ids)] = sequence.encoding.num_tokens, block_ids
        slots, device = np.array([sequence.slot for sequence in new], np.int64), self._words.device
        self._lengths[slots] = words[:, 0]
        self._words.index_copy_(0, upload(slots, device), upload(words, device))

    def lengths(self, slots: Ints) -> Ints:
        """Return the length of each slot's encoder output."""
        return self._lengths[slots]

    def bind(self, step: ForwardStep) -> CrossStep:
        """Point the step's self-attention metadata at the encoder's keys and values."""
        batch = replace(
            step.caches[0].batch,
            context_lens=self._words[:, 0][step.rows.slots],
            block_ids=self._words[:, _FIRST_BLOCK:],
            is_causal=False,
        )
        return CrossStep(self._blocks, bind_attention(batch))

    def edit_for(self, rows: HostRows) -> StepEdit | None:
        """Return an edit if any row masks or skips cross-attention."""
        skipping = [row for row in rows.with_options if row.options.asked.skip_cross_attention]
        masked = [
            row
            for row in rows.with_options
            if (own := row.options.attachment) and own.cross_attention_mask.size
        ]
        return partial(self.restrict, masked or None, skipping) if masked or skipping else None

    def restrict(
        self, masked: list[OptionRow] | None, skipping: list[OptionRow], step: ForwardStep
    ) -> ForwardStep:
        """Apply those rows' masks and skips. An empty `masked` gives a mask that hides nothing."""
        assert step.cross
        num_tokens = len(step.inputs.token_ids)
        mask = None if masked is None else self._mask(masked, num_tokens)
        skips = self._skips(skipping, num_tokens) if skipping else None
        return replace(step, cross=replace(step.cross, mask=mask, skips=skips))

    def _mask(self, rows: list[OptionRow], num_tokens: int) -> ScoreBias:
        values = torch.zeros(num_tokens, self._mask_width, device=self._words.device)
        for row in rows:
            assert row.options.attachment
            flat = row.options.attachment.cross_attention_mask
            given = flat.reshape(-1, self._lengths[row.options.slot])
            # The mask's last row serves all later positions.
            is_hidden = given[np.arange(row.start, row.end).clip(max=len(given) - 1)] == 0
            own = values[row.first_token :][: len(is_hidden), : given.shape[1]]
            own.masked_fill_(upload(is_hidden, values.device), -torch.inf)
        return ScoreBias(values, is_relative=False)

    def _skips(self, rows: list[OptionRow], num_tokens: int) -> Tensor:
        skips = np.zeros((num_tokens, 1), np.bool_)
        for row in rows:
            skips[row.first_token :][: row.end - row.start] = True
        return upload(skips, self._words.device)
