"""The worker process.

Only the device thread imports torch. That takes seconds, and meanwhile the process answers
health checks and Ctrl-C.
"""

import asyncio
import logging
import traceback
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from gpu_worker.distributed.place import Place, find_place, share_cores, spawn_ranks
from gpu_worker.service.device_thread import DeviceThread
from gpu_worker.service.servicer import WorkerServicer
from octavo_api.rpc.channels import Credentials
from octavo_api.rpc.listener import Listener
from octavo_api.runtime.process import (
    StartupError,
    announce_ready,
    drain_on_sigterm,
    importing,
    settle_heap,
)
from octavo_api.settings.core import ListenSettings, WorkerSettings, select
from octavo_api.settings.fleet import DEFAULT_WORKER_PORT, MemberSettings
from octavo_api.v1 import worker_pb2_grpc
from octavo_api.wire.limits import MAX_STEP_BYTES

if TYPE_CHECKING:
    from gpu_worker.distributed.world import World
    from gpu_worker.service.advertiser import Advertiser
    from gpu_worker.startup.replica import Replica

# A rank that fails waits this long for rank 0 to hear of it, which ends them both.
_REPORT_SECONDS = 5.0

logger = logging.getLogger(__name__)


async def serve(values: Mapping[str, Any]) -> None:
    place = find_place(values)
    share_cores(place)
    if place.rank:
        return await _follow(values, place)
    listen = select(ListenSettings, values)
    port = DEFAULT_WORKER_PORT if listen.port is None else listen.port
    # The port is bound first, so that one that is in use fails before a long download.
    listener = Listener("octavo_api.v1.Worker", listen.host, port, MAX_STEP_BYTES, values)
    advertiser = _advertiser(select(MemberSettings, values), listener.address)
    device = DeviceThread()
    servicer = WorkerServicer(device, Credentials.of_service(values))
    worker_pb2_grpc.add_WorkerServicer_to_server(servicer, listener.server)  # type: ignore[arg-type]
    await listener.start()
    if not listener.address.startswith("unix:"):
        logger.info("listening on %s", listener.address)

    servicer.replica = await device.call(
        partial(_start_replica, values, spawn_ranks(place, values))
    )
    await listener.set_serving(True)

    async def drain() -> None:
        if advertiser:
            advertiser.advert.is_leaving = True
        await listener.set_serving(False)
        await servicer.drain(listen.drain_seconds)

    drain_on_sigterm(drain)
    announce_ready(listener.address)

    async def watch_device() -> None:
        # After a CUDA error the context is lost. Exiting lets the scheduler move the requests.
        raise await device.failure()

    await asyncio.gather(watch_device(), *([advertiser.run()] if advertiser else []))


def _advertiser(settings: MemberSettings, listening: str) -> "Advertiser | None":
    # A worker on a Unix socket belongs to `octavo serve`, where only the scheduler uses Redis.
    if listening.startswith("unix:"):
        return None
    if not settings.redis:
        if settings.advertise_address:
            raise StartupError("--advertise-address needs --redis")
        return None
    # redis-py is slow to import, and most workers do without it.
    from gpu_worker.service.advertiser import Advertiser

    return Advertiser(settings, listening)


def _start_replica(values: Mapping[str, Any], place: Place) -> "Replica":
    with importing():
        from gpu_worker.distributed.world import World
        from gpu_worker.startup.replica import start_replica

    settings = select(WorkerSettings, values)
    return start_replica(values["model"], settings, World(settings, place))


async def _follow(values: Mapping[str, Any], place: Place) -> None:
    """Run a rank other than 0, which serves no RPCs and lives as long as rank 0 does."""
    # Rank 0 logs the same messages on behalf of all.
    logging.getLogger("gpu_worker").setLevel(logging.ERROR)
    device, settings = DeviceThread(), select(WorkerSettings, values)
    world = await device.call(partial(_join, settings, place))
    from gpu_worker.distributed.link import Frame, Kind
    from gpu_worker.service.follower import Follower
    from gpu_worker.startup.replica import start_replica

    frames: asyncio.Queue[Frame] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def hear(_: int, frame: Frame) -> None:
        loop.call_soon_threadsafe(frames.put_nowait, frame)

    async def watch_device() -> None:
        raise await device.failure()

    world.on_frame = hear
    try:
        replica = await device.call(partial(start_replica, values["model"], settings, world))
        settle_heap()
        # torchrun signals every rank, and rank 0 needs them all while it drains.
        drain_on_sigterm(asyncio.Event().wait)  # type: ignore[arg-type]
        await asyncio.gather(watch_device(), Follower(replica, world, device).run(frames))
    except Exception as error:
        reason = str(error) if isinstance(error, StartupError) else traceback.format_exc()
        world.links[0].send(Frame(Kind.FATAL, reason.encode(errors="backslashreplace")))
        await asyncio.sleep(_REPORT_SECONDS)
        raise


def _join(settings: WorkerSettings, place: Place) -> "World":
    with importing():
        import gpu_worker.service.follower  # noqa: F401
        from gpu_worker.distributed.world import World

    return World(settings, place)
