"""The activation functions that a kernel can apply to a matmul's outputs."""

from typing import Literal, NamedTuple


class Activation(NamedTuple):
    """An MLP's activation function.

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
