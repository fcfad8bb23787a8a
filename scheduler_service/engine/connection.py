"""The two connections to a worker."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, NamedTuple

import grpc

from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import OWN_CONNECTION, Credentials, open_async_channel
from octavo_api.v1 import executor_pb2
from octavo_api.v1.worker_pb2_grpc import WorkerStub
from octavo_api.wire.limits import MAX_STEP_BYTES

if TYPE_CHECKING:
    from octavo_api.v1.worker_pb2_grpc import WorkerAsyncStub

_FOR_STEPS = [("grpc.max_receive_message_length", MAX_STEP_BYTES)]


class WorkerStubs(NamedTuple):
    steps: "WorkerAsyncStub"
    # This has a connection of its own, so that no step queues behind an adapter or an image.
    bulk: "WorkerAsyncStub"


@asynccontextmanager
async def connect_to_worker(address: str, credentials: Credentials) -> AsyncIterator[WorkerStubs]:
    async with (
        open_async_channel(address, credentials, _FOR_STEPS) as channel,
        open_async_channel(address, credentials, OWN_CONNECTION) as bulk_channel,
    ):
        yield WorkerStubs(WorkerStub(channel), WorkerStub(bulk_channel))


def describe(error: Exception) -> str:
    """Says why a call to a worker or a peer failed, for logs and statuses."""
    if not isinstance(error, grpc.RpcError):
        return str(error)
    failure = OctavoError.from_rpc(error)
    is_unreachable = failure.reason == executor_pb2.ERROR_REASON_UNREACHABLE
    return "it is not listening" if is_unreachable else failure.message
