"""A program that prints the best bytes a second of one large copy from the host to a device."""

import sys
import time

import torch

_NUM_BYTES = 512 << 20
_NUM_COPIES = 5


def copy_rate(device: torch.device) -> float:
    is_cuda = device.type == "cuda"
    source = torch.ones(_NUM_BYTES, dtype=torch.uint8, pin_memory=is_cuda)
    target = torch.empty(_NUM_BYTES, dtype=torch.uint8, device=device)
    seconds = []
    for _ in range(_NUM_COPIES):
        started = time.perf_counter()
        # Without `non_blocking`, it returns when the copy is complete.
        target.copy_(source)
        seconds.append(time.perf_counter() - started)
    return _NUM_BYTES / min(seconds)


if __name__ == "__main__":
    print(copy_rate(torch.device(sys.argv[1])))
