"""The tiers' settings, and the host's memory budget."""

import psutil
import pytest

from gpu_worker.kv import tiers
from gpu_worker.startup import host_budget
from gpu_worker.startup.host_budget import HostBudget
from gpu_worker.startup.replica import start_replica
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from tests.support.checkpoints import save_tiny

BLOCK_BYTES = 2 * 2 * 2 * 16 * 16 * 4
GIB = 1 << 30


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = str(save_tiny(tmp_path_factory.mktemp("model")))
    return lambda **own: start_replica(
        folder, WorkerSettings(**{"device": "cpu", "kv_blocks": 4} | own)
    )


def leave_room(monkeypatch, num_bytes):
    limit = psutil.Process().memory_info().rss + num_bytes
    monkeypatch.setattr(host_budget, "memory_limit", lambda: (limit, "container"))


def test_the_tiers_are_reported(start, tmp_path):
    plain, stored = start(), start(kv_store_dir=str(tmp_path))
    assert plain.mover is None and not plain.info.has_connector
    assert plain.info.cache_groups[0].num_host_blocks == 0
    assert stored.info.has_connector
    assert stored.info.cache_groups[0].num_host_blocks == GIB // BLOCK_BYTES


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"kv_host_bytes": BLOCK_BYTES - 1}, f"--kv-host-bytes .* needs {BLOCK_BYTES}"),
        ({"kv_store_dir": "a", "kv_connector": "b:c"}, "--kv-store-dir or --kv-connector"),
        ({"kv_store_dir": "a", "kv_host_bytes": 0}, "--kv-store-dir .* --kv-host-bytes is 0"),
        ({"kv_connector": "builtins:str", "kv_host_bytes": 0}, "--kv-connector needs a host"),
        ({"kv_store_bytes": 5}, "--kv-store-bytes needs --kv-store-dir"),
        ({"kv_store_dir": "a", "kv_store_bytes": 5}, "--kv-store-bytes 5 is too small"),
        ({"kv_store_dir": __file__}, "--kv-store-dir cannot be used"),
        ({"kv_connector": "builtins:absent"}, "MODULE:ATTRIBUTE"),
        ({"kv_connector": "math:pi"}, "not callable"),
        ({"kv_connector": "builtins:str"}, "has, load and save"),
    ],
)
def test_bad_settings_are_refused_by_name(start, monkeypatch, tmp_path, settings, phrase):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StartupError, match=phrase):
        start(**settings)


def test_a_growing_host_pool_leaves_room_for_a_full_adapter_cache(start, monkeypatch):
    for module in (host_budget, tiers):
        monkeypatch.setattr(module, "memory_limit", lambda: (100 * GIB, "container"))
    monkeypatch.setattr("gpu_worker.startup.sizing.free_memory", lambda: 100 * GIB)

    def most_gib(adapter_gib):
        own = {"kv_host_fraction": 0.4, "peft_host_cache_size": adapter_gib * GIB}
        (group,) = start(tokens_per_block=256, **own).info.cache_groups
        return group.max_grown_host_blocks * group.block_bytes / GIB

    assert most_gib(10) == pytest.approx(40)
    assert 5 < most_gib(70) < 15
    assert most_gib(90) == 0


def test_parts_that_fit_only_alone_are_refused_with_their_sum(start, monkeypatch):
    leave_room(monkeypatch, GIB)
    parts = r"process holds \+ 0.75 GiB for the KV host pool .* 0.50 GiB for the "
    ending = r".* = [0-9.]+ GiB, and the container has"
    with pytest.raises(StartupError, match=parts + "adapter host cache" + ending):
        start(kv_host_bytes=3 * GIB // 4, peft_host_cache_size=GIB // 2)
    with pytest.raises(StartupError, match=parts + "KV pools" + ending):
        start(kv_host_bytes=3 * GIB // 4, kv_blocks=GIB // 2 // BLOCK_BYTES)


def test_the_default_adapter_host_cache_shrinks(start, monkeypatch):
    small = {"peft_num_device_module_layer": 64}
    roomy = start(**small).info.adapters
    leave_room(monkeypatch, GIB)
    tight = start(kv_host_bytes=3 * GIB // 4, **small).info.adapters
    assert 1 < tight.num_host_pages < roomy.num_host_pages
    assert tight.num_host_pages * tight.page_elements * 4 < GIB // 4


def test_workers_share_the_limit(monkeypatch):
    leave_room(monkeypatch, 64 * GIB)
    HostBudget(WorkerSettings(), 40 * GIB, 1).check_settings()
    with pytest.raises(StartupError, match="for each of 2 workers"):
        HostBudget(WorkerSettings(), 40 * GIB, 2).check_settings()
