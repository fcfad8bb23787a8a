"""Runs a real scheduler in its own process, with simulated workers and a client in this one."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials, open_async_channel
from octavo_api.runtime import process
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1 import executor_pb2_grpc
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.worker_pb2 import GetInfoResponse
from scheduler_service.bench.fleet.worker import SimulatedWorker, describe

if TYPE_CHECKING:
    from octavo_api.v1.executor_pb2_grpc import ExecutorAsyncStub


@dataclass
class Totals:
    seconds: float
    cpu_seconds: float  # This is the scheduler's CPU time.
    num_steps: int
    num_prompt_tokens: int
    num_cached_tokens: int
    tokens_by_worker: list[int]


class SimulatedFleet:
    def __init__(self, stub: "ExecutorAsyncStub", pid: int) -> None:
        self._stub = stub
        self._pid = pid

    async def workers(self) -> list[pb.WorkerStatus]:
        return list((await self._stub.GetStatus(pb.GetStatusRequest())).workers)

    async def run(self, requests: Iterator[GenerateRequest], concurrency: int) -> Totals:
        """Sends the requests on one multiplexed stream, keeping `concurrency` of them open."""
        before, started, cpu = await self.workers(), time.monotonic(), self._cpu_seconds()
        stream, tagged = self._stub.Multiplex(), enumerate(requests)
        num_open = num_prompt_tokens = num_cached_tokens = 0
        while True:
            more = islice(tagged, concurrency - num_open)
            if starts := [pb.TaggedRequest(tag=tag, request=request) for tag, request in more]:
                num_open += len(starts)
                await stream.write(pb.MultiplexRequest(starts=starts, accepts_token_columns=True))
            if not num_open:
                break
            message = await stream.read()
            assert isinstance(message, pb.MultiplexResponse)
            for tagged_response in message.responses:
                if tagged_response.HasField("error"):
                    raise OctavoError.from_proto(tagged_response.error)
                if tagged_response.response.HasField("usage"):
                    num_open -= 1
                    num_prompt_tokens += tagged_response.response.usage.num_prompt_tokens
                    num_cached_tokens += tagged_response.response.usage.num_cached_tokens
        stream.cancel()
        seconds, cpu = time.monotonic() - started, self._cpu_seconds() - cpu
        pairs = list(zip(before, await self.workers(), strict=True))
        num_steps = sum(new.num_steps - old.num_steps for old, new in pairs)
        tokens = [new.num_new_tokens - old.num_new_tokens for old, new in pairs]
        return Totals(seconds, cpu, num_steps, num_prompt_tokens, num_cached_tokens, tokens)

    async def wait_until_idle(self) -> None:
        """Waits until the scheduler uses no CPU, since it goes on importing after it is ready."""
        last = -1.0
        while (now := self._cpu_seconds()) - last > 0.05:
            last = now
            await asyncio.sleep(0.5)

    def _cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self._pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def start_workers(
    stack: AsyncExitStack,
    count: int,
    info: GetInfoResponse,
    step_seconds: float = 0.01,
    tokenizer_files: Mapping[str, bytes] | None = None,
) -> list[SimulatedWorker]:
    workers = [SimulatedWorker(info, step_seconds, tokenizer_files) for _ in range(count)]
    for worker in workers:
        await worker.start()
        stack.push_async_callback(worker.stop)
    return workers


async def start_service(
    stack: AsyncExitStack,
    package: str,
    values: Mapping[str, Any],
    variables: Mapping[str, str] | None = None,
) -> tuple[int, str]:
    """Returns a service's process id and address once it is ready. The stack stops it."""
    pipe = asyncio.subprocess.PIPE
    service = await asyncio.create_subprocess_exec(
        *process.command(package),
        env={**os.environ, **process.environment(values, is_supervised=True), **(variables or {})},
        stdin=pipe,
        stdout=pipe,
        stderr=asyncio.subprocess.STDOUT,
    )
    assert service.stdin and service.stdout
    stack.push_async_callback(service.communicate)
    stack.callback(service.stdin.close)
    log = ""
    while line := (await service.stdout.readline()).decode():
        if address := process.ready_address(line):
            return service.pid, address
        log += line
    raise process.StartupError(f"{package} did not start:\n{log}")


@asynccontextmanager
async def start_fleet(
    num_workers: int, num_blocks: int, routing: str = "cache-aware", **settings: Any
) -> AsyncIterator[SimulatedFleet]:
    async with AsyncExitStack() as stack:
        workers = await start_workers(stack, num_workers, describe(num_blocks))
        values = {"port": 0, "routing": routing, "worker_address": [w.address for w in workers]}
        pid, address = await start_service(stack, "scheduler_service", values | settings)
        channel = await stack.enter_async_context(open_async_channel(address, Credentials()))
        fleet = SimulatedFleet(executor_pb2_grpc.ExecutorStub(channel), pid)
        while not all(worker.is_live for worker in await fleet.workers()):
            await asyncio.sleep(0.05)
        yield fleet
