"""The ways in which a rank can read the device memory of another worker's ranks."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo_api.runtime.process import StartupError

# Each row has a target address, a source address and a number of bytes.
Copies = NDArray[np.int64]


class TransportError(Exception):
    """Memory could not be shared, opened or read. The device itself is still usable."""


class Connection(Protocol):
    """One rank's access to the pools of one rank of another worker."""

    addresses: Sequence[int]  # where each of those pools starts, as `read` wants it

    def read(self, copies: Copies, timeout_seconds: float) -> None:
        """Copies from those pools to this rank's, and returns once the bytes have arrived."""

    def close(self) -> None: ...


class Transport(Protocol):
    """A transport is made and used on a single thread."""

    name: str  # Two workers can connect only if theirs are equal.

    def share(self, pools: Sequence[Tensor]) -> bytes:
        """Opens this rank's pools to other workers, and returns what `connect` needs there."""

    def connect(self, shared: bytes) -> Connection: ...


def make_transport(setting: str, device: torch.device) -> Transport | None:
    """Returns the transport that `--kv-transport` asks for, or None if KV must go over gRPC."""
    if setting == "nixl":
        from gpu_worker.kv.transports.nixl import Nixl

        return Nixl(device)
    if setting == "cuda-ipc":
        if device.type != "cuda" or not torch.version.cuda:
            raise StartupError("--kv-transport cuda-ipc needs an NVIDIA GPU")
        from gpu_worker.kv.transports.cuda_ipc import CudaIpc

        return CudaIpc(device)
    return None
