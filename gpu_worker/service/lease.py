"""The lease, which decides the one scheduler that may send this worker steps."""

import time
from dataclasses import dataclass, field

import grpc

from gpu_worker.service.transfers import TransferProgress
from octavo_api.errors import OctavoError

TTL_SECONDS = 10.0


@dataclass
class HeldLease:
    holder: str
    fencing_token: int
    has_stream: bool = False
    transfers: TransferProgress = field(default_factory=TransferProgress)
    _renewed_at: float = field(default_factory=time.monotonic)

    def renew(self) -> None:
        self._renewed_at = time.monotonic()

    @property
    def is_expired(self) -> bool:
        return time.monotonic() - self._renewed_at > TTL_SECONDS


class LeaseHeldError(Exception):
    """Another scheduler's lease is live."""


class Leases:
    """An expired lease still works until another scheduler takes the worker."""

    def __init__(self) -> None:
        self.current: HeldLease | None = None
        # Fencing tokens start from the clock, so that they keep rising across restarts.
        self._last_token = time.time_ns()

    def grant(self, holder: str) -> HeldLease:
        if self.current and not self.current.is_expired:
            raise LeaseHeldError(f"the worker is leased to {self.current.holder}")
        if self.current:
            self.release(self.current)
        self._last_token += 1
        self.current = HeldLease(holder, self._last_token)
        return self.current

    def require(self, fencing_token: int) -> HeldLease:
        if self.current is None or self.current.fencing_token != fencing_token:
            problem = "fencing_token is not that of the current lease"
            raise OctavoError(grpc.StatusCode.FAILED_PRECONDITION, problem)
        return self.current

    def release(self, lease: HeldLease) -> None:
        lease.transfers.close()
        if self.current is lease:
            self.current = None
