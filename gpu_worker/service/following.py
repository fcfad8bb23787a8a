"""The process of a rank other than 0. It serves no RPCs, and lives as long as rank 0 does."""

import asyncio
import logging
import traceback
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from gpu_worker.distributed.place import Place
from gpu_worker.service.device_thread import DeviceThread
from octavo_api.runtime.process import StartupError, drain_on_sigterm, importing, settle_heap
from octavo_api.settings.core import WorkerSettings, select

if TYPE_CHECKING:
    from gpu_worker.distributed.world import World

# Rank 0 ends as soon as it hears of a failure, and this process with it.
_REPORT_SECONDS = 5.0


async def follow(values: Mapping[str, Any], place: Place) -> None:
    # Rank 0 logs the same, and speaks for all.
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
