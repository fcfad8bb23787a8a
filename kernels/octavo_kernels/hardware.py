"""What the kernels' settings depend on."""

from functools import cache

import torch

# The sizes that the matrix-vector kernel is compiled for. From 4 on, cuBLAS is faster.
MATVEC_TOKEN_COUNTS = (1, 2)


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def count_sms(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
