"""Drains a server's KV events in another process, as a router would."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

import grpc

from octavo.bench.workloads import BenchError
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1.executor_pb2 import GetStatusRequest
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.kv_pb2 import KvEventBatch, WatchKvEventsRequest

_FAILED = "the reader of KV events failed"
_CATCH_UP_SECONDS = 30

# A position in a worker's events is an epoch and the id of the next event.
_Position = tuple[int, int]


class EventReader:
    """Reads events throughout a `with` block, and sets `num_events` when the block ends."""

    def __init__(self, server: str) -> None:
        self.num_events = 0
        self._command = [sys.executable, "-P", "-m", "octavo.bench.event_reader", server]

    def __enter__(self) -> Self:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True)
        assert self._process.stdout
        if not self._process.stdout.readline():
            self._process.communicate()
            raise BenchError(_FAILED)
        return self

    def __exit__(self, kind: object, *details: object) -> None:
        count = self._process.communicate()[0]
        if not self._process.returncode:
            self.num_events = int(count)
        elif kind is None:
            raise BenchError(_FAILED)


def _position(batch: KvEventBatch) -> _Position:
    return batch.epoch, batch.next_event_id


def _read_snapshots(stub: ExecutorStub, batches: Iterator[KvEventBatch]) -> dict[str, _Position]:
    """Read the snapshot of each live worker, with which the batches begin."""
    live = {w.address for w in stub.GetStatus(GetStatusRequest()).workers if w.is_live}
    positions: dict[str, _Position] = {}
    while live - positions.keys():
        if (batch := next(batches)).ends_snapshot:
            positions[batch.worker] = _position(batch)
    return positions


def _drain(server: str) -> int:
    """Count events until standard input closes and all from before then have been read."""
    with open_channel(server, Credentials.from_environment()) as channel:
        stub = ExecutorStub(channel)
        batches = stub.WatchKvEvents(WatchKvEventsRequest())
        reached, advanced = _read_snapshots(stub, batches), threading.Condition()
        print("reading", flush=True)

        def stop_at_the_end() -> None:
            sys.stdin.read()
            try:
                anew = stub.WatchKvEvents(WatchKvEventsRequest(), timeout=_CATCH_UP_SECONDS)
                ends = _read_snapshots(stub, anew).items()
                with advanced:
                    advanced.wait_for(
                        lambda: all(reached.get(worker, (0, 0)) >= end for worker, end in ends),
                        _CATCH_UP_SECONDS,
                    )
            finally:
                batches.cancel()

        threading.Thread(target=stop_at_the_end, daemon=True).start()
        num_events = 0
        with suppress(grpc.RpcError):
            for batch in batches:
                num_events += len(batch.events)
                with advanced:
                    reached[batch.worker] = _position(batch)
                    advanced.notify()
        if batches.code() != grpc.StatusCode.CANCELLED:
            sys.exit(f"WatchKvEvents ended: {batches.details()}")
        return num_events


if __name__ == "__main__":
    print(_drain(sys.argv[1]))
