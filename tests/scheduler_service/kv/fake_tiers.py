"""A fake worker's host pool and connector. Each copy happens as late as the protocol allows."""

import asyncio
from collections import deque
from functools import partial

from octavo_api.v1 import worker_pb2
from octavo_api.wire.columns import unpack_ints

_HASH_BYTES = 16


class FakeTiers:
    """It is also the stub that BlockTraffic calls."""

    def __init__(self, worker, groups):
        self.store = {}  # by group and hash
        self.transfers = deque()
        self._worker = worker
        self._host = [[None] * group.num_host_blocks for group in groups]
        self._calls = []  # (the transfer that it follows, what it does, its future)
        self._last_received = 0
        self.FindBlocks = partial(self._stored_blocks, self._find)
        self.LoadBlocks = partial(self._stored_blocks, self._load)
        self.SaveBlocks = partial(self._stored_blocks, self._save)

    @property
    def is_quiet(self):
        return not (self.transfers or self._calls)

    @property
    def due_calls(self):
        return [call for call in self._calls if call[0] <= self._last_received]

    def receive(self, message):
        for transfer in message.transfers:
            assert transfer.number == self._last_received + 1, "transfers are not consecutive"
            self._last_received = transfer.number
            blocks = {(transfer.group, block) for block in _ints(transfer.block_ids)}
            for step in self._worker.in_flight:
                busy = step.written if transfer.is_offload else step.touched
                assert not blocks & busy, "a transfer races with a step in flight"
            self.transfers.append(transfer)
        self._run_through(message.after_transfer)

    def check(self, step):
        """Checks a step that has just been submitted against the transfers in progress."""
        for transfer in self.transfers:
            blocks = {(transfer.group, block) for block in _ints(transfer.block_ids)}
            busy = step.written if transfer.is_offload else step.touched
            assert not blocks & busy, "a step races with a transfer"

    def run_transfer(self):
        transfer = self.transfers.popleft()
        device, host = self._worker.pools[transfer.group], self._host[transfer.group]
        columns = (_ints(transfer.block_ids), _ints(transfer.host_block_ids))
        for block, host_block in zip(*columns, strict=True):
            if transfer.is_offload:
                host[host_block] = device[block][:]
            else:
                device[block] = host[host_block][:]

    def answer(self, call):
        self._calls.remove(call)
        after_transfer, action, future = call
        self._run_through(after_transfer)
        future.set_result(action())

    def WaitForTransfer(self, request, wait_for_ready):
        return self._call(request.number, worker_pb2.WaitForTransferResponse)

    def _run_through(self, number):
        assert number <= self._last_received, "it waits for a transfer that was not sent"
        while self.transfers and self.transfers[0].number <= number:
            self.run_transfer()

    def _call(self, after_transfer, action):
        future = asyncio.get_running_loop().create_future()
        self._calls.append((after_transfer, action, future))
        return future

    def _stored_blocks(self, act, request, wait_for_ready):
        starts = range(0, len(request.hashes), _HASH_BYTES)
        keys = [(request.group, request.hashes[i : i + _HASH_BYTES]) for i in starts]
        blocks = _ints(request.host_block_ids) or [None] * len(keys)
        return self._call(
            request.after_transfer,
            lambda: worker_pb2.StoredBlocksResponse(succeeded=list(map(act, keys, blocks))),
        )

    def _find(self, key, _):
        return key in self.store

    def _load(self, key, host_block):
        # A load that fails may leave anything in the buffer.
        self._host[key[0]][host_block] = self.store.get(key)
        return key in self.store

    def _save(self, key, host_block):
        cells = self._host[key[0]][host_block]
        assert self.store.setdefault(key, cells) == cells, "one hash has two contents"
        return True


def _ints(column):
    return unpack_ints(column).tolist()
