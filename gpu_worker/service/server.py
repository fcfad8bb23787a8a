"""The worker process."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from gpu_worker.replica import start_replica
from gpu_worker.service.device_thread import DeviceThread
from gpu_worker.service.servicer import WorkerServicer
from octavo_api.process import announce_ready
from octavo_api.settings import DEFAULT_WORKER_PORT, ListenSettings, WorkerSettings, select
from octavo_api.transport import MAX_STEP_BYTES, Listener
from octavo_api.v1 import worker_pb2_grpc


async def serve(values: Mapping[str, Any]) -> None:
    listen = select(ListenSettings, values)
    port = DEFAULT_WORKER_PORT if listen.port is None else listen.port
    # Bound first, so that a port in use fails before a long download.
    listener = Listener("octavo_api.v1.Worker", listen.host, port, MAX_STEP_BYTES)
    device = DeviceThread()
    servicer = WorkerServicer(device)
    worker_pb2_grpc.add_WorkerServicer_to_server(servicer, listener.server)  # type: ignore[arg-type]
    await listener.start()

    settings = select(WorkerSettings, values)
    start = partial(start_replica, values["model"], settings, values.get("device_offset", 0))
    servicer.replica = await device.call(start)
    await listener.set_serving(True)
    announce_ready(listener.address)
    # After a CUDA error the context is lost. Exiting lets the scheduler fail the requests.
    raise await device.failure()
