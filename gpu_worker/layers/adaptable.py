"""The seam at which adapters change a layer's output."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor

from gpu_worker.loading.weights import ALL
from octavo_kernels.elementwise.activation_kinds import Activation
from octavo_kernels.moe.tiles import SortedRouting
from octavo_kernels.runtime.tensors import NormChanges


class Cut(NamedTuple):
    """One of transformers' modules, and the part of it that this rank holds."""

    num_inputs: int  # these two are the whole module's
    num_outputs: int
    columns: slice = ALL  # of its inputs
    rows: tuple[slice, ...] = (ALL,)  # of its outputs, in the order that they are held

    @property
    def num_columns(self) -> int:
        return len(range(self.num_inputs)[self.columns])

    @property
    def num_rows(self) -> int:
        return sum(len(range(self.num_outputs)[rows]) for rows in self.rows)


class Adaptable(ABC):
    """One or more of transformers' modules that share an input, fused into one matrix."""

    num_experts = 0  # if not 0, each of so many experts has such a matrix

    def __init__(self, cuts: dict[str, Cut], bias: Tensor | None = None) -> None:
        self.cuts = cuts  # by module name, in the order of the outputs
        self.num_inputs = next(iter(cuts.values())).num_columns
        self.widths = {name: cut.num_rows for name, cut in cuts.items()}
        self.bias = bias

    @abstractmethod
    def matrix(self) -> Tensor:
        """Returns the base weight, [outputs, inputs]."""

    def matrix_chunks(self, rows: range, size: int) -> Iterator[Tensor]:
        """Yields those rows of the base weight, `size` at a time."""
        yield from self.matrix()[rows.start : rows.stop].split(size)


class Adapters(Protocol):
    """The LoRA adapters of a step, bound to the rows of its activations."""

    def __call__(
        self,
        layer: Adaptable,
        x: Tensor,
        y: Tensor,
        is_x_ready: bool = False,
        activation: Activation | None = None,
    ) -> Tensor:
        """Given a layer's input and its base output, changes the output in place and returns it.

        With an `activation`, it returns that of the changed output instead, and y is undefined.
        With `is_x_ready`, the adapters may read x while the base matmul still runs.
        """

    def norm_changes(self, norm: Adaptable) -> NormChanges | None:
        """Returns None for a norm that no adapter may replace."""

    def routed(self, routing: SortedRouting) -> "Adapters":
        """Returns these adapters for a MoE layer, which has a row for each token and expert."""


Adapt = Adapters | None
