"""What the kernels' settings depend on."""

from functools import cache

import torch

# The matrix-vector kernel is compiled for each count up to this.
MAX_MATVEC_TOKENS = 2
# The thin product is compiled for these, and each serves the counts below it too. A variant for
# 8 was no faster than the one for 16, and at 64 there is little to gain over cuBLAS.
THIN_TOKEN_COUNTS = (16, 32)
# Likewise the products of quantised weights.
QUANTIZED_TOKEN_COUNTS = (16, 64, 128, 256, 512)
# A step at each of these sizes, and the largest step, compile every variant of them all.
MATVEC_TOKEN_COUNTS = tuple(
    sorted({*range(1, MAX_MATVEC_TOKENS + 1), *THIN_TOKEN_COUNTS, *QUANTIZED_TOKEN_COUNTS})
)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def count_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def tile_width(size: int) -> int:
    """The least that holds so many values, and that the matrix units take."""
    return max(16, 1 << (size - 1).bit_length())
