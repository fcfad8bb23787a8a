"""Reads the pools of a worker on the same machine, by mapping them with CUDA IPC."""

import ctypes
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpu_worker.kv.transports import Copies, TransportError
from octavo_kernels.runtime import copy_memory

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
# With this flag, memory on another GPU is read over NVLink or PCIe.
_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class CudaIpc:
    def __init__(self, device: torch.device) -> None:
        self.name = f"cuda-ipc {_BOOT_ID.read_text().strip()}"
        self._device = device
        torch.cuda.set_device(device)
        # The high priority lets a copy start between the thread blocks of a step's kernels.
        torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
        # This compiles the kernel, and makes torch's context this thread's current one.
        self._copy(np.zeros((1, 3), np.int64))

    def share(self, pools: Sequence[Tensor]) -> bytes:
        """A handle names a whole allocation, and a pool may be a view of a part of one."""
        handles: dict[int, str] = {}
        places = []
        for pool in pools:
            base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), _Handle()
            if pool.nbytes:
                address = ctypes.c_uint64(pool.data_ptr())
                _call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), address)
            if pool.nbytes and base.value not in handles:
                # This fails for torch's expandable segments, which are mapped piece by piece.
                _call("cuIpcGetMemHandle", ctypes.byref(handle), base)
                handles[base.value] = bytes(handle).hex()
            places.append((handles.get(base.value, ""), pool.data_ptr() - base.value))
        return json.dumps(places).encode()

    def connect(self, shared: bytes) -> "_Mapping":
        return _Mapping(json.loads(shared), self._copy)

    def _copy(self, copies: Copies) -> None:
        copy_memory(torch.from_numpy(copies).to(self._device), max(int(copies[:, 2].max()), 1))
        torch.cuda.current_stream().synchronize()


class _Mapping:
    """The other worker's memory stays allocated until this is closed, even if that worker ends."""

    def __init__(self, places: list[tuple[str, int]], copy: Callable[[Copies], None]) -> None:
        self._copy = copy
        self._bases: dict[str, int] = {}
        try:
            for text in {text for text, _ in places if text}:
                base, handle = ctypes.c_uint64(), _Handle.from_buffer_copy(bytes.fromhex(text))
                _call("cuIpcOpenMemHandle_v2", ctypes.byref(base), handle, _LAZY_ENABLE_PEER_ACCESS)
                self._bases[text] = base.value
        except TransportError:
            self.close()
            raise
        self.addresses: Sequence[int] = [self._bases.get(it, 0) + offset for it, offset in places]

    def read(self, copies: Copies, timeout_seconds: float) -> None:
        self._copy(copies)

    def close(self) -> None:
        while self._bases:
            _call("cuIpcCloseMemHandle", ctypes.c_uint64(self._bases.popitem()[1]))


def _call(function: str, *arguments: object) -> None:
    if status := ctypes.CDLL("libcuda.so.1")[function](*arguments):
        raise TransportError(f"{function} failed with CUDA driver error {status}")
