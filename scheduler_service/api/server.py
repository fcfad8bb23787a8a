"""The scheduler process: it wires the service's parts together, starts them and drains them."""

import asyncio
import logging
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from octavo_api.errors import OctavoError
from octavo_api.http.hosts import HostPolicy
from octavo_api.rpc.channels import Credentials
from octavo_api.rpc.listener import Listener
from octavo_api.runtime.process import StartupError, announce_ready, drain_on_sigterm, wait_until
from octavo_api.settings.access import KeySettings
from octavo_api.settings.core import (
    DEFAULT_PORT,
    ListenSettings,
    RequestLogSettings,
    SchedulerSettings,
    select,
)
from octavo_api.settings.fleet import FleetSettings
from octavo_api.v1 import executor_pb2_grpc
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from scheduler_service.admission.input_processor import InputProcessor
from scheduler_service.api.servicer import ExecutorServicer
from scheduler_service.cluster.fleet import Fleet
from scheduler_service.model.tokenizer import import_transformers
from scheduler_service.peft.store.base_model import BaseModel
from scheduler_service.peft.store.library import AdapterLibrary
from scheduler_service.peft.store.location import find_store, model_folder
from scheduler_service.telemetry.metrics import Metrics
from scheduler_service.telemetry.requests import RequestTelemetry
from scheduler_service.usage.meter import UsageMeter
from scheduler_service.usage.rate_limits import RateLimiter

# This is long enough for open calls to send their errors.
_SHUTDOWN_SECONDS = 1.0

logger = logging.getLogger(__name__)


async def serve(values: Mapping[str, Any]) -> None:
    listen, settings = select(ListenSettings, values), select(SchedulerSettings, values)
    port = DEFAULT_PORT if listen.port is None else listen.port
    listener = Listener("octavo_api.v1.Executor", listen.host, port, MAX_MESSAGE_BYTES, values)
    if settings.redis:
        listener.authenticator.check_peers()
    if "socket" in values:
        listener.add_socket(values["socket"])
    if settings.adapter_dir and not Path(settings.adapter_dir).expanduser().is_dir():
        raise StartupError(f"--adapter-dir {settings.adapter_dir} is not a folder")
    logs, credentials = select(RequestLogSettings, values), Credentials.of_service(values)
    fleet = Fleet(
        select(FleetSettings, values), settings, listener.address, credentials, logs.log_format
    )
    library = AdapterLibrary(
        settings.adapter_store_quota,
        fleet.adapter_capacity,
        listener.authenticator.is_known_tenant,
        listener.tenant,
        lambda: fleet.model().vocabulary,
    )
    metrics = Metrics(fleet.status)
    if settings.metrics_port is not None:
        hosts = HostPolicy(listen.host, select(KeySettings, values).allowed_host)
        url = await metrics.listen(
            listen.host, settings.metrics_port, listener.authenticator, hosts
        )
        logger.info("metrics on %s", url)
    telemetry = RequestTelemetry(metrics, logs.log_requests)
    meter = UsageMeter(
        RateLimiter(listener.tenant),
        listener.authenticator.has_keys,
        settings.usage_retention_days,
        metrics.usage.add,
    )
    inputs = InputProcessor(fleet, library, settings, telemetry, meter, listener.tenant)
    servicer = ExecutorServicer(fleet, inputs, library, metrics, meter)
    executor_pb2_grpc.add_ExecutorServicer_to_server(servicer, listener.server)  # type: ignore[arg-type]
    await listener.start()
    if values.get("expects_tokenizer"):
        threading.Thread(target=import_transformers, daemon=True).start()

    async def report_health() -> None:
        await _wait_until_live(fleet)
        await _open_stores(library, meter, fleet, settings)
        if settings.adapter_dir:
            await _wait_until_live(fleet)
            await _register_folder(Path(settings.adapter_dir).expanduser(), library, fleet)
        inputs.adapters_known.set()
        await listener.set_serving(fleet.is_live)
        announce_ready(listener.address)
        while await fleet.changed.wait():
            fleet.changed.clear()
            await listener.set_serving(fleet.is_live and not inputs.is_draining)

    async def drain() -> None:
        inputs.is_draining = fleet.is_draining = True
        await listener.set_serving(False)
        logger.info("draining %d requests", inputs.num_open)
        idle = wait_until(lambda: not inputs.num_open, listen.drain_seconds)
        await asyncio.gather(fleet.announce_leaving(), idle)

    drain_on_sigterm(drain)
    try:
        await asyncio.gather(
            _publish_events(fleet, settings),
            _publish_to_routers(fleet, settings),
            fleet.run(),
            report_health(),
            meter.run(),
            fleet.public_prefixes.follow(),
        )
    finally:
        meter.is_stopping = True
        await listener.server.stop(_SHUTDOWN_SECONDS)
        meter.close()
        library.close()


async def _publish_events(fleet: Fleet, settings: SchedulerSettings) -> None:
    if settings.redis:
        # redis-py is slow to import, and most schedulers do without it.
        from scheduler_service.events.redis_publisher import publish

        await publish(fleet.events, settings, fleet.name)


async def _publish_to_routers(fleet: Fleet, settings: SchedulerSettings) -> None:
    if settings.kv_events_endpoint:
        from scheduler_service.events.zmq_publisher import publish

        await publish(fleet.events, settings)


async def _wait_until_live(fleet: Fleet) -> None:
    fleet.changed.clear()
    while not fleet.is_live:
        await fleet.changed.wait()
        fleet.changed.clear()


async def _open_stores(
    library: AdapterLibrary, meter: UsageMeter, fleet: Fleet, settings: SchedulerSettings
) -> None:
    info = fleet.worker_infos()[0]
    state_dir, state_home = (
        Path(folder).expanduser() if folder else None
        for folder in (settings.state_dir, settings.state_home)
    )
    model, names = BaseModel.of(info, settings.adapter_base), fleet.model().served_names
    # A server with adapters off must neither claim an adapter store nor be refused by one.
    has_adapters = info.HasField("adapters")
    folders = (state_dir, state_home) if has_adapters else ()
    await library.open(model, (fleet.model().name, *names), *folders)
    if state_home and not state_dir:
        state_dir = model_folder(state_home, model)
        if has_adapters:
            state_dir = (await asyncio.to_thread(find_store, state_home, model)).parent
    meter.open_store(state_dir and state_dir / "usage")


async def _register_folder(folder: Path, library: AdapterLibrary, fleet: Fleet) -> None:
    while True:
        try:
            names = await library.add_folder(folder)
        except OctavoError as error:
            raise StartupError(f"cannot use --adapter-dir: {error}") from None
        if not fleet.changed.is_set():
            break
        # Valid adapters were skipped if the worker was away. Stored ones are not converted again.
        await _wait_until_live(fleet)
    logger.info("registered %d adapters from %s", len(names), folder)
    for name in names:
        with suppress(OctavoError):  # A caller may have removed it already.
            adapter = await library.acquire(name, tenant=None)
            fleet.prefetch(adapter)
            library.release(adapter)
