"""Keeps the state of a model's recurrent layers, in each slot and in cached snapshots."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpu_worker.batch.errors import require
from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows, Ints
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.base import StateShape
from gpu_worker.runner.model_states.base import ModelState, Prepared
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import kv_pb2, worker_pb2
from octavo_api.wire.columns import unpack_ints

# A copy takes at most this much temporary memory, unless a single layer of it takes more.
_MAX_COPY_BYTES = 64 << 20


def _dtype(shape: StateShape, model_dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if shape.is_float32 else model_dtype


class RecurrentState(ModelState):
    """A snapshot is the bytes that each of the slot pools has for one slot, one after another."""

    def __init__(
        self,
        shapes: Sequence[StateShape],
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
        max_drafts: int = 0,
    ) -> None:
        # Everything is written before it is read, so on a CPU only what is in use takes memory.
        self.slot_pools = tuple(
            torch.empty(limits.max_batch_size, *it.sizes, dtype=_dtype(it, dtype), device=device)
            for it in shapes
        )
        slot_bytes = [pool.flatten(1).view(torch.uint8) for pool in self.slot_pools]
        sizes = [part.shape[1] for part in slot_bytes]
        snapshots = slot_bytes[0].new_empty(limits.num_state_snapshots, sum(sizes))
        self._parts = list(zip(slot_bytes, snapshots.split(sizes, dim=1), strict=True))
        self._limits = limits
        self._max_drafts = max_drafts
        # The window covers the block that names a snapshot, and the token that continues from it.
        window = limits.tokens_per_block + 1
        self.snapshot_group = CacheGroup(window, (), snapshots, 0, dtype, kv_pb2.CACHE_KIND_STATE)

    def check(self, step: worker_pb2.StepRequest, batch: PersistentBatch) -> None:
        num_slots, num_snapshots = self._limits.max_batch_size, self._limits.num_state_snapshots
        _check_pairs(step.state_restores, "state_restores", num_snapshots, num_slots)
        _check_pairs(step.state_saves, "state_saves", num_slots, num_snapshots)
        if step.num_drafts:
            require(unpack_ints(step.num_drafts).max() <= self._max_drafts, "too many drafts")

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        if step.state_copies:
            self.copy(_pairs(step.state_copies))
        # Each of these is a plain copy on the device, which needs no indices and no scratch memory.
        for snapshot, slot in _pairs(step.state_restores).tolist():
            for slots, snapshots in self._parts:
                slots[slot].copy_(snapshots[snapshot])
        return Prepared(rows)

    def finish(self, step: worker_pb2.StepRequest) -> None:
        for slot, snapshot in _pairs(step.state_saves).tolist():
            for slots, snapshots in self._parts:
                snapshots[snapshot].copy_(slots[slot])

    def bind(self, step: ForwardStep) -> ForwardStep:
        return replace(step, states=self.slot_pools)

    def copy(self, pairs: Ints) -> None:
        """Copy each pair's first slot to its second. All are read before any is written."""
        sources, targets = upload(pairs.astype(np.int64), self.slot_pools[0].device).unbind(1)
        for pool in self.slot_pools:
            num_layers = max(_MAX_COPY_BYTES // (len(pairs) * pool[0, 0].nbytes), 1)
            for layers in pool.split(num_layers, dim=1):
                layers.index_copy_(0, targets, layers.index_select(0, sources))


def _pairs(column: bytes) -> Ints:
    return unpack_ints(column).reshape(-1, 2)


def _check_pairs(column: bytes, name: str, num_sources: int, num_targets: int) -> None:
    if column:
        require(len(column) % 8 == 0, f"{name} must come in pairs")
        pairs = _pairs(column)
        is_valid = (pairs >= 0) & (pairs < (num_sources, num_targets))
        require(is_valid.all(), f"{name} names a slot or a snapshot that does not exist")
