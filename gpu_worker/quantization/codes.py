"""A quantised weight in the one form that checkpoints are read into and matrices are made from."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Kind = Literal["fp8", "int8", "int4", "mxfp4", "nvfp4"]


@dataclass(frozen=True)
class Codes:
    """The weight is (values - zeros) * scales. A group of inputs shares a scale and a zero."""

    kind: Kind
    # The values are [outputs, inputs] of float8_e4m3fn, int8, or uint8 from 0 to 15. For MXFP4 and
    # NVFP4 those are E2M1 codes, and the scales are powers of two or FP8 numbers respectively.
    values: Tensor
    scales: Tensor  # float32 [outputs, groups]; the groups are of equal size
    zeros: Tensor | None = None  # float32 whole numbers like `scales`. None is 0, or 8 for int4.
    # If groups are not runs of inputs, this int64 [inputs] gives the input of each column.
    input_order: Tensor | None = None
    # This says that inputs are quantised to the weight's kind. It needs 8 bits, and either a
    # single group or FP8 in blocks of FP8_BLOCK outputs and inputs.
    quantizes_inputs: bool = False
    # This float32 [1] is the inputs' static scale. With None, each token gets a dynamic one.
    input_scale: Tensor | None = None
    # NVFP4 multiplies each row by this too. It is float32 [outputs].
    global_scales: Tensor | None = None

    @property
    def is_in_blocks(self) -> bool:
        """Returns whether this is block-scaled FP8 that rounds each group of its inputs."""
        return self.kind == "fp8" and self.quantizes_inputs and self.scales.shape[1] > 1
