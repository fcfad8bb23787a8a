"""Tracks how much of each sequence a draft model has yet to prefill.

Counts run back from a sequence's end, because only the device knows where that is.
"""

from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import Ints, SequenceRows
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints

_NO_TAG = -1


class DraftBacklog:
    """A cached block may or may not have the draft model's KV, so each carries a tag.

    The tag is a checksum of the tokens up to the block's end. A false match costs only drafts.
    """

    def __init__(self, limits: Limits, is_onboarded: NDArray[np.bool_]) -> None:
        self._is_onboarded = is_onboarded
        slots = limits.max_batch_size
        self._size = limits.tokens_per_block
        self._block_ids = np.zeros((slots, limits.max_blocks_per_sequence), np.int32)
        self._tags = np.full(limits.groups[0].num_blocks, _NO_TAG, np.int64)
        self._num_unread, self._num_read, self._gains = np.zeros((3, slots), np.int32)
        self._unseen: dict[int, bytes] = {}  # the tokens that a slot started with
        self._due_tags: dict[int, NDArray[np.int64]] = {}  # of those tokens' full blocks

    def follow(self, step: worker_pb2.StepRequest, rows: SequenceRows) -> None:
        self._num_unread += self._gains
        self._gains[:] = 0
        self._gains[rows.known.slots] = rows.yields
        num_reused = np.zeros_like(self._gains)
        for sequence in step.new_sequences:
            self._unseen[sequence.slot] = token_ids = sequence.token_ids
            self._due_tags.pop(sequence.slot, None)
            self._num_unread[sequence.slot] = len(token_ids) // 4
            num_reused[sequence.slot] = sequence.num_computed_tokens // self._size
        appends = step.block_appends[0]
        slots, indices, blocks = map(
            unpack_ints, (appends.slots, appends.indices, appends.block_ids)
        )
        self._block_ids[slots, indices] = blocks
        is_rewritten = (indices >= num_reused[slots]) | self._is_onboarded[blocks]
        self._tags[blocks[is_rewritten]] = _NO_TAG
        self._is_onboarded[blocks] = False

    def num_unread(self, slots: Ints) -> Ints:
        for slot in self._unseen.keys() & slots.tolist():
            self._skip_tagged(slot, self._unseen.pop(slot))
        return self._num_unread[slots]

    def note_read(self, slots: Ints, counts: Ints) -> None:
        self._num_unread[slots] -= counts
        self._num_read[slots] += counts
        for slot in self._due_tags.keys() & slots.tolist():
            tags = self._due_tags[slot][: self._num_read[slot] // self._size]
            self._tags[self._block_ids[slot, : len(tags)]] = tags

    def note_drafted(self, slots: Ints, num_unread: int) -> None:
        """Note that these slots will have `num_unread` tokens unread after this step's drafts."""
        self._num_unread[slots], self._gains[slots] = num_unread, 0
        for slot in self._due_tags.keys() & slots.tolist():
            # This step reads all the rest.
            tags = self._due_tags.pop(slot)
            self._tags[self._block_ids[slot, : len(tags)]] = tags

    def _skip_tagged(self, slot: int, token_ids: bytes) -> None:
        view, size, tag = memoryview(token_ids), 4 * self._size, 0
        ends = range(size, len(view) + 1, size)
        tags = np.array([tag := crc32(view[end - size : end], tag) for end in ends], np.int64)
        blocks = self._block_ids[slot, : len(tags)]
        num_tagged = int(np.logical_and.accumulate(self._tags[blocks] == tags).sum())
        self._due_tags[slot] = tags
        self._num_read[slot] = num_tagged * self._size
        self._num_unread[slot] -= self._num_read[slot]
