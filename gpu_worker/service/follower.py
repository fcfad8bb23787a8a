"""Runs on every rank but 0, and repeats on its own shard whatever rank 0 relays."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from gpu_worker.distributed.link import NO_DATA, Frame, Kind, RankLink
from gpu_worker.distributed.world import World
from gpu_worker.kv.whole_blocks import read_part, write_part
from gpu_worker.service.device_thread import DeviceThread
from gpu_worker.service.servicer import read_pages
from gpu_worker.startup.replica import Replica
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.wire.columns import unpack_ints

_Job = Future[Any] | asyncio.Future[Any]


class Follower:
    """Handles frames on the event loop. Rank 0 has validated all but the steps, which all check."""

    def __init__(self, replica: Replica, world: World, device: DeviceThread) -> None:
        self._replica = replica
        self._device = device
        self._link, self._bulk_link = world.links[0], world.bulk_links[0]
        self._copier = ThreadPoolExecutor(1, "parts")
        self._transfers: dict[int, Future[float]] = {}  # those that may be unfinished, by number
        self._num_leases = 0
        self._handlers: dict[Kind, Callable[[Frame], None]] = {
            Kind.RESET: self._reset,
            Kind.ATTACH: self._attach,
            Kind.STEP: self._step,
            Kind.RESULT: self._result,
            Kind.RELEASE: self._release,
            Kind.TRANSFER: self._transfer,
            Kind.PUT_ADAPTER: self._put_adapter,
            Kind.ENSURE_ADAPTER: self._ensure_adapter,
            Kind.READ_BLOCKS: self._copy_blocks,
            Kind.WRITE_BLOCKS: self._copy_blocks,
            Kind.CONNECT_SOURCE: self._connect_source,
            Kind.READ_SOURCE: self._read_source,
            Kind.DISCONNECT_SOURCE: self._disconnect_source,
        }

    async def run(self, frames: asyncio.Queue[Frame]) -> None:
        while True:
            frame = await frames.get()
            self._handlers[frame.kind](frame)

    def _reset(self, frame: Frame) -> None:
        num_valid_ids = pb.LeaseRequest.FromString(frame.message).num_valid_token_ids
        self._transfers.clear()
        self._num_leases += 1
        _answer(self._link, frame, self._device.call(partial(self._replica.reset, num_valid_ids)))

    def _attach(self, frame: Frame) -> None:
        request = pb.AttachRequest.FromString(frame.message)
        lease = self._num_leases

        async def attach() -> None:
            attachment = await self._replica.attachments.read(request)
            # This is queued before the answer is sent, and so before any step that can use it.
            if lease == self._num_leases:
                runner = self._replica.runner
                self._device.call(partial(runner.attach, request.attachment_id, attachment))

        _answer(self._link, frame, asyncio.ensure_future(attach()))

    def _release(self, frame: Frame) -> None:
        request = pb.StepRequest.FromString(frame.message)
        released = list(request.released_attachments)
        self._replica.attachments.release(request.fencing_token, released)
        self._device.call(partial(self._replica.runner.release, released))

    def _step(self, frame: Frame) -> None:
        step = pb.StepRequest.FromString(frame.message)
        awaited = self._transfers.get(step.after_transfer)
        self._device.run_step(self._replica, step, awaited).add_done_callback(self._end_step)

    def _result(self, frame: Frame) -> None:
        result = pb.StepResponse.FromString(frame.message)
        self._device.call(partial(self._replica.runner.take_result, result))

    def _end_step(self, result: asyncio.Future[pb.StepResponse]) -> None:
        # Rank 0 finds the same fault in a bad step, and the device thread reports any other.
        if not result.exception() and result.result().HasField("memory"):
            self._link.send(Frame(Kind.MEMORY, result.result().memory.SerializeToString()))

    def _transfer(self, frame: Frame) -> None:
        assert self._replica.mover
        transfer = pb.Transfer.FromString(frame.message)
        self._transfers = {n: job for n, job in self._transfers.items() if not job.done()}
        self._transfers[transfer.number] = job = self._replica.mover.start(transfer)
        self._device.report_failure_of(job)
        _answer(self._link, frame, job)

    def _connect_source(self, frame: Frame) -> None:
        pools = pb.SharePoolsResponse.FromString(frame.message)
        _answer(self._link, frame, self._replica.direct_reader.connect(pools))

    def _read_source(self, frame: Frame) -> None:
        request = pb.PullBlocksRequest.FromString(frame.message)
        _answer(self._link, frame, self._replica.direct_reader.read(request))

    def _disconnect_source(self, frame: Frame) -> None:
        request = pb.SharePoolsRequest.FromString(frame.message)
        self._replica.direct_reader.disconnect(request.fencing_token)

    def _put_adapter(self, frame: Frame) -> None:
        assert self._replica.adapters
        pages = read_pages(pb.PutAdapterRequest.FromString(frame.message).host_pages)
        _answer(self._bulk_link, frame, self._replica.adapters.put(pages, frame.data.data))

    def _ensure_adapter(self, frame: Frame) -> None:
        assert self._replica.adapters
        request = pb.EnsureAdapterRequest.FromString(frame.message)
        pages = read_pages(request.host_pages), read_pages(request.device_pages)
        _answer(self._bulk_link, frame, self._replica.adapters.ensure(*pages, request.slot))

    def _copy_blocks(self, frame: Frame) -> None:
        assert self._replica.mover
        request = pb.ReadBlocksRequest.FromString(frame.message)
        pool = self._replica.mover.pools[request.group]
        block_ids = unpack_ints(request.host_block_ids).tolist()
        job: _Job
        if frame.kind == Kind.READ_BLOCKS:
            job = self._copier.submit(read_part, pool, block_ids)
        else:
            job = self._copier.submit(write_part, pool, block_ids, frame.data)
        _answer(self._bulk_link, frame, job)


def _answer(link: RankLink, frame: Frame, job: _Job) -> None:
    call, has_data = frame.call, frame.kind == Kind.READ_BLOCKS

    def send(done: _Job) -> None:
        if error := done.exception():
            link.send(Frame(Kind.FAILED, f"{type(error).__name__}: {error}".encode(), call=call))
        else:
            link.send(Frame(Kind.DONE, data=done.result() if has_data else NO_DATA, call=call))

    job.add_done_callback(send)
