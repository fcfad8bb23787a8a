"""Copies between a worker's device and host pools, in the order that it must run them."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Transfer:
    number: int
    group: int
    is_offload: bool
    blocks: dict[int, int] = field(default_factory=dict)  # from host block to device block


class TransferLog:
    def __init__(self) -> None:
        self.last_number = 0
        # The next step must wait for this transfer, because it writes one of its blocks.
        self.awaited = 0
        self._pending: list[Transfer] = []
        self._open: Transfer | None = None

    def add(self, group: int, is_offload: bool, block: int, host_block: int) -> int:
        """Queues the copy of one block, and returns the number of the transfer that holds it."""
        last = self._open
        is_like = last and (last.group, last.is_offload) == (group, is_offload)
        if not (last and is_like) or host_block in last.blocks:
            self.last_number += 1
            last = self._open = Transfer(self.last_number, group, is_offload)
            self._pending.append(last)
        last.blocks[host_block] = block
        return last.number

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def seal(self) -> None:
        """Closes the newest transfer, so that waiting for it means waiting for no later copy."""
        self._open = None

    def take(self) -> list[Transfer]:
        pending, self._pending, self._open = self._pending, [], None
        return pending
