"""The servicer's transfers and connector calls, with the test in a scheduler's place."""

import asyncio
import threading
from contextlib import asynccontextmanager

import grpc
import pytest

from gpu_worker.service import lease
from gpu_worker.service.device_thread import DeviceThread
from gpu_worker.service.servicer import WorkerServicer
from gpu_worker.startup.replica import start_replica
from octavo_api.rpc.transport import channel_options
from octavo_api.settings.core import WorkerSettings
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1.worker_pb2_grpc import WorkerStub, add_WorkerServicer_to_server
from octavo_api.wire.columns import pack_ints
from tests.support.checkpoints import save_tiny

INVALID, FENCED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION
BROKEN = b"!" * 16


class Shelf:
    """A connector whose saves wait for `gate`."""

    def __init__(self, layout):
        self.blocks, self.gate, self.is_saving = {}, threading.Event(), threading.Event()
        self.gate.set()

    def has(self, key):
        return key in self.blocks

    def load(self, key, buffer):
        buffer[:] = self.blocks[key]
        return True

    def save(self, key, buffer):
        self.is_saving.set()
        assert self.gate.wait(60) and key.hash != BROKEN
        self.blocks[key] = bytes(buffer)
        return True


class Session:
    """A lease whose copies wait for `gate`."""

    def __init__(self, stub, replica, device):
        self.stub, self.device, self.gate = stub, device, threading.Event()
        self.pool, self.shelf = replica.runner.groups[0].pool, replica.stored_blocks._connector
        self.mover, copy = replica.mover, replica.mover._copy
        self.mover._copy = lambda copies: self.gate.wait(60) and copy(copies)

    async def lease(self):
        self.token = (await self.stub.Lease(pb.LeaseRequest(num_valid_token_ids=9))).fencing_token
        self.stream = self.stub.Step()

    async def send(self, *transfers, step_number=0, after_transfer=0):
        step = pb.StepRequest(
            fencing_token=self.token,
            step_number=step_number,
            transfers=transfers,
            after_transfer=after_transfer,
        )
        if step_number:
            step.slots, step.num_tokens = pack_ints([0]), pack_ints([1])
            step.new_sequences.add(token_ids=pack_ints([5]), top_p=1)
            step.block_appends.add(slots=step.slots, indices=step.slots, block_ids=step.slots)
        await self.stream.write(step)

    def wait(self, number):
        request = pb.WaitForTransferRequest(fencing_token=self.token, number=number)
        return self.stub.WaitForTransfer(request)

    def blocks(self, hashes, host_ids=(), **fields):
        columns = {"hashes": b"".join(hashes), "host_block_ids": pack_ints(host_ids)}
        return pb.StoredBlocksRequest(fencing_token=self.token, **columns, **fields)


def transfer(number, block_ids=(1,), host_ids=(2,), **fields):
    columns = {"block_ids": pack_ints(block_ids), "host_block_ids": pack_ints(host_ids)}
    return pb.Transfer(number=number, **columns | fields)


async def is_pending(awaitable):
    return bool((await asyncio.wait([asyncio.ensure_future(awaitable)], timeout=0.1))[1])


async def assert_fails(awaitable, code):
    with pytest.raises(grpc.RpcError) as caught:
        await awaitable
    assert caught.value.code() == code


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a scenario against a new replica, which has 4 device blocks and 8 on the host."""
    folder = str(save_tiny(tmp_path_factory.mktemp("model")))
    tiers = {"kv_blocks": 4, "kv_host_bytes": 8 * 8192, "kv_connector": f"{__name__}:Shelf"}
    settings = WorkerSettings(device="cpu", adapters=False, **tiers)

    @asynccontextmanager
    async def serving():
        device, server = DeviceThread(), grpc.aio.server()
        servicer = WorkerServicer(device)
        servicer.replica = start_replica(folder, settings)
        add_WorkerServicer_to_server(servicer, server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        async with grpc.aio.insecure_channel(address, channel_options()) as channel:
            yield Session(WorkerStub(channel), servicer.replica, device)
        await server.stop(None)

    async def play(scenario):
        async with asyncio.timeout(60), serving() as session:
            await session.lease()
            await scenario(session)

    with asyncio.Runner() as runner:
        yield lambda scenario: runner.run(play(scenario))


def test_only_the_step_that_names_a_transfer_waits_for_it(run):
    async def scenario(session):
        early = asyncio.ensure_future(session.wait(2))
        await session.send(transfer(1, [1], is_offload=True), transfer(2, [3]))
        session.pool[1] = 7
        await session.send(step_number=1)
        await session.send(step_number=2, after_transfer=2)
        assert (await session.stream.read()).step_number == 1
        second = asyncio.ensure_future(session.stream.read())
        assert await is_pending(second) and not early.done()
        session.gate.set()
        assert (await second).step_number == 2 and (await early).onboard_seconds > 0
        assert (session.pool[3] == 7).all()

    run(scenario)


@pytest.mark.parametrize(
    "bad",
    [
        transfer(2),
        transfer(1, group=1),
        transfer(1, group=-1),
        transfer(1, [4]),
        transfer(1, [-1]),
        transfer(1, [0], [8]),
        transfer(1, [0, 1], [0]),
        pb.Transfer(number=1, block_ids=b"12345", host_block_ids=bytes(4)),
        None,
    ],
)
def test_a_bad_transfer_ends_the_lease_and_its_waits(run, bad):
    async def scenario(session):
        waiting = session.wait(1)
        await (session.send(bad) if bad else session.send(step_number=1, after_transfer=1))
        await assert_fails(session.stream.read(), INVALID)
        await assert_fails(waiting, FENCED)
        await session.lease()

    run(scenario)


def test_a_failed_copy_ends_the_worker_and_completes_nothing(run):
    async def scenario(session):
        session.mover._copy = lambda copies: 1 / 0
        await session.send(transfer(1))
        assert isinstance(await session.device.failure(), ZeroDivisionError)
        await assert_fails(session.wait(1), FENCED)

    run(scenario)


@pytest.mark.parametrize("last", ["transfer", "save"])
def test_a_new_lease_waits_out_the_old_ones_work(run, monkeypatch, last):
    async def scenario(session):
        session.shelf.gate.clear()
        saving = session.stub.SaveBlocks(session.blocks([bytes(16)], [0]))
        await session.send(transfer(1), step_number=1)
        await session.stream.read()
        await asyncio.to_thread(session.shelf.is_saving.wait)
        waiting = session.wait(1)
        monkeypatch.setattr(lease, "TTL_SECONDS", 0)
        leasing = asyncio.ensure_future(session.lease())
        await assert_fails(waiting, FENCED)
        gates = {"transfer": session.gate, "save": session.shelf.gate}
        last_gate = gates.pop(last)
        gates.popitem()[1].set()
        assert await is_pending(leasing)
        last_gate.set()
        await asyncio.gather(leasing, saving)
        await session.send(transfer(1))
        await session.wait(1)

    run(scenario)


def test_blocks_go_through_the_connector_and_fail_alone(run):
    async def scenario(session):
        hashes, stub = [b"a" * 16, BROKEN, b"c" * 16], session.stub
        session.pool[1] = 7
        call = stub.SaveBlocks(session.blocks(hashes, [0, 1, 2], after_transfer=1))
        await session.send(transfer(1, [1], [2], is_offload=True))
        saving = asyncio.ensure_future(call)
        assert await is_pending(saving)
        session.gate.set()
        found = [await saving, await stub.FindBlocks(session.blocks(hashes))]
        found.append(await stub.LoadBlocks(session.blocks(hashes, [5, 6, 7])))
        assert [list(each.succeeded) for each in found] == [[True, False, True]] * 3
        await session.send(transfer(2, [3], [7]))
        await session.wait(2)
        assert (session.pool[3] == 7).all()

        for call in (stub.LoadBlocks, stub.SaveBlocks):
            await assert_fails(call(session.blocks(hashes, [0, 1, 8])), INVALID)
            await assert_fails(call(session.blocks(hashes, [0])), INVALID)
            await assert_fails(call(session.blocks([b"short"], [0])), INVALID)
            await assert_fails(call(session.blocks(hashes[:1], [0], group=1)), INVALID)
        await assert_fails(stub.FindBlocks(pb.StoredBlocksRequest(fencing_token=1)), FENCED)

    run(scenario)
