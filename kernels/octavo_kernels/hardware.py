"""What the kernels' settings depend on."""

from functools import cache

import torch

# The matrix-vector kernel is compiled for each count up to this.
MAX_MATVEC_TOKENS = 2
# The thin product is compiled for these, and each serves the counts below it too. A variant for
# 8 was no faster than the one for 16, and at 64 there is little to gain over cuBLAS.
THIN_TOKEN_COUNTS = (16, 32)
# A step at each of these sizes compiles every variant of both.
MATVEC_TOKEN_COUNTS = (*range(1, MAX_MATVEC_TOKENS + 1), *THIN_TOKEN_COUNTS)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def count_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
