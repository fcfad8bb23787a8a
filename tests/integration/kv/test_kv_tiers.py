"""The host pool and the connector, through real processes."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from octavo import Client, LocalServer
from octavo.bench.suite import run_suite
from octavo.bench.workloads import Workload
from octavo_api.runtime.process import environment
from tests.support.checkpoints import save_tiny, tiny_model
from tests.support.parity import assert_greedy_match
from tests.support.programs import Program, start_local_server, start_scheduler
from tests.support.serving import (
    generate_all,
    random_prompts,
    wait_for,
    wait_until_idle,
    worker_status,
)

BLOCK_BYTES = 8192
POOLS = {"kv_blocks": 24, "kv_host_bytes": 256 * BLOCK_BYTES}
OPTIONS = {"max_tokens": 12, "ignore_eos": True, "logprobs": True}
# A prompt has 9 full blocks, and with its output 10.
PROMPT_TOKENS, FULL_TOKENS = 150, 144
PUBLIC_IDS = list(range(100, 140))
# The real worker, except that its copies wait while a file exists.
GATED_WORKER = """
import os, sys, time
from gpu_worker.kv import copiers
from gpu_worker.service.server import serve
from octavo_api.runtime.process import run_service

def gated(copies, copy=copiers._copy_on_host):
    while os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    return copy(copies)

copiers._copy_on_host = gated
run_service("gpu_worker", "worker", serve)
"""

_seeds = itertools.count()


def new_prompt(length=PROMPT_TOKENS):
    return random_prompts([length], 320, next(_seeds))[0]


def stats(client):
    return client.status().workers[0].kv_cache


@contextmanager
def counting(client):
    """Yields what the totals rose by, once the block ends."""
    rise, before = SimpleNamespace(), stats(client)
    yield rise
    after = stats(client)
    for name in ("offloaded", "onboarded", "loaded"):
        setattr(rise, name, getattr(after, f"{name}_blocks") - getattr(before, f"{name}_blocks"))


def flush_device(client):
    """Overwrites every block of the device's pool."""
    client.generate(new_prompt(POOLS["kv_blocks"] * 16 - 1), max_tokens=1)


def generate_and_save(client, prompt, **options):
    completion = client.generate(prompt, **OPTIONS | options)
    wait_for(lambda: (now := stats(client)).saved_blocks == now.offloaded_blocks, "the saves")
    return completion


def assert_same(completion, cold):
    assert completion.token_ids == cold.token_ids
    assert completion.logprobs == pytest.approx(cold.logprobs, abs=1e-4)


@pytest.fixture(scope="module")
def reference():
    return tiny_model()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def host_server(model, tmp_path_factory):
    gate = tmp_path_factory.mktemp("controls") / "gate"
    values = {"model": str(model), "device": "cpu", "port": 0, **POOLS}
    launch = environment(values, is_supervised=False)
    with (
        Program(sys.executable, "-P", "-c", GATED_WORKER, str(gate), **launch) as worker,
        start_scheduler(worker.wait_until_ready()) as scheduler,
    ):
        yield SimpleNamespace(address=scheduler.wait_until_ready(), gate=gate)


@pytest.fixture
def client(host_server):
    with Client(host_server.address) as client:
        client.reset_prefix_cache()
        yield client
    wait_until_idle(host_server.address)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def store_client(model, store, tmp_path_factory):
    public = tmp_path_factory.mktemp("public") / "prefix.json"
    public.write_text(json.dumps(PUBLIC_IDS))
    settings = {"kv_store_dir": str(store), "public_prefix": [str(public)]}
    with (
        start_local_server(model, **settings, **POOLS) as server,
        Client(server.address) as client,
    ):
        yield client


def test_output_is_the_same_from_the_device_and_the_host(client, reference):
    prompt = new_prompt()
    cold = client.generate(prompt, **OPTIONS)
    assert cold.usage.num_cached_tokens == 0
    assert_greedy_match(reference, prompt, cold)

    with counting(client) as rise:
        reused = client.generate(prompt, **OPTIONS)
    assert reused.usage.num_cached_tokens >= FULL_TOKENS and not rise.onboarded
    assert_same(reused, cold)

    branch = prompt[:70] + new_prompt(30)
    partly = client.generate(branch, **OPTIONS)
    assert partly.usage.num_cached_tokens == 70
    assert_greedy_match(reference, branch, partly)

    flush_device(client)
    with counting(client) as rise:
        onboarded = client.generate(prompt, **OPTIONS)
    assert (onboarded.usage.num_cached_tokens, rise.onboarded) == (FULL_TOKENS, 9)
    assert stats(client).onboard_seconds > 0
    assert_same(onboarded, cold)

    flush_device(client)
    next_turn = prompt + cold.token_ids + new_prompt(5)
    with counting(client) as rise:
        answer = client.generate(next_turn, **OPTIONS)
    assert (answer.usage.num_cached_tokens, rise.onboarded) == (160, 10)
    assert_greedy_match(reference, next_turn, answer)


def test_output_is_the_same_while_many_requests_swap(host_server, client, reference):
    prompts = [new_prompt(length) for length in range(40, 160, 10)]
    with counting(client) as rise:
        for _ in range(3):
            completions = generate_all(host_server.address, prompts, **OPTIONS)
            for prompt, completion in zip(prompts, completions, strict=True):
                assert_greedy_match(reference, prompt, completion)
                prompt += completion.token_ids + new_prompt(3)
    assert rise.onboarded > 2 * POOLS["kv_blocks"]


def test_low_priority_is_not_offloaded(client):
    prompt = new_prompt()
    low = {"retention_ranges": [(64, None, 29, 0)], "decode_retention": (29, 0)}
    with counting(client) as rise:
        client.generate(prompt, **OPTIONS, **low)
        client.generate(new_prompt(383), max_tokens=1, retention_ranges=[(0, None, 0, 0)])
    assert rise.offloaded == stats(client).cached_host_blocks == 4
    assert client.generate(prompt, **OPTIONS).usage.num_cached_tokens == 64


def test_a_cancel_during_onboarding_leaks_nothing(host_server, client, reference):
    prompt, other = new_prompt(), new_prompt(360)
    cold = client.generate(prompt, **OPTIONS)
    flush_device(client)
    before = stats(client).onboarded_blocks
    with ThreadPoolExecutor() as threads:
        host_server.gate.touch()
        try:
            doomed = threads.submit(client.generate, prompt, request_id="doomed", **OPTIONS)
            wait_for(lambda: stats(client).onboarded_blocks > before, "the onboarding")
            assert client.cancel("doomed")
            assert (doomed.result().finish_reason, doomed.result().token_ids) == ("cancelled", [])
            # It needs the blocks that the copies have yet to write.
            heir = threads.submit(client.generate, other, **OPTIONS)
            wait_for(lambda: client.status().num_open_requests, "the next request")
        finally:
            host_server.gate.unlink()
    assert_greedy_match(reference, other, heir.result())
    wait_until_idle(host_server.address)
    again = client.generate(prompt, **OPTIONS)
    assert again.usage.num_cached_tokens == FULL_TOKENS
    assert_same(again, cold)


@pytest.mark.parametrize("tier", ["device", "host", "store"])
def test_no_tier_shows_anothers_prompt(store_client, tier):
    client, prompt, owner = store_client, new_prompt(), {"tenant": "a", "cache_salt": "s"}
    generate_and_save(client, prompt, **owner)
    strangers = [{"tenant": "b", "cache_salt": "s"}, {"tenant": "a"}, {"tenant": "as"}]
    for who in (*strangers, owner | {"cache_salt": "t"}, owner):
        if tier == "host":
            flush_device(client)
        elif tier == "store":
            client.reset_prefix_cache()
        with counting(client) as rise:
            # Two blocks, so that all fit on the device with the owner's.
            usage = generate_and_save(client, prompt[:33], max_tokens=1, **who).usage
        is_owner = who == owner
        assert usage.num_cached_tokens == 32 * is_owner
        assert rise.onboarded == 2 * (is_owner and tier != "device")
        assert rise.loaded == 2 * (is_owner and tier == "store")


@pytest.mark.parametrize("tier", ["device", "host", "store"])
def test_tenants_share_a_public_prefix_and_nothing_after_it(store_client, reference, tier):
    client, prompt = store_client, [*PUBLIC_IDS, *new_prompt(40)]
    cold = generate_and_save(client, prompt, tenant="a")
    if tier == "host":
        flush_device(client)
    elif tier == "store":
        client.reset_prefix_cache()
    other = generate_and_save(client, prompt, tenant="b", cache_salt="s")
    # The third block is only half public.
    assert other.usage.num_cached_tokens == 32
    assert_same(other, cold)
    assert_greedy_match(reference, prompt, other)
    parting = [*PUBLIC_IDS[:20], *new_prompt(40)]
    assert client.generate(parting, max_tokens=1, tenant="c").usage.num_cached_tokens == 16


def test_a_damaged_file_falls_back_to_computing(store_client, store, reference):
    client, prompt = store_client, new_prompt()
    generate_and_save(client, prompt[:65], max_tokens=1)
    sound = set(store.rglob("*.kv"))
    cold = generate_and_save(client, prompt)
    for path in set(store.rglob("*.kv")) - sound:
        path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    # The second time, the recomputed blocks have replaced the damaged ones.
    for num_blocks in (4, 9):
        client.reset_prefix_cache()
        with counting(client) as rise:
            again = generate_and_save(client, prompt)
        assert (again.usage.num_cached_tokens, rise.loaded) == (16 * num_blocks, num_blocks)
        assert_same(again, cold)
    assert_greedy_match(reference, prompt, again)


def test_the_store_serves_a_second_worker_and_a_restarted_one(
    store_client, store, model, reference
):
    def assert_loaded(client):
        with counting(client) as rise:
            loaded = client.generate(prompt, **OPTIONS)
        assert (loaded.usage.num_cached_tokens, rise.loaded, rise.onboarded) == (FULL_TOKENS, 9, 9)
        assert_same(loaded, cold)
        assert_greedy_match(reference, prompt, loaded)

    prompt, settings = new_prompt(), {"kv_store_dir": str(store), **POOLS}
    with start_local_server(model, **settings) as server, Client(server.address) as client:
        cold = generate_and_save(client, prompt)
        assert cold.usage.num_cached_tokens == 0
        assert_loaded(store_client)
    with start_local_server(model, **settings) as server, Client(server.address) as client:
        assert_loaded(client)


def test_the_turns_benchmark_uses_the_host_pool(host_server, client):
    workload = Workload("turns", [(64 + 8, 4)] * 12, num_later_turns=2, turn_tokens=8)
    (report,) = run_suite([workload], None, host_server.address, 1, {})
    assert report.num_prompt_tokens == 12 * (72 + 84 + 96)
    assert report.num_output_tokens == 12 * 3 * 4
    assert report.num_cached_tokens[0] >= 12 * (64 + 80)
    assert report.ratios == {"no host pool": report.rate / report.peer_rates["no host pool"]}
    assert report.onboarding["prefix_tokens"] == 64 and report.onboarding["bytes_per_second"] > 0


@pytest.mark.gpu
def test_offload_and_onboarding_under_load_change_no_answer(tmp_path):
    """In float32, with blocks of 1 MiB. The device holds a sixth of the conversations."""
    shape = {"num_hidden_layers": 8, "num_attention_heads": 16, "num_key_value_heads": 16}
    folder = save_tiny(tmp_path, head_dim=64, **shape)
    pools = {"kv_blocks": 256, "kv_host_bytes": 2 << 30, "max_batch_size": 32, "adapters": False}
    prompts = [new_prompt(400 + 3 * index) for index in range(48)]
    with LocalServer(folder, device="cuda", dtype="float32", **pools) as server:
        cold = generate_all(server.address, prompts, **OPTIONS)
        for _ in range(3):
            again = generate_all(server.address, prompts, **OPTIONS)
            for prompt, completion, expected in zip(prompts, again, cold, strict=True):
                assert completion.usage.num_cached_tokens >= len(prompt) - 16
                # Rounding may swap two tokens that tie, and the outputs then part ways.
                pairs = zip(completion.token_ids, expected.token_ids, strict=True)
                end = next((i + 1 for i, (a, b) in enumerate(pairs) if a != b), None)
                assert completion.logprobs[:end] == pytest.approx(expected.logprobs[:end], abs=1e-2)
        wait_until_idle(server.address)
        status = worker_status(server.address)
    assert status.kv_cache.onboarded_blocks > 3 * 1000
    assert status.memory.pinned_bytes >= pools["kv_host_bytes"]


def test_a_host_pool_grows_once_the_device_fills_and_then_serves_hits(model):
    settings = {"kv_blocks": POOLS["kv_blocks"], "kv_host_fraction": 0.001}
    with start_local_server(model, **settings) as server, Client(server.address) as client:
        assert stats(client).max_host_blocks == 0
        wait_for(lambda: flush_device(client) or stats(client).max_host_blocks, "the pool to grow")
        prompt = new_prompt()
        cold = client.generate(prompt, **OPTIONS)
        flush_device(client)
        with counting(client) as rise:
            warm = client.generate(prompt, **OPTIONS)
        assert (warm.usage.num_cached_tokens, rise.onboarded) == (FULL_TOKENS, 9)
        assert_same(warm, cold)
