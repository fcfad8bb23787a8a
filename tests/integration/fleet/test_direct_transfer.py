"""KV moves from one worker's device pools straight to another's. On a CPU, that takes NIXL."""

from importlib.util import find_spec

import pytest

from tests.support.disaggregation import ROLES, SAMPLED, assert_same, growth, new_prompt, start_pair
from tests.support.families import qwen3_next
from tests.support.serving import generate_all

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
