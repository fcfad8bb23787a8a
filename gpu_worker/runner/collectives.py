"""What a rank exchanges with the others around a step's forward pass.

Every rank is given the same steps and runs the same runner, but only rank 0 samples. The
all-reduces of tensor parallelism are inside the layers. Everything here happens outside CUDA
graphs and without padding, so only the ranks of one stage must pad a step alike.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import Ints
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.device.transfer import upload
from gpu_worker.distributed.world import World
from gpu_worker.layers.attention import ForwardStep
from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints
from octavo_kernels.runtime.tensors import TreeTables

# Tells the persistent batch how many of each sequence's drafts a step accepted.
Settle = Callable[[Ints], None]

# These columns of the sampler's outcome hold the token and the bits of its log-probability.
_PICK_COLUMNS = slice(2, 4)


class Collectives:
    """A worker of one rank exchanges nothing. The subclasses are for workers of several."""

    def share_drafts(self, trees: TreeTables, slots: Ints, counts: Ints) -> None:
        """Make every rank verify the same drafts. Each of the slots has `counts` of them."""

    def receive_hidden(self, num_tokens: int, num_padded: int) -> None:
        """Take the step's hidden states from the pipeline stage before."""

    def bind(self, step: ForwardStep) -> ForwardStep:
        """Give the forward pass the hidden states that were received."""
        return step

    def keep_hidden(self, hidden: Tensor) -> None:
        """Keep an earlier stage's output for `send_hidden`. Graphs capture this."""
        raise NotImplementedError

    def send_hidden(self, num_tokens: int) -> None:
        """Pass the step's hidden states to the next pipeline stage."""

    def send_picks(self, outcome: Tensor, num_rows: int) -> None:
        """On rank 0, tell the other ranks what it has sampled."""

    def receive_picks(self, num_rows: int) -> tuple[Tensor, Tensor]:
        """On another rank, return the tokens and log-probabilities to advance its rows with."""
        raise NotImplementedError

    def expect_result(self, number: int, slots: Ints, settle: Settle | None) -> Settle | None:
        """Note a launched step. Return `settle` if the rank's own result is to call it."""
        return settle

    def take_result(
        self, result: worker_pb2.StepResponse, batch: PersistentBatch, tables: DeviceTables
    ) -> None:
        """Apply a result that rank 0 has relayed."""

    def reset(self) -> None:
        """Forget the steps whose results never came."""


class _SeveralRanks(Collectives):
    """Settles drafts from rank 0's results, which reach every rank between the same two steps.

    The host's length bounds decide a step's padding and whether it is valid. If each rank settled
    whenever its own device finished, their all-reduces could differ in size.
    """

    def __init__(self, world: World) -> None:
        self._shard = world.shard
        self._device = world.device
        self._unsettled: dict[int, Settle] = {}  # by step number

    def expect_result(self, number: int, slots: Ints, settle: Settle | None) -> Settle | None:
        if settle:
            self._unsettled[number] = settle
        return None

    def take_result(
        self, result: worker_pb2.StepResponse, batch: PersistentBatch, tables: DeviceTables
    ) -> None:
        if settle := self._unsettled.pop(result.step_number, None):
            # A sequence gains its accepted drafts and one more token, unless it has failed.
            settle(np.maximum(unpack_ints(result.num_new_tokens) - 1, 0))

    def reset(self) -> None:
        self._unsettled.clear()


class TensorParallel(_SeveralRanks):
    """With one stage, rank 0 broadcasts on the device and no rank's host ever waits."""

    def share_drafts(self, trees: TreeTables, slots: Ints, counts: Ints) -> None:
        # A drafter may read KV that was never written, so the ranks' own drafts can differ.
        index = upload(slots[counts > 0].astype(np.int64), self._device)
        nodes = slice(int(counts.max()) + 1)
        drafts = torch.stack((trees.token_ids[index, nodes], trees.parents[index, nodes]))
        dist.broadcast(drafts, 0, self._shard.peers)
        if self._shard.rank:
            trees.token_ids[index, nodes], trees.parents[index, nodes] = drafts

    def send_picks(self, outcome: Tensor, num_rows: int) -> None:
        dist.broadcast(_fresh(outcome[:num_rows, _PICK_COLUMNS]), 0, self._shard.peers)

    def receive_picks(self, num_rows: int) -> tuple[Tensor, Tensor]:
        picks = torch.empty(num_rows, 2, dtype=torch.int32, device=self._device)
        dist.broadcast(picks, 0, self._shard.peers)
        return _fresh(picks[:, 0]), _fresh(picks[:, 1]).view(torch.float32)


class PipelineParallel(_SeveralRanks):
    """Passes hidden states down the stages, each of which may be tensor-parallel.

    An earlier stage starts on later steps while rank 0 samples, so it cannot wait for the picks.
    It learns them from rank 0's result, before which the scheduler does not run the sequence again.
    Every stage then holds the same tokens, and makes the same n-gram drafts from them.
    """

    def __init__(self, world: World, max_tokens: int, hidden_size: int, dtype: torch.dtype) -> None:
        super().__init__(world)
        self._group = world.pipeline
        # This holds what the stage receives, and then what it sends.
        self._hidden = torch.zeros(max_tokens, hidden_size, dtype=dtype, device=world.device)
        self._unanswered_slots: dict[int, Ints] = {}  # by step number

    def receive_hidden(self, num_tokens: int, num_padded: int) -> None:
        shard = self._shard
        if not shard.is_first:
            # Padding would otherwise go round the layers step after step, and overflow.
            self._hidden[num_tokens:num_padded].zero_()
            dist.recv(self._hidden[:num_tokens], shard.rank + shard.tp, self._group)

    def bind(self, step: ForwardStep) -> ForwardStep:
        if self._shard.is_first:
            return step
        return replace(step, stage_input=self._hidden[: len(step.inputs.token_ids)])

    def keep_hidden(self, hidden: Tensor) -> None:
        self._hidden[: len(hidden)].copy_(hidden)

    def send_hidden(self, num_tokens: int) -> None:
        shard = self._shard
        if not shard.is_last:
            dist.send(self._hidden[:num_tokens], shard.rank - shard.tp, self._group)

    def receive_picks(self, num_rows: int) -> tuple[Tensor, Tensor]:
        """Return placeholders until the result comes. With NaN, no draft is accepted."""
        token_ids = torch.zeros(num_rows, dtype=torch.int32, device=self._device)
        return token_ids, torch.full((num_rows,), torch.nan, device=self._device)

    def expect_result(self, number: int, slots: Ints, settle: Settle | None) -> Settle | None:
        if self._shard.rank:
            self._unanswered_slots[number] = slots
        return super().expect_result(number, slots, settle)

    def take_result(
        self, result: worker_pb2.StepResponse, batch: PersistentBatch, tables: DeviceTables
    ) -> None:
        super().take_result(result, batch, tables)
        slots = self._unanswered_slots.pop(result.step_number, None)
        if slots is None:
            return
        counts = np.maximum(unpack_ints(result.num_new_tokens), 0)
        is_due = (counts > 0) & batch.is_unchanged_since(result.step_number, slots)
        tables.set_newest_tokens(
            slots[is_due],
            unpack_ints(result.num_computed_tokens)[is_due],
            counts[is_due],
            unpack_ints(result.token_ids)[is_due.repeat(counts)],
        )

    def reset(self) -> None:
        super().reset()
        self._unanswered_slots.clear()


def _fresh(values: Tensor) -> Tensor:
    """Copy a view, so that it is contiguous and aligned as the compiled kernels expect."""
    return values.clone(memory_format=torch.contiguous_format)
