"""What a grouped matmul does to its sums before it stores them."""

from typing import NamedTuple

from torch import Tensor

from octavo_kernels.elementwise.activation_kinds import Activation


class Epilogue(NamedTuple):
    """The steps are taken in this order, and each is optional."""

    bias: Tensor | None = None  # [experts, outputs]
    activation: Activation | None = None
    # With float32 [tokens, k] here, the result is each token's weighted sum of its pairs' rows.
    shares: Tensor | None = None

    def width(self, num_outputs: int) -> int:
        """Returns the width of the result, given the outputs of one expert's matrix."""
        return num_outputs // self.activation.num_operands if self.activation else num_outputs
