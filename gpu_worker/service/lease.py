"""The lease: which scheduler may send steps."""

import time
from dataclasses import dataclass, field

TTL_SECONDS = 10.0


@dataclass
class HeldLease:
    holder: str
    fencing_token: int
    has_stream: bool = False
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
        # Starting from the clock keeps tokens rising across restarts.
        self._last_token = time.time_ns()

    def grant(self, holder: str) -> HeldLease:
        if self.current and not self.current.is_expired:
            raise LeaseHeldError(f"the worker is leased to {self.current.holder}")
        self._last_token += 1
        self.current = HeldLease(holder, self._last_token)
        return self.current

    def release(self, lease: HeldLease) -> None:
        if self.current is lease:
            self.current = None
