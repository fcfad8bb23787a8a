"""The seam at which adapters change a layer's output."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor


class Adaptable(ABC):
    """One or more of transformers' modules that share an input, fused into one matrix."""

    def __init__(self, num_inputs: int, widths: dict[str, int], bias: Tensor | None = None) -> None:
        self.num_inputs = num_inputs
        self.widths = widths  # by module name, in the order of the outputs
        self.bias = bias

    @abstractmethod
    def matrix(self) -> Tensor:
        """The base weight, [outputs, inputs]."""


# Given a layer, its input and its base output, changes the output in place. None is no adapters.
Adapt = Callable[[Adaptable, Tensor, Tensor], None] | None
