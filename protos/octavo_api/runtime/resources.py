"""The cores and the memory that this process may use, which in a container are not the host's."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    """Counts the physical cores that the CPU affinity allows, up to the cgroups' CPU quota."""
    if sys.platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    cores = set()
    for cpu in os.sched_getaffinity(0):
        siblings = root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(_read(siblings) or str(cpu))
    quotas = [_read(group / "cpu.max").split() for group in _cgroups(root, "")]
    for group in _cgroups(root, "cpu"):
        quotas.append([_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")])
    # Without a quota, version 2 says "max" and version 1 says "-1".
    limits = [int(it[0]) // int(it[1]) for it in quotas if it and it[0].isdigit()]
    return max(min([len(cores), *limits]), 1)


def memory_limit(root: Path = _ROOT) -> tuple[int, str]:
    """Returns the lowest limit in bytes, and whose it is: "machine" or "container"."""
    limits = [(limit, "container") for _, limit in _memory_limits(root)]
    return min([(psutil.virtual_memory().total, "machine"), *limits])


def free_memory(root: Path = _ROOT) -> int:
    """Returns how many more bytes this process can take, on the machine and in its container."""
    own_bytes = psutil.Process().memory_info().rss
    unused = [limit - max(_used_memory(group), own_bytes) for group, limit in _memory_limits(root)]
    machine = psutil.virtual_memory()
    return min(machine.available, machine.total - own_bytes, *unused)


def _memory_limits(root: Path) -> list[tuple[Path, int]]:
    """Lists the memory limits of this process's cgroups, each with its cgroup's folder."""
    paths = [group / name for group in _cgroups(root, "") for name in ("memory.max", "memory.high")]
    paths += [group / "memory.limit_in_bytes" for group in _cgroups(root, "memory")]
    return [(path.parent, int(text)) for path in paths if (text := _read(path)).isdigit()]


def _used_memory(group: Path) -> int:
    """Counts the bytes that all of a cgroup's processes hold, less its reclaimable page cache."""
    usage = _read(group / "memory.current") or _read(group / "memory.usage_in_bytes")
    stats = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    if not (usage and stats):
        return 0
    # In version 1, only the counts named "total_" include the cgroups below.
    names = ("active_file", "inactive_file")
    return int(usage) - sum(int(stats.get(f"total_{it}", stats.get(it, 0))) for it in names)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of all above it.

    `controller` names a hierarchy of version 1, or is empty for version 2. A container may see
    its own group at the top, and then the lower folders do not exist.
    """
    own = Path()
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
    for group in (own, *own.parents):
        yield root / "sys/fs/cgroup" / controller / group


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""
