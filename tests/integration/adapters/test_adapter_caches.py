"""A server whose device holds two small adapters or one large one, and whose host little more."""

import asyncio
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from safetensors.torch import load_file, save_file

from octavo import AsyncClient, Client, Completion, LoraCacheFullException, OctavoError
from octavo_api.v1 import adapter_pb2
from scheduler_service.peft.store.holds import Holds
from tests.support.adapter_kinds import generate_together
from tests.support.checkpoints import TINY, tiny_model
from tests.support.rig import start_rig
from tests.support.served_adapters import (
    OPTIONS,
    PROMPT,
    base_sample,
    cache_status,
    listed,
    make_sample,
    stored_file,
)
from tests.support.serving import random_prompts, wait_for, wait_until_idle, worker_status

# One layer of the tiny model at rank 8.
PAGE_ELEMENTS = 8 * 832
NUM_BLOCKS = 16
SETTINGS = {
    "kv_blocks": NUM_BLOCKS,
    "max_batch_tokens": 16,
    "max_device_adapters": 2,
    "peft_num_device_module_layer": 5 * PAGE_ELEMENTS // 144,
    "peft_host_cache_size": 6 * PAGE_ELEMENTS * 4,
}
SMALL = [f"small-{index}" for index in range(5)]
KINDS = {
    "large": {"r": 16},
    "rslora": {"r": 16, "lora_alpha": 16, "use_rslora": True},
    "q-only": {"target_modules": ["q_proj"]},
    **{name: {} for name in SMALL},
}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def samples(model, tmp_path_factory):
    return {
        name: make_sample(tmp_path_factory.mktemp(name), model, seed, **options)
        for seed, (name, options) in enumerate(KINDS.items())
    }


@pytest.fixture(scope="module")
def state_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="module")
def rig(plain_model, state_dir, samples):
    with start_rig(plain_model, "--state-dir", state_dir, **SETTINGS) as rig:
        with Client(rig.address) as client:
            for name, sample in samples.items():
                client.add_adapter(name, sample.folder)
        yield rig


@pytest.fixture
def client(rig, request):
    """Its tenant is its own, so it starts with no cached prefix."""
    with Client(rig.address, tenant=request.node.name) as client:
        yield client
        wait_until_idle(rig.address)
        assert cache_status(client).num_held == 0


def evict_all_but_large(client, samples):
    samples["rslora"].assert_served_as(client, "rslora")
    samples["large"].assert_served_as(client, "large")
    adapters = listed(client)
    assert not any(adapters[name].residency for name in ("rslora", *SMALL))


def test_pages_and_residency_are_reported_and_a_reset_keeps_the_host(rig, client, samples):
    evict_all_but_large(client, samples)
    pages = {name: adapter.num_pages for name, adapter in listed(client).items()}
    assert (pages["large"], pages["small-0"], pages["q-only"]) == (5, 2, 1)
    before = cache_status(client)
    assert (before.page_elements, before.host.num_pages) == (PAGE_ELEMENTS, 6)
    assert (before.device.num_pages, before.device.num_free_pages) == (5, 0)

    def residency():
        (own,) = listed(client)["large"].residency
        assert own.worker == worker_status(rig.address).address
        return own.state, own.is_on_host, own.is_on_device

    with ThreadPoolExecutor(1) as thread, rig.hold():
        running = thread.submit(client.generate, PROMPT, adapter="large", **OPTIONS)
        wait_for(lambda: worker_status(rig.address).num_running, "the request to start")
        assert client.reset_adapter_device_cache() == 0
        assert residency() == (adapter_pb2.TASK_STATE_ACTIVE, True, True)
    samples["large"].assert_gave(running.result())
    assert client.reset_adapter_device_cache() == 1
    assert residency() == (adapter_pb2.TASK_STATE_DONE, True, False)
    assert cache_status(client).device.num_free_pages == 5

    samples["large"].assert_served_as(client, "large")
    after = cache_status(client)
    assert after.host.num_loads == before.host.num_loads
    assert after.device.num_loads == before.device.num_loads + 1


def test_rslora_keeps_its_scale_through_eviction(client, samples):
    evict_all_but_large(client, samples)
    samples["rslora"].assert_served_as(client, "rslora", tenant="reloaded")


def test_nothing_of_the_last_adapter_stays_in_its_slot(client, model, samples):
    samples["large"].assert_served_as(client, "large")
    samples["q-only"].assert_served_as(client, "q-only")
    assert cache_status(client).device.num_adapters == 1
    base_sample(model).assert_served_as(client, None)


@pytest.mark.parametrize("change", [{"seed": 1}, {"lora_alpha": 3}], ids=str)
def test_new_weights_under_a_name_share_nothing_with_the_old(rig, client, model, tmp_path, change):
    prompt = list(range(100, 164))
    old = make_sample(tmp_path, model)
    client.add_adapter("a", tmp_path)
    old.assert_served_as(client, "a", prompt)
    new = make_sample(tmp_path, model, **change)
    stream = client.stream(prompt, adapter="a", **OPTIONS)
    with rig.hold(after_steps=1):
        first = next(stream)
        client.add_adapter("a", tmp_path)
    assert new.assert_served_as(client, "a", prompt).usage.num_cached_tokens == 0
    running = Completion.join([first, *stream])
    assert running.usage.num_cached_tokens == 63
    old.assert_gave(running, prompt)


@pytest.mark.parametrize(
    ("num_steps", "num_tokens"), [(1, 0), (3, 2), (4, 3)], ids=["prefill", "decode", "last token"]
)
def test_a_cancel_releases_the_adapter(rig, client, samples, state_dir, num_steps, num_tokens):
    # Weights that no other name points at, so that only these requests hold their file.
    files = samples["large"].files
    config = files["adapter_config.json"].replace(b'"lora_alpha": 8', b'"lora_alpha": 9')
    added = client.add_adapter("doomed", (files | {"adapter_config.json": config}).items())
    last_step = worker_status(rig.address).num_steps + num_steps

    def send(request_id, adapter):
        return list(client.stream(PROMPT, adapter=adapter, request_id=request_id, **OPTIONS))

    def is_held():
        with Holds(state_dir / "adapters" / "holds").exclude(added.digest) as is_unheld:
            return not is_unheld

    with ThreadPoolExecutor(2) as threads, rig.hold(num_steps):
        running = threads.submit(send, "running", "doomed")
        wait_for(lambda: worker_status(rig.address).num_steps == last_step, "the steps")
        queued = threads.submit(send, "queued", "rslora")
        wait_for(lambda: cache_status(client).num_held == 2, "a request to wait for room")
        client.remove_adapter("doomed")
        assert is_held()
        for name, call, count in (("queued", queued, 0), ("running", running, num_tokens)):
            assert [client.cancel(name), client.cancel(name)] == [True, False]
            pieces = call.result(60)
            assert [p.finish_reason for p in pieces if p.finish_reason] == ["cancelled"]
            assert pieces[-1].usage.num_output_tokens == count
    wait_for(lambda: not is_held(), "the version to be released")
    samples["rslora"].assert_served_as(client, "rslora")


def test_a_slow_load_holds_up_nobody_and_outlasts_a_cancel(client, model, samples, state_dir):
    evict_all_but_large(client, samples)
    path = stored_file(state_dir, listed(client)["rslora"])
    data = path.read_bytes()
    path.unlink()
    os.mkfifo(path)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(client.generate, PROMPT, adapter="rslora", request_id="r", **OPTIONS)
        # This opens once the load has, which then waits for the bytes.
        with path.open("wb") as pipe:
            path.unlink()
            path.write_bytes(data)
            base_sample(model).assert_served_as(client, None)
            assert client.cancel("r")
            assert call.result(60).finish_reason == "cancelled"
            assert cache_status(client).num_held == 0
            pipe.write(data)
    evict_all_but_large(client, samples)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "cut short": lambda path: os.truncate(path, 20_000),
    "one bit changed": lambda path: path.write_bytes(
        path.read_bytes()[:-4] + bytes([path.read_bytes()[-4] ^ 1]) + path.read_bytes()[-3:]
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_stored_file_fails_only_its_own_requests(rig, client, samples, state_dir, damage):
    evict_all_but_large(client, samples)
    DAMAGE[damage](stored_file(state_dir, listed(client)["small-0"]))

    async def send():
        async with AsyncClient(rig.address) as own, own.multiplex() as multiplexer:
            names = ["small-0", "small-1", "small-0"]
            calls = (multiplexer.generate(PROMPT, adapter=name, **OPTIONS) for name in names)
            return await asyncio.gather(*calls, return_exceptions=True)

    first, healthy, second = asyncio.run(send())
    client.add_adapter("small-0", samples["small-0"].folder)
    samples["small-1"].assert_gave(healthy)
    for error in (first, second):
        assert (error.code, error.field) == (grpc.StatusCode.DATA_LOSS, "lora")
        assert "add it again" in error.message
        assert str(state_dir) not in error.message
    samples["small-0"].assert_served_as(client, "small-0")


def test_cold_adapters_are_served_through_endless_traffic_on_two(rig, client, samples):
    prompts = random_prompts([100] * 5, TINY["vocab_size"])

    async def run():
        async with AsyncClient(rig.address) as own, own.multiplex() as multiplexer:
            is_busy = asyncio.Barrier(5)

            async def keep_busy(name, max_tokens):
                for count in itertools.count():
                    await multiplexer.generate([5], adapter=name, max_tokens=max_tokens)
                    if not count:
                        await is_busy.wait()

            loops = [asyncio.create_task(keep_busy(n, m)) for n in SMALL[:2] for m in (7, 11)]
            async with asyncio.timeout(60):
                await is_busy.wait()
                pairs = zip(SMALL, prompts, strict=True)
                calls = (multiplexer.generate(p, adapter=name, **OPTIONS) for name, p in pairs)
                completions = await asyncio.gather(*calls)
            assert all(loop.cancel() for loop in loops), "the traffic ended"
            return completions

    for name, prompt, completion in zip(SMALL, prompts, asyncio.run(run()), strict=True):
        samples[name].assert_gave(completion, prompt)
    assert cache_status(client).device.num_adapters == 2


def test_preempted_requests_resume_on_their_own_adapters(rig, client, samples):
    requests = list(zip(SMALL[:3] * 4, random_prompts([14] * 12, TINY["vocab_size"]), strict=True))
    before = worker_status(rig.address).num_preemptions
    completions = generate_together(rig.address, requests, **OPTIONS | {"max_tokens": 36})
    assert worker_status(rig.address).num_preemptions > before
    for (name, prompt), completion in zip(requests, completions, strict=True):
        samples[name].assert_gave(completion, prompt)


def test_an_adapter_larger_than_the_pool_is_refused_at_registration(client, model, tmp_path):
    make_sample(tmp_path, model, r=24)
    with pytest.raises(LoraCacheFullException, match="the device cache has 5"):
        client.add_adapter("oversized", tmp_path)
    assert "oversized" not in listed(client)


def test_an_adapter_that_overflows_harms_no_other_request(rig, client, model, samples, tmp_path):
    weights = make_sample(tmp_path, model).folder / "adapter_model.safetensors"
    save_file({name: value * 1e25 for name, value in load_file(weights).items()}, weights)
    client.add_adapter("overflow", tmp_path)
    names = ["overflow", None, "small-0", *["overflow"] * NUM_BLOCKS]

    async def send():
        async with AsyncClient(rig.address) as own, own.multiplex() as multiplexer:
            calls = (multiplexer.generate(PROMPT, adapter=name, **OPTIONS) for name in names)
            return await asyncio.gather(*calls, return_exceptions=True)

    first, base, adapted, *rest = asyncio.run(send())
    assert all("overflowed" in error.message for error in (first, *rest))
    base_sample(model).assert_gave(base)
    samples["small-0"].assert_gave(adapted)

    # These get the blocks and the pages that are now full of NaN and huge values.
    base_sample(model).assert_served_as(client, None, tenant="after")
    samples["large"].assert_served_as(client, "large")

    # This one takes the whole pool, so any block that is cached afterwards is its own.
    with pytest.raises(OctavoError, match="overflowed"):
        client.generate([5] * (16 * NUM_BLOCKS - 1), adapter="overflow")
    wait_until_idle(rig.address)
    assert worker_status(rig.address).num_cached_blocks == 0
