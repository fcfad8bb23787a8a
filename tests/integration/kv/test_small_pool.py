"""Prefix reuse and admission when blocks are scarce, or their contents are bad."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import torch

from octavo import Client, OctavoError
from tests.support.checkpoints import tiny_model
from tests.support.neighbour import assert_same_output
from tests.support.rig import start_rig
from tests.support.serving import (
    generate_all,
    random_prompts,
    wait_for,
    wait_until_idle,
    worker_status,
)

NUM_BLOCKS = 24
STEP_TOKENS = 64
# Prompts are drawn from below these.
NAN_ID, INFINITE_ID = 318, 319
OPTIONS = {"max_tokens": 8, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    model, folder = tiny_model(tie_word_embeddings=False), tmp_path_factory.mktemp("poisoned")
    with torch.no_grad():
        model.model.embed_tokens.weight[NAN_ID] = torch.nan
        model.model.embed_tokens.weight[INFINITE_ID, 0] = torch.inf
        # A logit of 0 is never the largest of hundreds of random ones.
        model.lm_head.weight[NAN_ID:] = 0
    model.save_pretrained(folder)
    with start_rig(folder, kv_blocks=NUM_BLOCKS, max_batch_tokens=STEP_TOKENS) as rig:
        yield rig


@pytest.fixture
def client(rig):
    with Client(rig.address) as client:
        yield client
    wait_until_idle(rig.address)


def test_only_blocks_that_were_written_are_reused_after_a_cancel(rig, client):
    (prompt,) = random_prompts([350], NAN_ID, seed=1)
    num_steps = worker_status(rig.address).num_steps
    with ThreadPoolExecutor(1) as pool, rig.hold(after_steps=1):
        cut_short = pool.submit(client.generate, prompt, request_id="x", **OPTIONS)
        wait_for(lambda: worker_status(rig.address).num_steps > num_steps, "the first chunk")
        assert client.cancel("x")
        assert cut_short.result().token_ids == []
    wait_until_idle(rig.address)
    resent = client.generate(prompt, **OPTIONS)
    assert resent.usage.num_cached_tokens == STEP_TOKENS
    assert_same_output(resent, client.generate(prompt, tenant="cold", **OPTIONS))


def test_prefix_hits_that_evict_one_another_keep_to_the_step_budget(rig, client):
    prefixes = random_prompts([96, 96], NAN_ID, seed=2)
    tails = random_prompts([104] * 6, NAN_ID, seed=3)
    prompts = [prefixes[i % 2] + tail for i, tail in enumerate(tails)]
    for prefix in prefixes:
        client.generate(prefix, max_tokens=1)
    completions = generate_all(rig.address, prompts, **OPTIONS)
    assert completions[0].usage.num_cached_tokens == 96
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        assert_same_output(completion, client.generate(prompt, tenant=f"cold {index}", **OPTIONS))
    assert worker_status(rig.address).peak_step_tokens == STEP_TOKENS


@pytest.mark.parametrize("bad_id", [NAN_ID, INFINITE_ID])
@pytest.mark.parametrize("position", [20, 149], ids=["first chunk", "last token"])
def test_a_request_whose_logits_are_not_finite_fails_alone(rig, client, bad_id, position):
    *clean, bad = random_prompts([17, 40, 150], NAN_ID, seed=bad_id + position)
    bad[position] = bad_id
    expected = [client.generate(prompt, tenant="reference", **OPTIONS) for prompt in clean]

    with ThreadPoolExecutor(3) as pool:
        with rig.hold():
            *answers, failure = (pool.submit(client.generate, p, **OPTIONS) for p in (*clean, bad))
            wait_for(lambda: client.status().num_open_requests == 3, "all three to arrive")
        with pytest.raises(OctavoError, match="NaN") as caught:
            failure.result()
        assert caught.value.code == grpc.StatusCode.INTERNAL
        for answer, completion in zip(answers, expected, strict=True):
            assert_same_output(answer.result(), completion)


@pytest.mark.parametrize("position", [20, 100, 149])
def test_no_block_from_a_step_that_failed_is_reused(client, position):
    """Even those before the bad token: a masked weight of 0 times NaN is NaN."""
    (sound,) = random_prompts([150], NAN_ID, seed=position)
    with pytest.raises(OctavoError, match="NaN"):
        client.generate([*sound[:position], NAN_ID, *sound[position + 1 :]], **OPTIONS)
    completion = client.generate(sound, **OPTIONS)
    assert completion.usage.num_cached_tokens == position // STEP_TOKENS * STEP_TOKENS
    assert_same_output(completion, client.generate(sound, tenant="cold", **OPTIONS))


def test_blocks_that_held_nan_do_not_spoil_their_next_owners(rig, client):
    prompts = random_prompts([17, 3, 33], NAN_ID, seed=4)
    expected = generate_all(rig.address, prompts, tenant="before", **OPTIONS)
    # The blocks of a failed request are the next to be handed out.
    with pytest.raises(OctavoError, match="NaN"):
        client.generate([NAN_ID] * 2 * STEP_TOKENS)
    wait_until_idle(rig.address)
    after = generate_all(rig.address, prompts, tenant="after", **OPTIONS)
    for completion, before in zip(after, expected, strict=True):
        assert_same_output(completion, before)
