"""Requests that one scheduler passes to another. No client here resumes by itself."""

import asyncio
import signal

import grpc
import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from octavo import AsyncClient, Completion, OctavoError
from tests.support.fleets import SimulatedFleet, expected_tokens
from tests.support.programs import start_worker
from tests.support.served_adapters import OPTIONS, PROMPT, make_sample
from tests.support.serving import random_prompts, wait_for, wait_until_idle

SAMPLED = {"temperature": 1.0, "seed": 7, "ignore_eos": True}
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def pair(chat_model, tmp_path_factory):
    """A scheduler with no worker, and its peer with a real one."""
    with SimulatedFleet(tmp_path_factory.mktemp("relay")) as fleet:
        fleet.enter_context(
            start_worker(chat_model, "--redis", fleet.redis.url, "--kv-blocks", 512)
        )
        store = str(tmp_path_factory.mktemp("store"))
        both = [fleet.add_scheduler(state_dir=store) for _ in range(2)]
        front, holder = sorted(both, key=lambda scheduler: len(scheduler.held()))
        front.wait_for_peer_workers(1)
        # The two must do without it from here on.
        fleet.redis.stop()
        yield front, holder


@pytest.mark.parametrize(
    ("prompt", "options"),
    [
        (
            CHAT,
            {"logprobs": True, "top_logprobs": 2, "num_sequences": 3, "client_id": 4, **SAMPLED},
        ),
        ("Once upon", {"prompt_token_ids": True, "prompt_logprobs": True, "stop": "zzz"}),
        ("Once upon", {"beam_width": 3}),
        ("Once upon", {"generation_logits": True, "context_logits": True}),
    ],
)
def test_a_relayed_answer_is_the_peers_own(pair, prompt, options):
    front, holder = pair
    before = front.num_relayed()

    def ask(call, salt):
        return call(prompt, max_tokens=6, cache_salt=f"{salt}{options}", **options)

    expected = ask(holder.client.generate, "a")
    streamed = Completion.join(list(ask(front.client.stream, "b")))
    assert ask(front.client.generate, "c") == streamed == expected
    np.testing.assert_array_equal(streamed.generation_logits, expected.generation_logits)
    np.testing.assert_array_equal(streamed.context_logits, expected.context_logits)
    assert front.num_relayed() == before + 2


def test_an_adapter_registered_where_there_is_no_worker_is_served(pair, chat_model, tmp_path):
    front, holder = pair
    sample = make_sample(tmp_path, AutoModelForCausalLM.from_pretrained(chat_model), 0)
    front.client.add_adapter("tuned", sample.folder)
    relayed = front.client.generate(PROMPT, adapter="tuned", **OPTIONS)
    assert relayed.token_ids == holder.client.generate(PROMPT, adapter="tuned", **OPTIONS).token_ids
    assert relayed.logprobs != front.client.generate(PROMPT, **OPTIONS).logprobs


def test_unpinning_and_resets_reach_the_peers_workers(pair):
    front, holder = pair
    prompt, options = list(range(5, 60)), {"max_tokens": 1, "tenant": "a"}
    pin_id = holder.client.generate(prompt, pin_ms=60_000, **options).kv_cache.pin_id
    assert not front.client.unpin(pin_id, tenant="b")
    assert front.client.unpin(pin_id, tenant="a")
    assert not holder.client.unpin(pin_id, tenant="a")
    assert holder.client.generate(prompt, **options).usage.num_cached_tokens
    front.client.reset_prefix_cache()
    assert not holder.client.generate(prompt, **options).usage.num_cached_tokens


def test_callbacks_errors_and_endings_cross_a_relay(pair):
    front, holder = pair

    def force(token_ids, logits):
        logits[100 + len(token_ids)] = 1e6

    async def with_callback():
        async with AsyncClient(front.address) as client, client.multiplex() as multiplexer:
            return await multiplexer.generate([5], max_tokens=3, logits_callback=force)

    assert asyncio.run(with_callback()).token_ids == [101, 102, 103]
    with pytest.raises(OctavoError) as caught:
        front.client.generate("a", regex="(")
    assert (caught.value.code, caught.value.field) == (
        grpc.StatusCode.INVALID_ARGUMENT,
        "guide.regex",
    )
    assert front.client.generate([5], allotted_time_ms=50, **SAMPLED).finish_reason == "timed_out"

    pieces = front.client.stream([5], request_id="mine", **SAMPLED)
    first = next(pieces)
    assert front.client.cancel("mine")
    whole = Completion.join([first, *pieces])
    assert (whole.finish_reason, whole.usage.num_output_tokens) == (
        "cancelled",
        len(whole.token_ids),
    )

    abandoned = front.client.stream([5], **SAMPLED)
    next(abandoned)
    abandoned.close()
    wait_until_idle(holder.address)


def test_a_request_follows_its_prefix_and_outlives_workers_and_peers(tmp_path):
    with SimulatedFleet(tmp_path) as fleet:
        workers = [fleet.add_worker(), fleet.add_worker()]
        front, peer = (
            fleet.add_scheduler(worker_address=[w.address], drain_seconds=0) for w in workers
        )
        front.wait_for_peer_workers(1)
        peer.wait_for_peer_workers(1)
        prompts = iter(random_prompts([512] * 500, 1000))

        def finds_the_peers_prefix():
            prompt = next(prompts)
            peer.client.generate(prompt, max_tokens=1)
            # The peer's events take a moment to come, which this stream gives them.
            front.client.generate([5], max_tokens=150)
            return front.client.generate([*prompt, 5], max_tokens=1).usage.num_cached_tokens == 512

        wait_for(finds_the_peers_prefix, "a prefix to be found at the peer")
        assert front.num_relayed() == 1

        pieces = front.client.stream([5, 6], max_tokens=8000, **SAMPLED)
        tokens = next(pieces).token_ids

        def read_until(condition):
            while not condition():
                tokens.extend(next(pieces).token_ids)
            count = len(tokens)
            while len(tokens) < count + 50:
                tokens.extend(next(pieces).token_ids)

        fleet.stop_worker(next(w for w in workers if w.address in front.held()))
        read_until(lambda: front.num_relayed() == 2)
        peer.program.process.send_signal(signal.SIGTERM)
        read_until(front.held)
        assert tokens == expected_tokens([5, 6], len(tokens), seed=7)
        pieces.close()
