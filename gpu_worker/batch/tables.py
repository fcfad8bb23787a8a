"""Keeps each sequence's tokens, block tables and sampling parameters on the device."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import Ints
from gpu_worker.device.transfer import upload
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints
from octavo_kernels.runtime.tensors import MAX_NODES, SamplingTables, SequenceTables, TreeTables

# This bounds the memory that one upload takes on the device.
_MAX_EDITS = 1 << 20


class DeviceTables:
    """The tables are views of one int32 tensor, so that all of a step's edits are one scatter."""

    def __init__(self, limits: Limits, num_groups: int, device: torch.device) -> None:
        # PyTorch's indexing sends a slot of PADDING, which is -1, to the spare last slot.
        slots = limits.max_batch_size + 1
        shapes = [
            (slots, limits.max_model_len + 1),
            (slots,),
            (slots,),
            (num_groups, slots, limits.max_blocks_per_sequence),
            (slots,),
            (slots,),
            (slots,),
            (slots,),
            (slots,),
            (slots, 2),
            (slots,),
        ]
        # Each table starts on 16 bytes, as the compiled kernels expect.
        sizes = [-(-math.prod(shape) // 4) * 4 for shape in shapes]
        self._words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        *sequences, temperature, top_k, top_p, min_p, seed, num_valid_ids = (
            part[: math.prod(shape)].view(shape)
            for part, shape in zip(self._words.split(sizes), shapes, strict=True)
        )
        self.sequences = SequenceTables(*sequences)
        self._block_tables = self.sequences.block_ids.unbind()
        self.sampling = SamplingTables(
            temperature.view(torch.float32),
            top_k,
            top_p.view(torch.float32),
            min_p.view(torch.float32),
            seed,
            num_valid_ids,
        )
        self.trees = TreeTables(*self._words.new_zeros(3, slots, MAX_NODES))
        # Every tree is a chain until a drafter writes other parents.
        self.trees.parents[:, 1:] = torch.arange(MAX_NODES - 1, device=device)
        self._places: list[NDArray[np.int64]] = []
        self._values: list[Ints] = []
        self._num_valid_ids = 0
        # These are the tokens with which each slot's latest sequence joined. The device still has
        # them, since a step writes only after the tokens that are known.
        self._first_token_ids: dict[int, Ints] = {}

    def reset(self, num_valid_ids: int) -> None:
        self._num_valid_ids = num_valid_ids
        self._words.zero_()
        self._first_token_ids.clear()
        self.sampling.num_valid_ids.fill_(num_valid_ids)

    def apply(self, step: worker_pb2.StepRequest, position_offsets: Ints) -> None:
        """Queues the step's new sequences and blocks on the device. The offsets are by slot."""
        if step.new_sequences:
            self._add_sequences(list(step.new_sequences), position_offsets)
        for table, appends in zip(self._block_tables, step.block_appends, strict=True):
            if appends.slots:
                rows = unpack_ints(appends.slots).astype(np.int64) * table.stride(0)
                self._edit(
                    table, rows + unpack_ints(appends.indices), unpack_ints(appends.block_ids)
                )
        self._flush()

    def set_newest_tokens(
        self, slots: Ints, num_computed: Ints, counts: Ints, token_ids: Ints
    ) -> None:
        """End each sequence with `counts` of the tokens, of which only the last is not computed."""
        if not len(slots):
            return
        tables, index, num_known = self.sequences, slots.astype(np.int64), num_computed + 1
        ends = index * tables.token_ids.stride(0) + num_known
        places = (ends - counts.cumsum()).repeat(counts) + np.arange(len(token_ids))
        self._edit(tables.token_ids, places, token_ids)
        self._edit(tables.num_computed, index, num_computed)
        self._edit(tables.num_known, index, num_known)
        self._flush()

    def _flush(self) -> None:
        if not self._places:
            return
        columns = (np.concatenate(self._places), np.concatenate(self._values))
        edits = np.stack(columns, axis=1, dtype=np.int64)
        self._places, self._values = [], []
        for start in range(0, len(edits), _MAX_EDITS):
            places, values = upload(edits[start : start + _MAX_EDITS], self._words.device).unbind(1)
            self._words.scatter_(0, places, values.int())

    def _add_sequences(self, new: list[worker_pb2.NewSequence], position_offsets: Ints) -> None:
        tables, sampling = self.sequences, self.sampling
        slots = np.array([sequence.slot for sequence in new], np.int64)
        token_ids = [unpack_ints(sequence.token_ids) for sequence in new]
        for slot, ids in zip(slots.tolist(), token_ids, strict=True):
            # A beam joins again for every token, and differs from the slot's last only at its end.
            start = _num_shared(ids, self._first_token_ids.get(slot, ids[:0]))
            self._first_token_ids[slot] = ids
            places = slot * tables.token_ids.stride(0) + np.arange(start, len(ids))
            self._edit(tables.token_ids, places, ids[start:])
        self._edit(tables.num_known, slots, [len(ids) for ids in token_ids])
        self._edit(tables.num_computed, slots, [s.num_computed_tokens for s in new])
        self._edit(tables.position_offsets, slots, position_offsets[slots])
        self._edit(sampling.min_p, slots, _bits([s.min_p for s in new], "<f4"))
        self._edit(sampling.top_k, slots, [s.top_k for s in new])
        self._edit(sampling.temperature, slots, _bits([s.temperature for s in new], "<f4"))
        self._edit(sampling.top_p, slots, _bits([s.top_p for s in new], "<f4"))
        num_valid_ids = [s.num_valid_token_ids or self._num_valid_ids for s in new]
        self._edit(sampling.num_valid_ids, slots, num_valid_ids)
        seed_words = (2 * slots[:, None] + (0, 1)).ravel()
        self._edit(sampling.seed, seed_words, _bits([s.seed for s in new], "<u8"))

    def _edit(self, table: Tensor, offsets: NDArray[np.int64], values: ArrayLike) -> None:
        self._places.append(offsets + int(table.storage_offset()))
        self._values.append(np.asarray(values, np.int32))


def _num_shared(first: Ints, second: Ints) -> int:
    """Returns the length of the two arrays' common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _bits(values: ArrayLike, dtype: str) -> Ints:
    return np.array(values, dtype).view("<i4")
