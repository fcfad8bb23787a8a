"""Keeps the state of a model's recurrent layers, in one place for each slot."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows, Ints
from gpu_worker.device.transfer import upload
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.models.base import StateShape
from gpu_worker.runner.model_states.base import ModelState, Prepared
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints

# A copy takes at most this much temporary memory, unless a single layer of it takes more.
_MAX_COPY_BYTES = 64 << 20


def state_bytes(shapes: Sequence[StateShape], num_slots: int, dtype: torch.dtype) -> int:
    return num_slots * sum(math.prod(it.sizes) * _dtype(it, dtype).itemsize for it in shapes)


def _dtype(shape: StateShape, model_dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if shape.is_float32 else model_dtype


class RecurrentState(ModelState):
    def __init__(
        self, shapes: Sequence[StateShape], num_slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        # A slot is written before it is read, so on a CPU only the slots in use take memory.
        self.slot_pools = tuple(
            torch.empty(num_slots, *it.sizes, dtype=_dtype(it, dtype), device=device)
            for it in shapes
        )

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        if step.state_copies:
            self.copy(unpack_ints(step.state_copies).reshape(-1, 2))
        return Prepared(rows)

    def bind(self, step: ForwardStep) -> ForwardStep:
        return replace(step, states=self.slot_pools)

    def copy(self, pairs: Ints) -> None:
        """Copy each pair's first slot to its second. All are read before any is written."""
        sources, targets = upload(pairs.astype(np.int64), self.slot_pools[0].device).unbind(1)
        for pool in self.slot_pools:
            num_layers = max(_MAX_COPY_BYTES // (len(pairs) * pool[0, 0].nbytes), 1)
            for layers in pool.split(num_layers, dim=1):
                layers.index_copy_(0, targets, layers.index_select(0, sources))
