"""The seam between the runner and a way of making drafts."""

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
from gpu_worker.models.base import Model, ModelSpec
from octavo_api.v1 import worker_pb2
from octavo_api.v1.speculation_pb2 import SpeculationInfo
from octavo_kernels.runtime.tensors import StepRows


@dataclass(frozen=True)
class DraftContext:
    """What a runner lends its drafter."""

    spec: ModelSpec
    model: Model
    limits: Limits
    groups: list[CacheGroup]
    tables: DeviceTables

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """In the model's dtype, unless another is given."""
        return self.groups[0].pool.new_zeros(shape, dtype=dtype or self.groups[0].dtype)

    def indices(self, values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.groups[0].pool.device)

    @property
    def num_slots(self) -> int:
        """With the spare one, where PyTorch's indexing puts a slot of PADDING."""
        return len(self.tables.sequences.num_known)


class Wanted(NamedTuple):
    """The sequences that are to get drafts in a step. Each has one token to compute."""

    slots: Ints
    counts: Ints
    context_lens: Ints  # upper bounds


class Drafter(ABC):
    """Writes trees to `tables.trees`, likeliest nodes first: a step may verify only the first.

    It works in stages. Each runs on the device alone, and replays as a CUDA graph. No draft can
    change an answer, so a drafter's state need only be good, and never exact.
    """

    stages: Sequence[int] = (0,)
    max_rows = 128

    def __init__(self, context: DraftContext) -> None:
        self._context = context

    def follow(self, step: worker_pb2.StepRequest, rows: SequenceRows) -> None:  # noqa: B027
        """Hears of every step, before any drafting for it."""

    def prepare(self, wanted: Wanted) -> Ints:
        """Returns the counts that it can meet."""
        return wanted.counts

    def stages_for(self, count: int) -> Sequence[int]:
        """Those that make a tree's first `count` drafts."""
        return self.stages

    def load_stage(self, stage: int, wanted: Wanted, num_rows: int) -> None:  # noqa: B027
        """Uploads what the stage reads. Its rows are padded to `num_rows`."""

    @abstractmethod
    def run_stage(self, stage: int, slots: Tensor, counts: Tensor) -> None: ...

    def warm_up(self) -> None:  # noqa: B027
        """Launches, on padding, any kernels that it uses outside its stages."""

    def run_model(self, step: ForwardStep) -> Tensor:
        """The served model's forward pass, for a drafter that reads its hidden states."""
        return self._context.model.forward(step)

    def observe(self, rows: StepRows, nodes: Tensor, outcome: Tensor) -> None:  # noqa: B027
        """Runs after every step, once the sequences have advanced."""


@dataclass(frozen=True)
class Method:
    """A drafter whose weights are loaded, and what the runner and the scheduler must know of it."""

    info: SpeculationInfo
    make: Callable[[DraftContext], Drafter] | None = None
    has_trees: bool = False
    # These two are as in GetInfoResponse.
    draft_cost: float = 0.0
    catch_up_cost: float = 0.0
    kv: DraftKv = field(default_factory=DraftKv)
    digest: bytes = b""  # of any weights that the contents of the model's blocks depend on


def weight_bytes(model: Model) -> int:
    """Those that a step reads."""
    return sum(layer.stored.num_bytes for layer in (*model.linears(), model.head))


def kept_rows(nodes: Tensor, outcome: Tensor) -> Tensor:
    """Whether each row's tokens stay in its sequence, as those of a rejected draft do not."""
    return (nodes == 0) | (outcome[:, 1] > 0)


def last_slots(context: DraftContext, rows: StepRows, is_kept: Tensor, outcome: Tensor) -> Tensor:
    """Each row's slot if it holds its sequence's last computed token, or else the spare one."""
    is_last = outcome[:, 0] == context.tables.sequences.num_computed[rows.slots]
    return torch.where(is_last & is_kept, rows.slots, -1)
