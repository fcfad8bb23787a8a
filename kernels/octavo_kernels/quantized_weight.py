"""A quantised weight as the kernels read it."""

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_CODES = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}


class QuantizedWeight(NamedTuple):
    """The weight is (values - zeros) * scales, and a group of inputs shares a scale and a zero."""

    values: Tensor  # [outputs, inputs] of float8_e4m3fn or int8, or uint8 with two to a byte
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor | None  # like `scales`
    quantizes_inputs: bool
    input_scale: Tensor | None  # float32 [1]. With None each token has its own.
