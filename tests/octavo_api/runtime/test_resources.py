"""The limits of a container, read from files laid out as Linux lays them out."""

import os
import sys

import psutil
import pytest

from octavo_api.runtime.resources import free_memory, memory_limit, usable_cores


def lay_out(root, groups, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000\n"}, 1000),
        ("0::/", {"memory.max": "1000\n", "memory.high": "900\n"}, 900),
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "2000\n"}, 2000),
        ("4:memory:/a\n0::/", {"memory/a/memory.limit_in_bytes": "3000\n"}, 3000),
        ("4:cpu,memory:/docker/unseen", {"memory/memory.limit_in_bytes": "4000\n"}, 4000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, None),
        ("", {}, None),
    ],
)
def test_the_lowest_memory_limit_counts(tmp_path, groups, files, expected):
    lay_out(tmp_path, groups, files)
    machine = (psutil.virtual_memory().total, "machine")
    assert memory_limit(tmp_path) == ((expected, "container") if expected else machine)


@pytest.mark.parametrize(
    ("groups", "names", "stats"),
    [
        (
            "0::/",
            ("memory.max", "memory.current", "memory.stat"),
            "active_file {}\ninactive_file {}",
        ),
        (
            "4:memory:/",
            ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
            "active_file 0\ninactive_file 0\ntotal_active_file {}\ntotal_inactive_file {}",
        ),
    ],
)
def test_a_containers_other_processes_use_its_memory_and_its_page_cache_does_not(
    tmp_path, groups, names, stats
):
    limit = 1 << 40
    texts = (str(limit), str(limit - 1000), stats.format(200, 30))
    lay_out(tmp_path, groups, dict(zip(names, texts, strict=True)))
    assert free_memory(tmp_path) == 1230


def version_1(quota):
    return {"cpu/cpu.cfs_quota_us": f"{quota}\n", "cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has affinity and cgroups")
@pytest.mark.parametrize(
    ("cpus", "groups", "files", "expected"),
    [
        (range(16), "", {}, 8),
        (range(4), "", {}, 4),
        ([0, 1, 8, 9], "", {}, 2),
        (range(16), "0::/", {"cpu.max": "max 100000\n"}, 8),
        (range(16), "0::/", {"cpu.max": "350000 100000\n"}, 3),
        (range(16), "0::/", {"cpu.max": "25000 100000\n"}, 1),
        (range(16), "0::/a/b", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "100000 50000\n"}, 2),
        (range(2), "0::/", {"cpu.max": "600000 100000\n"}, 2),
        (range(16), "3:cpuset:/x\n2:cpu,cpuacct:/docker/unseen", version_1(400000), 4),
        (range(16), "2:cpu,cpuacct:/", version_1(-1), 8),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(
    tmp_path, monkeypatch, cpus, groups, files, expected
):
    """The host has eight cores of two threads each."""
    lay_out(tmp_path, groups, files)
    for cpu in range(16):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        folder.mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))
    assert usable_cores(tmp_path) == expected
