"""The loader, against a worker that only takes its calls."""

import asyncio
import hashlib

import grpc

from octavo_api.rpc.transport import channel_options
from octavo_api.v1 import worker_pb2 as pb
from octavo_api.v1 import worker_pb2_grpc
from scheduler_service.adapter import Adapter
from scheduler_service.engine.adapter_loader import AdapterLoader
from tests.support.programs import bound_socket


class Receiver(worker_pb2_grpc.WorkerServicer):
    data = b""

    async def PutAdapter(self, pieces, context):
        self.data = b"".join([piece.data async for piece in pieces])
        return pb.PutAdapterResponse()


def test_a_load_waits_for_a_connection_that_is_still_backing_off(tmp_path):
    data = bytes(range(256)) * 10_000
    (tmp_path / "stored").write_bytes(data)
    adapter = Adapter(hashlib.sha256(data).hexdigest(), tmp_path / "stored", len(data), 1, 1)
    capacity = pb.AdapterCapacity(num_host_pages=1, num_put_workers=1)
    receiver = Receiver()

    async def run():
        with bound_socket() as holder:
            address = f"127.0.0.1:{holder.getsockname()[1]}"
            channel = grpc.aio.insecure_channel(address, channel_options())
            while (state := channel.get_state(True)) != grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                await channel.wait_for_state_change(state)
        server = grpc.aio.server()
        worker_pb2_grpc.add_WorkerServicer_to_server(receiver, server)
        server.add_insecure_port(address)
        await server.start()
        has_ended = asyncio.Event()
        loader = AdapterLoader(
            worker_pb2_grpc.WorkerStub(channel), capacity, 1, has_ended.set, None
        )
        loader.prefetch(adapter)
        await has_ended.wait()
        await channel.close()
        await server.stop(None)
        return loader.cache

    assert asyncio.run(asyncio.wait_for(run(), 60)).host.has_loaded(adapter.digest)
    assert receiver.data == data
