"""Which rank a process is, and where it meets the others. It is known before torch is imported."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from octavo_api.runtime import process
from octavo_api.runtime.process import StartupError
from octavo_api.runtime.resources import usable_cores
from octavo_api.settings.core import LaunchSettings, WorkerSettings, select

_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
LOOPBACK = "127.0.0.1"

logger = logging.getLogger(__name__)
_ending = threading.Lock()


@dataclass(frozen=True)
class Place:
    rank: int = 0
    size: int = 1
    # These two count only the worker's ranks on this machine.
    local_rank: int = 0
    num_local: int = 1
    # These two count the workers of one launcher. Only those are known to share a machine.
    worker_index: int = 0
    num_workers: int = 1
    is_torchrun: bool = False
    # Spawned ranks meet at this port. Rank 0 holds the listening socket.
    port: int = 0
    listener: int | None = None

    def device_index(self, settings: WorkerSettings) -> int:
        position = self.worker_index * self.num_local + self.local_rank
        if not settings.device_ids:
            return int(settings.device.partition(":")[2] or 0) + position
        return int(settings.device_ids.split(",")[position])


ALONE = Place()


def find_place(values: Mapping[str, Any]) -> Place:
    """Refuses settings that cannot work, before any rank is spawned."""
    settings = select(WorkerSettings, values)
    size, rank = settings.tp * settings.pp, values.get("rank", 0)
    place = Place(rank, size, rank, size, port=values.get("rank_port", 0))
    if "device_offset" in values:
        num_workers = select(LaunchSettings, values).workers
        place = replace(place, worker_index=values["device_offset"], num_workers=num_workers)
    elif all(name in os.environ for name in _TORCHRUN_VARIABLES):
        place = _torchrun_place(size)
    if settings.device_ids:
        _check_device_ids(settings, place)
    return place


def _torchrun_place(size: int) -> Place:
    if (num_started := int(os.environ["WORLD_SIZE"])) != size:
        raise StartupError(f"WORLD_SIZE is {num_started}, and --tp times --pp is {size}")
    local_rank, num_local = os.environ.get("LOCAL_RANK", 0), os.environ.get("LOCAL_WORLD_SIZE", 1)
    return Place(int(os.environ["RANK"]), size, int(local_rank), int(num_local), is_torchrun=True)


def _check_device_ids(settings: WorkerSettings, place: Place) -> None:
    if settings.device not in ("auto", "cuda"):
        raise StartupError(f"--device-ids cannot be used with --device {settings.device}")
    ids, count = [int(it) for it in (settings.device_ids or "").split(",")], place.num_local
    if len(ids) != (total := place.num_workers * count):
        raise StartupError(f"--device-ids names {len(ids)} GPUs, for {total} ranks on this machine")
    if any(len(set(ids[first : first + count])) < count for first in range(0, total, count)):
        raise StartupError("--device-ids gives two ranks of a worker the same GPU")


def share_cores(place: Place) -> None:
    """Gives torch this rank's share of the cores. Call it before torch is imported.

    torch would start a thread for each of the host's cores. Its threads spin while they wait, so
    having more of them than the process can run makes it many times slower.
    """
    num_threads = max(usable_cores() // (place.num_workers * place.num_local), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(num_threads))


def spawn_ranks(place: Place, values: Mapping[str, Any]) -> Place:
    """Starts the other ranks from rank 0, unless torchrun has. Each exits when its input closes."""
    if place.size == 1 or place.is_torchrun:
        return place
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    # torch's store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    for rank in range(1, place.size):
        own = {**values, "rank": rank, "rank_port": port}
        child = subprocess.Popen(
            process.command("gpu_worker"),
            stdin=subprocess.PIPE,
            # A launcher reads this process's output to its end.
            stdout=sys.stderr,
            env=os.environ | process.environment(own, is_supervised=True),
            start_new_session=True,
        )
        threading.Thread(target=_watch, args=(rank, child), daemon=True).start()
    return replace(place, port=port, listener=listener.detach())


def _watch(rank: int, child: "subprocess.Popen[bytes]") -> None:
    end_process(f"rank {rank} has ended with status {child.wait()}")


def end_process(reason: str) -> NoReturn:
    """Exits at once, from any thread, since others may be waiting for a rank that is gone."""
    with _ending:
        if reason:
            logger.error("error: %s", reason)
        os._exit(1)
