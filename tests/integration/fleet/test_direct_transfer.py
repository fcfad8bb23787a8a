"""KV moves from one worker's device pools straight to another's. On a CPU, that takes NIXL."""

import time
from importlib.util import find_spec

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.disaggregation import ROLES, SAMPLED, assert_same, growth, new_prompt, start_pair
from tests.support.families import qwen3_next
from tests.support.fleets import SimulatedFleet
from tests.support.programs import start_worker
from tests.support.serving import generate_all, wait_for

pytestmark = pytest.mark.skipif(not find_spec("nixl"), reason="needs the nixl extra")

FLAGS = ("--device", "cpu", "--kv-transport", "nixl", "--kv-blocks", 128, "--no-adapters")


@pytest.fixture(scope="module", autouse=True)
def loopback_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UCX_NET_DEVICES", "lo")
        yield


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The model has KV and recurrent state, and only the generation worker splits them."""
    folder = tmp_path_factory.mktemp("model")
    qwen3_next().save_pretrained(folder)
    flags = (*FLAGS, "--kv-host-bytes", 16 << 20)
    with start_pair(folder, *flags, own=((), ("--tp", 2))) as pair:
        yield pair


def test_kv_and_state_reach_a_worker_of_other_ranks_without_a_host_pool(pair):
    prompts = [new_prompt(length) for length in (44, 108, 300)]
    with growth(pair, "generation") as generation:
        results = generate_all(pair.address, prompts, **SAMPLED)
        # Each has 12 tokens after its last full block, which is where its snapshot is.
        assert generation("num_step_tokens") == len(prompts) * (12 + SAMPLED["max_tokens"] - 1)
        assert generation("num_failed_transfers") == 0
    for role in ROLES:
        cache = pair.status(role).kv_cache
        assert (cache.offloaded_blocks, cache.onboarded_blocks, cache.pinned_blocks) == (0, 0, 0)
    for prompt, result in zip(prompts, results, strict=True):
        assert_same(result, pair.ordinary(prompt, **SAMPLED))


def test_a_source_that_is_leased_anew_is_read_anew(pair):
    pair.proxies["context"].max_bytes = 1
    prompt = new_prompt()
    assert_same(pair.client.generate(prompt, **SAMPLED), pair.ordinary(prompt, **SAMPLED))
    pair.settle()
    prompt = new_prompt()
    with growth(pair, "generation") as generation:
        result = pair.client.generate(prompt, **SAMPLED)
        assert generation("transfer_bytes") > 0
        assert generation("num_failed_transfers") == 0
    assert_same(result, pair.ordinary(prompt, **SAMPLED))


@pytest.fixture(scope="module")
def peers(tmp_path_factory):
    """Two schedulers with a worker each. Neither relays, because it takes its own in turn."""
    model = save_tiny(tmp_path_factory.mktemp("model"))
    with SimulatedFleet(tmp_path_factory.mktemp("fleet")) as fleet:
        flags = (*FLAGS, "--kv-host-bytes", 2 << 20, "--redis", fleet.redis.url)
        for _ in range(2):
            fleet.enter_context(start_worker(model, *flags))
        both = [fleet.add_scheduler(routing="round-robin", kv_fetch_min_tokens=64) for _ in "ab"]
        wait_for(lambda: all(len(it.held()) == 1 for it in both), "a worker for each", 120)
        for scheduler in both:
            scheduler.wait_for_peer_workers(1)
        yield [scheduler.client for scheduler in both]


def test_a_peers_long_prefix_is_fetched_and_a_short_one_is_computed(peers):
    first, second = peers
    prompts = [new_prompt(60), new_prompt(200)]
    expected = [first.generate(prompt, **SAMPLED) for prompt in prompts]
    time.sleep(3)  # A peer's KV events lag by up to a second.
    for prompt, its, num_cached in zip(prompts, expected, (0, 192), strict=True):
        result = second.generate(prompt, **SAMPLED)
        assert_same(result, its)
        assert result.usage.num_cached_tokens // 16 * 16 == num_cached
    assert second.generate(prompts[1], tenant="other", **SAMPLED).usage.num_cached_tokens == 0


def test_a_hold_is_claimed_through_another_scheduler(peers):
    first, second = peers
    prompt = new_prompt(60)
    params = first.generate(prompt, request_type="context_only", **SAMPLED).context_phase_params
    options = SAMPLED | {"request_type": "generation_only", "context_phase_params": params}
    assert second.generate(prompt, tenant="other", **options).usage.num_cached_tokens == 0
    result = second.generate(prompt, **options)
    assert result.usage.num_cached_tokens == 48
    assert_same(result, first.generate(prompt, cache_salt="new", **SAMPLED))

    def is_kept():
        return any(w.num_held_blocks or w.kv_cache.used_num_blocks for w in first.status().workers)

    wait_for(lambda: not is_kept(), "the hold and the loan to end", 10)
