"""A copier runs a list of [target address, source address, bytes], and returns its seconds."""

import ctypes
import time
from collections.abc import Callable

import torch

# While no more than this many copies are queued, the driver accepts another without blocking.
_MAX_QUEUED_COPIES = 512

Copier = Callable[[list[list[int]]], float]


def make_copier(device: torch.device) -> Copier:
    """This must be called on the thread that will use the copier."""
    return _CudaCopier(device) if device.type == "cuda" else _copy_on_host


def _copy_on_host(copies: list[list[int]]) -> float:
    started = time.perf_counter()
    for target, source, num_bytes in copies:
        ctypes.memmove(target, source, num_bytes)
    return time.perf_counter() - started


class _CudaCopier:
    """Calls the driver itself, and keeps the GIL meanwhile.

    torch gives the GIL up for each copy and for each view that it frees. Getting it back from
    the launch thread takes longer than the 40 microseconds in which 2 MiB cross the bus.
    """

    def __init__(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        self._stream = torch.cuda.Stream()
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        # This creates the events, and makes torch's context this thread's current one.
        self._start.record(self._stream)
        self._end.record(self._stream)
        self._stream.synchronize()
        driver = ctypes.PyDLL("libcuda.so.1")
        self._copy, self._record = driver.cuMemcpyAsync, driver.cuEventRecord
        self._copy.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_size_t, ctypes.c_void_p]
        self._record.argtypes = [ctypes.c_void_p, ctypes.c_void_p]

    def __call__(self, copies: list[list[int]]) -> float:
        stream, seconds = self._stream.cuda_stream, 0.0
        for first in range(0, len(copies), _MAX_QUEUED_COPIES):
            _check(self._record(self._start.cuda_event, stream))
            for target, source, num_bytes in copies[first : first + _MAX_QUEUED_COPIES]:
                _check(self._copy(target, source, num_bytes, stream))
            _check(self._record(self._end.cuda_event, stream))
            self._end.synchronize()
            seconds += self._start.elapsed_time(self._end) / 1000
        return seconds


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"a KV transfer failed with CUDA driver error {status}")
