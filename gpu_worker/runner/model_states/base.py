"""The seam between the runner and whatever a kind of model needs beyond its paged KV."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.persistent_batch import PersistentBatch
from gpu_worker.batch.rows import HostRows
from gpu_worker.batch.shapes import StepShape
from gpu_worker.device.cuda_graphs import GraphPool
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.sampling.outputs import StepOutputs
from octavo_api.v1 import worker_pb2

# Changes a bound step in a way that only this step needs.
StepEdit = Callable[[ForwardStep], ForwardStep]
# Runs the decoder on the step that is in the buffer, and returns the scored tokens' logits.
Forward = Callable[[StepShape, Sequence[StepEdit]], Tensor]


class Prepared(NamedTuple):
    """Tells the runner which rows to plan attention for, and how to change the bound step.

    A step with any edit but the state's `graph_edit` is launched kernel by kernel.
    """

    rows: HostRows
    edit: StepEdit | None = None


class ModelState:
    """A runner has one state for each kind of part in its model, and calls them in order.

    So a model that has both recurrent layers and a vision encoder needs no class of its own.
    No method may wait for the device, and each does nothing unless it is overridden.
    """

    # The pool of cross-attention's keys and values, whose blocks the scheduler allocates.
    cross_group: CacheGroup | None = None
    # The pool of recurrent state's snapshots, which the scheduler caches and offloads like KV.
    snapshot_group: CacheGroup | None = None
    # Tensors that hold something for each slot, [slots, ...].
    slot_pools: tuple[Tensor, ...] = ()
    # An edit that reads only tensors that never move. The graphs of mixed steps all include it, so
    # it must change nothing in a step that does not ask for it.
    graph_edit: StepEdit | None = None

    def check(self, step: worker_pb2.StepRequest, batch: PersistentBatch) -> None:
        """Raise BadStepError if the step is wrong. Nothing of it has reached the device yet."""

    def prepare(
        self,
        step: worker_pb2.StepRequest,
        batch: PersistentBatch,
        rows: HostRows,
        outputs: StepOutputs | None,
    ) -> Prepared:
        """Launch the work that must precede the forward pass, and is not part of its graph."""
        return Prepared(rows)

    def bind(self, step: ForwardStep) -> ForwardStep:
        """Add what every forward pass reads. Graphs capture this, so its tensors must not move."""
        return step

    def add_outputs(self, rows: HostRows, logits: Tensor, outputs: StepOutputs) -> None:
        """Add what the rows' options ask of the forward pass. Only rank 0 calls this."""

    def finish(self, step: worker_pb2.StepRequest) -> None:
        """Launch the work that must follow the forward pass. This is never part of a graph."""

    def warm_up(self, shapes: Sequence[StepShape], forward: Forward) -> None:
        """Compile the state's own kernels and use its peak memory. The largest shape is first."""

    def capture_graphs(self, pool: GraphPool) -> int:
        """Capture any CUDA graphs of the state's own after `warm_up`, and return their number."""
        return 0
