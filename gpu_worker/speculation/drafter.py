"""The seam between the runner and a method of speculative decoding."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.batch.groups import DraftKv
from gpu_worker.batch.kv_cache import CacheGroup
from gpu_worker.batch.limits import Limits
from gpu_worker.batch.rows import Ints, SequenceRows
from gpu_worker.batch.tables import DeviceTables
from gpu_worker.layers.attention import ForwardStep
from gpu_worker.layers.linear import Linear
from gpu_worker.models.base import Model, ModelSpec
from octavo_api.v1 import worker_pb2
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from octavo_kernels.runtime.tensors import StepRows


@dataclass(frozen=True)
class DraftContext:
    """Holds the parts of a runner that its drafter may use. `spec` is this rank's share."""

    spec: ModelSpec
    model: Model
    limits: Limits
    groups: list[CacheGroup]
    tables: DeviceTables

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Allocate on the device, in the model's dtype unless another is given."""
        return self.groups[0].pool.new_zeros(shape, dtype=dtype or self.groups[0].dtype)

    def indices(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.groups[0].pool.device)

    @property
    def num_slots(self) -> int:
        """Count the slots, with the spare last one where PyTorch's indexing puts PADDING."""
        return len(self.tables.sequences.num_known)


class Wanted(NamedTuple):
    """Lists the sequences that are to get drafts in a step. Each is decoding one token."""

    slots: Ints
    counts: Ints
    context_lens: Ints  # upper bounds


class Drafter(ABC):
    """Writes trees to `tables.trees`, likeliest nodes first, since a step may verify only some.

    A drafter works in stages, each of which runs on the device alone and replays as a CUDA graph.
    No draft can change an answer, so its state need not be exact. Under tensor parallelism every
    rank runs the same stages, and rank 0's drafts are verified. So its choices on the host must
    depend only on the steps that it is given.
    """

    stages: Sequence[int] = (0,)
    max_rows = 128

    def __init__(self, context: DraftContext) -> None:
        self._context = context

    def linears(self) -> list[Linear]:
        """List any linear layers that `run_model` calls besides the model's."""
        return []

    def follow(self, step: worker_pb2.StepRequest, rows: SequenceRows) -> None:  # noqa: B027
        """Take note of a step. This is called for every step, before any drafting for it."""

    def prepare(self, wanted: Wanted) -> Ints:
        """Get ready to draft, and return how many of the wanted drafts each sequence can have."""
        return wanted.counts

    def stages_for(self, count: int) -> Sequence[int]:
        """List the stages that must run to make a tree's first `count` drafts."""
        return self.stages

    def load_stage(self, stage: int, wanted: Wanted, num_rows: int) -> None:  # noqa: B027
        """Upload what the stage reads, with its rows padded to `num_rows`."""

    @abstractmethod
    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None: ...

    def warm_up(self) -> None:  # noqa: B027
        """Launch, on padding, any kernels that the drafter uses outside its stages."""

    def run_model(self, step: ForwardStep) -> Tensor:
        """Run the served model's forward pass. Override this to read its hidden states."""
        return self._context.model.forward(step)

    def observe(self, rows: StepRows, nodes: Tensor, outcome: Tensor) -> None:  # noqa: B027
        """Take note of what was accepted. This runs after the sampler, in every step."""


@dataclass(frozen=True)
class Method:
    """Holds a drafter's loaded weights, and what the runner and scheduler must know about it."""

    info: SpeculationInfo
    make: Callable[[DraftContext], Drafter] | None = None
    has_trees: bool = False
    # GetInfoResponse defines these two costs.
    draft_cost: float = 0.0
    catch_up_cost: float = 0.0
    kv: DraftKv = field(default_factory=DraftKv)
    digest: bytes = b""  # of any weights that the contents of the model's blocks depend on
    # The suffix drafter is the scheduler's. `info.max_draft_tokens` limits only the worker's own.
    max_suffix_drafts: int = 0


def weight_bytes(model: Model) -> int:
    """Count the bytes of weights that one step reads on this rank."""
    return sum(layer.stored.num_bytes for layer in (*model.linears(), model.head))


def kept_rows(nodes: Tensor, outcome: Tensor) -> Tensor:
    """Say whether each row's tokens stay in its sequence, which a rejected draft's do not."""
    return (nodes == 0) | (outcome[:, 1] > 0)


def last_slots(context: DraftContext, rows: StepRows, is_kept: Tensor, outcome: Tensor) -> Tensor:
    """Return each row's slot if it has its sequence's last computed token, or else the spare."""
    is_last = outcome[:, 0] == context.tables.sequences.num_computed[rows.slots]
    return torch.where(is_last & is_kept, rows.slots, -1)
