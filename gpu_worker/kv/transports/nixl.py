"""Reads the pools of a worker on any machine with NIXL, which uses RDMA where there is any."""

import json
import time
import uuid
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpu_worker.kv.transports import Copies, TransportError
from octavo_api.runtime.process import StartupError

_POLL_SECONDS = 0.0002


class Nixl:
    name = "nixl"

    def __init__(self, device: torch.device) -> None:
        try:
            import nixl
        except ImportError as error:
            raise StartupError(
                f"--kv-transport nixl needs NIXL, which the `nixl` extra installs: {error}"
            ) from None
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._agent = nixl.nixl_agent(uuid.uuid4().hex)
        # These are NIXL's names for the kind of memory and for the device that has it.
        self._memory = ("VRAM" if device.type == "cuda" else "DRAM", device.index or 0)

    def share(self, pools: Sequence[Tensor]) -> bytes:
        kind, device = self._memory
        regions = [(pool.data_ptr(), pool.nbytes, device, "") for pool in pools if pool.nbytes]
        with _reporting():
            self._agent.register_memory(regions, kind)
            metadata = b64encode(self._agent.get_agent_metadata()).decode()
        return json.dumps([metadata, self._memory, [pool.data_ptr() for pool in pools]]).encode()

    def connect(self, shared: bytes) -> "_RemoteAgent":
        return _RemoteAgent(self._agent, self._memory, shared)


class _RemoteAgent:
    addresses: Sequence[int]

    def __init__(self, agent: Any, own_memory: tuple[str, int], shared: bytes) -> None:
        metadata, remote_memory, self.addresses = json.loads(shared)
        self._agent = agent
        self._memories = (own_memory, remote_memory)
        with _reporting():
            self._name = agent.add_remote_agent(b64decode(metadata))

    def read(self, copies: Copies, timeout_seconds: float) -> None:
        agent, deadline = self._agent, time.monotonic() + timeout_seconds
        with _reporting():
            ends = []
            for column, (kind, device) in enumerate(self._memories):
                rows = [copies[:, column], copies[:, 2], np.full(len(copies), device)]
                ends.append(agent.get_xfer_descs(np.stack(rows, axis=1).astype(np.uint64), kind))
            handle = agent.initialize_xfer("READ", *ends, self._name)
            try:
                state = agent.transfer(handle)
                while state == "PROC" and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                    state = agent.check_xfer_state(handle)
            finally:
                agent.release_xfer_handle(handle)
        if state != "DONE":
            raise TransportError(f"NIXL's read {'timed out' if state == 'PROC' else 'failed'}")

    def close(self) -> None:
        with _reporting():
            self._agent.remove_remote_agent(self._name)


@contextmanager
def _reporting() -> Iterator[None]:
    """NIXL's errors have no base class of their own."""
    try:
        yield
    except Exception as error:
        raise TransportError(f"{type(error).__name__}: {error}") from None
