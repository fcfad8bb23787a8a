"""Drains a server's KV events in another process, as a router would."""

import subprocess
import sys
import threading
from contextlib import suppress
from typing import Self

import grpc

from octavo.bench.workloads import BenchError
from octavo_api.channels import Credentials, open_channel
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.kv_pb2 import WatchKvEventsRequest

_FAILED = "the reader of KV events failed"


class EventReader:
    """It is reading when the block begins, and `num_events` is set when the block ends."""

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


def _drain(server: str) -> int:
    """Until standard input closes."""
    with open_channel(server, Credentials.from_environment()) as channel:
        batches = ExecutorStub(channel).WatchKvEvents(WatchKvEventsRequest())
        next(batch for batch in batches if batch.ends_snapshot)
        print("reading", flush=True)
        threading.Thread(target=lambda: (sys.stdin.read(), batches.cancel()), daemon=True).start()
        num_events = 0
        with suppress(grpc.RpcError):
            for batch in batches:
                num_events += len(batch.events)
        if batches.code() != grpc.StatusCode.CANCELLED:
            sys.exit(f"WatchKvEvents ended: {batches.details()}")
        return num_events


if __name__ == "__main__":
    print(_drain(sys.argv[1]))
