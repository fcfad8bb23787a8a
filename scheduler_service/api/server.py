"""The scheduler process."""

import threading
from collections.abc import Mapping
from typing import Any

from octavo_api.process import announce_ready
from octavo_api.settings import (
    DEFAULT_PORT,
    FleetSettings,
    ListenSettings,
    SchedulerSettings,
    select,
)
from octavo_api.transport import MAX_MESSAGE_BYTES, Listener
from octavo_api.v1 import executor_pb2_grpc
from scheduler_service.api.servicer import ExecutorServicer
from scheduler_service.fleet.fleet import Fleet
from scheduler_service.requests.intake import Intake
from scheduler_service.requests.tokenizer import import_transformers

# Long enough for open calls to send their errors.
_SHUTDOWN_SECONDS = 1.0


async def serve(values: Mapping[str, Any]) -> None:
    listen, settings = select(ListenSettings, values), select(SchedulerSettings, values)
    port = DEFAULT_PORT if listen.port is None else listen.port
    listener = Listener("octavo_api.v1.Executor", listen.host, port, MAX_MESSAGE_BYTES)
    has_announced = False

    async def on_liveness(is_live: bool) -> None:
        nonlocal has_announced
        await listener.set_serving(is_live)
        if is_live and not has_announced:
            has_announced = True
            announce_ready(listener.address)

    fleet = Fleet(select(FleetSettings, values).worker_address, settings, on_liveness)
    servicer = ExecutorServicer(fleet, Intake(fleet, settings))
    executor_pb2_grpc.add_ExecutorServicer_to_server(servicer, listener.server)  # type: ignore[arg-type]
    await listener.start()
    threading.Thread(target=import_transformers, daemon=True).start()
    try:
        await fleet.run()
    finally:
        await listener.server.stop(_SHUTDOWN_SECONDS)
