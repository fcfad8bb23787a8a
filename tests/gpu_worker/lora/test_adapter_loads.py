"""What each cache setting does in a worker, and the order of its loads."""

import threading
from concurrent.futures import wait

import pytest
import torch

from gpu_worker.device.host_pages import HostPages
from gpu_worker.lora import caches
from gpu_worker.startup import sizing
from gpu_worker.startup.replica import start_replica
from octavo_api.adapter_format import AdapterFormatError
from octavo_api.runtime.process import StartupError
from octavo_api.settings.core import WorkerSettings
from tests.support.checkpoints import save_tiny, tiny_model
from tests.support.served_adapters import make_sample

# Of the tiny model at rank 1: a layer, and its widest module.
LAYER_ELEMENTS, MODULE_ELEMENTS = 832, 144
PAGE_ELEMENTS = 8 * LAYER_ELEMENTS
PAGE_BYTES = 4 * PAGE_ELEMENTS
FREE_BYTES = 1000 * PAGE_BYTES


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture
def start(model_folder, monkeypatch):
    monkeypatch.setattr(sizing, "free_memory", lambda: FREE_BYTES)
    return lambda **settings: start_replica(
        model_folder, WorkerSettings(device="cpu", kv_blocks=4, **settings)
    )


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """It takes five pages."""
    return make_sample(tmp_path_factory.mktemp("sample"), tiny_model(), r=16)


def put(adapters, sample, first_page=0):
    data = memoryview(bytearray(sample.stored(adapters.capacity)))
    return adapters.put(five_from(first_page), data)


def five_from(first):
    return list(range(first, first + 5))


@pytest.mark.parametrize(
    ("settings", "field", "value"),
    [
        ({}, "num_device_pages", 100),
        ({}, "num_host_pages", 250),
        ({"peft_device_cache_percent": 0.5}, "num_device_pages", 500),
        ({"peft_host_cache_size": 7 * PAGE_BYTES}, "num_host_pages", 7),
        (
            {"peft_num_device_module_layer": 3 * PAGE_ELEMENTS // MODULE_ELEMENTS},
            "num_device_pages",
            3,
        ),
        ({"peft_num_host_module_layer": 9 * PAGE_ELEMENTS // MODULE_ELEMENTS}, "num_host_pages", 9),
        ({"peft_optimal_adapter_size": 2}, "page_elements", 2 * LAYER_ELEMENTS),
        ({"peft_max_adapter_size": 12}, "max_rank", 12),
        ({"peft_num_put_workers": 3}, "num_put_workers", 3),
        ({"max_device_adapters": 5}, "num_device_slots", 5),
    ],
    ids=str,
)
def test_a_setting_sizes_the_caches(start, settings, field, value):
    replica = start(**settings)
    capacity = replica.info.adapters
    assert getattr(capacity, field) == value
    pages = replica.runner.lora.pool.pages
    assert pages.shape == (capacity.num_device_pages, capacity.page_elements)


@pytest.mark.parametrize("name", ["peft_host_cache_size", "peft_num_device_module_layer"])
def test_a_cache_larger_than_the_memory_stops_the_start(start, name):
    with pytest.raises(StartupError, match="cache does not fit"):
        start(**{name: FREE_BYTES + 1})


def test_with_adapters_off_there_are_no_caches(start):
    replica = start(adapters=False)
    assert (replica.adapters, replica.runner.lora) == (None, None)


def test_a_rank_over_the_limit_is_refused(start, sample):
    data = memoryview(bytearray(sample.stored(start().info.adapters)))
    with pytest.raises(AdapterFormatError, match="exceeds rank 15"):
        start(peft_max_adapter_size=15).adapters.put(five_from(0), data).result()


@pytest.mark.parametrize(
    ("host", "device", "blocks", "copies"),
    [(24, 8, [5], [5]), (3, 8, [3, 2], [3, 2]), (24, 2, [5], [2, 2, 1])],
)
def test_block_settings_cut_allocations_and_copies(
    start, sample, monkeypatch, host, device, blocks, copies
):
    seen, runs = [], HostPages.runs

    def noting_runs(*arguments):
        seen.extend(source for source, _ in runs(*arguments))
        return runs(*arguments)

    monkeypatch.setattr(HostPages, "runs", noting_runs)
    replica = start(
        peft_host_cache_size=5 * PAGE_BYTES,
        peft_max_pages_per_block_host=host,
        peft_max_pages_per_block_device=device,
    )
    put(replica.adapters, sample).result()
    replica.adapters.ensure(five_from(0), five_from(10), 0).result()
    assert [len(source) for source in seen] == copies
    sizes = {(s := source.untyped_storage()).data_ptr(): s.nbytes() for source in seen}
    assert list(sizes.values()) == [count * PAGE_BYTES for count in blocks]
    assert torch.equal(replica.runner.lora.pool.pages[10:15], torch.cat(seen))


def test_as_many_loads_run_at_once_as_there_are_workers(start, sample, monkeypatch):
    def meeting(function, count):
        barrier = threading.Barrier(count, timeout=60)

        def met(*arguments):
            barrier.wait()
            return function(*arguments)

        return met

    monkeypatch.setattr(caches, "pack", meeting(caches.pack, 6))
    monkeypatch.setattr(HostPages, "runs", meeting(HostPages.runs, 3))
    adapters = start(peft_num_put_workers=6, peft_num_ensure_workers=3).adapters
    puts = [put(adapters, sample, 5 * index) for index in range(6)]
    assert [job.exception() for job in puts] == [None] * 6
    copies = [adapters.ensure(five_from(5 * i), five_from(5 * i), i) for i in range(3)]
    assert [job.exception() for job in copies] == [None] * 3


def test_a_load_waits_for_an_earlier_one_on_its_pages(start, sample, monkeypatch):
    """A scheduler whose call broke reuses the pages, while the worker may still be writing."""
    has_begun, may_end, pack, order = threading.Event(), threading.Event(), caches.pack, []

    def first_is_slow(*arguments):
        if not has_begun.is_set():
            has_begun.set()
            may_end.wait(60)
        return pack(*arguments)

    monkeypatch.setattr(caches, "pack", first_is_slow)
    adapters = start().adapters
    slow = put(adapters, sample, 0)
    assert has_begun.wait(60)
    overlapping = put(adapters, sample, 4)
    overlapping.add_done_callback(lambda _: order.append(slow.done()))
    # Later loads on other pages pass both.
    for _ in range(5):
        put(adapters, sample, 20).result(60)
    may_end.set()
    wait([slow, overlapping])
    assert False not in order
    adapters.ensure(five_from(4), five_from(0), 0).result()
