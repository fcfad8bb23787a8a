"""What a grouped matmul does to its sums before it stores them."""

from typing import Literal, NamedTuple

from torch import Tensor


class Activation(NamedTuple):
    """An expert's activation function.

    "swiglu" and "geglu" take all the gate outputs and then all the up outputs. "clamped_swiglu" is
    gpt-oss's, and takes each gate output just before its up output. "relu2" has no gate.
    """

    kind: Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]
    # These two are for "clamped_swiglu" alone.
    slope: float = 1.0  # of the sigmoid
    limit: float = 0.0

    @property
    def num_operands(self) -> int:
        return 1 if self.kind == "relu2" else 2

    @property
    def is_interleaved(self) -> bool:
        return self.kind == "clamped_swiglu"


SWIGLU, GEGLU, RELU2 = Activation("swiglu"), Activation("geglu"), Activation("relu2")


class Epilogue(NamedTuple):
    """The steps are taken in this order, and each is optional."""

    bias: Tensor | None = None  # [experts, outputs]
    activation: Activation | None = None
    # With float32 [tokens, k] here, the result is each token's weighted sum of its pairs' rows.
    shares: Tensor | None = None

    def width(self, num_outputs: int) -> int:
        """Returns the width of the result, given the outputs of one expert's matrix."""
        return num_outputs // self.activation.num_operands if self.activation else num_outputs
