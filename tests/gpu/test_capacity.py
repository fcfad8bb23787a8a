"""The 8B shape with default sizes, at the limits that it declares."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from octavo import Client, LocalServer
from octavo.bench.shapes import STANDARD_CONFIG
from tests.support.serving import (
    generate_all,
    random_prompts,
    wait_for,
    wait_until_idle,
    worker_status,
)

pytestmark = pytest.mark.gpu

VOCAB = STANDARD_CONFIG["vocab_size"]


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of GPU memory")
    folder = tmp_path_factory.mktemp("8b")
    (folder / "config.json").write_text(json.dumps(STANDARD_CONFIG))
    # Paced, the first requests would end before the last had started, and so leave room.
    with LocalServer(folder, device="cuda", random_weights=True, step_target_ms=0) as server:
        yield server.address


def test_a_full_pool_with_the_largest_steps_fits_in_memory(address):
    status = worker_status(address)
    # The prompts nearly fill the pool, and their outputs overfill it.
    length = (status.num_blocks // 256 - 8) * status.tokens_per_block
    options = {"max_tokens": 256, "ignore_eos": True, "top_k": 50, "top_p": 0.9}
    completions = generate_all(address, random_prompts([length] * 256, VOCAB), **options)
    assert [len(completion.token_ids) for completion in completions] == [256] * 256
    status = worker_status(address)
    assert status.peak_step_tokens == 8192
    assert status.num_preemptions > 0
    wait_until_idle(address)


def test_a_short_request_overtakes_a_128k_prompt(address):
    long, short = random_prompts([131_072 - 4, 20], VOCAB, seed=1)
    with Client(address) as client, ThreadPoolExecutor() as pool:
        assert client.model_info().max_model_len == 131_072
        slow = pool.submit(client.generate, long, max_tokens=4, ignore_eos=True)
        wait_for(lambda: worker_status(address).num_running, "the long prompt to start")
        assert len(client.generate(short, max_tokens=8, ignore_eos=True).token_ids) == 8
        assert not slow.done()
        assert len(slow.result().token_ids) == 4
