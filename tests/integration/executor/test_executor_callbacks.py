"""Logits edited in the caller's process, through the Executor and the Multiplexer."""

import asyncio
import threading

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo import (
    AsyncClient,
    Executor,
    ExecutorConfig,
    FinishReason,
    OctavoError,
    Request,
    SamplingConfig,
)
from tests.support.serving import wait_until_idle

PROMPT = [11, 12, 13]
COUNTED = [*PROMPT, 14, 15, 16, 17]


def count_up(request_id, logits, token_ids, stream, client_id):
    logits[...] = -torch.inf
    logits[0, 0, token_ids[0][-1] + (client_id or 1)] = 0


def connect(server, batched=None, max_queue_size=None, **named):
    config = ExecutorConfig(
        logits_post_processor_map=named,
        logits_post_processor_batched=batched,
        max_queue_size=max_queue_size,
    )
    return Executor.connect(server.address, config)


def request(name, **options):
    return Request(PROMPT, 4, logits_post_processor_name=name, **options)


def tokens(responses):
    (response,) = responses
    return response.result.output_token_ids[0]


def test_a_post_processor_sees_the_models_logits_and_forces_tokens(plain_server, plain_model):
    calls = []

    def record(request_id, logits, token_ids, stream, client_id):
        calls.append((request_id, logits.clone(), token_ids, stream, client_id))
        count_up(request_id, logits, token_ids, stream, client_id)

    with connect(plain_server, record=record) as executor:
        request_id = executor.enqueue_request(request("record", client_id=10))
        forced = tokens(executor.await_responses(request_id))
    assert forced == [*PROMPT, 23, 33, 43, 53]
    expected = AutoModelForCausalLM.from_pretrained(plain_model)(torch.tensor([forced])).logits
    for length, (seen_id, logits, *rest) in zip(range(3, 7), calls, strict=True):
        assert (seen_id, rest) == (request_id, [[forced[:length]], None, 10])
        torch.testing.assert_close(logits, expected[:, length - 1 : length], atol=1e-3, rtol=0)


def test_one_without_a_client_id_edits_each_beam(plain_server):
    def keep_even(request_id, logits, token_ids, stream):
        logits[..., 1::2] = -torch.inf

    with connect(plain_server, even=keep_even) as executor:
        request_id = executor.enqueue_request(request("even", sampling_config=SamplingConfig(3)))
        (response,) = executor.await_responses(request_id)
    outputs = response.result.output_ids[:, len(PROMPT) :]
    assert outputs.shape == (3, 4) and not (outputs % 2).any()


def test_the_batched_post_processor_gets_lists(plain_server):
    sizes = []

    def batched(ids, logits, token_ids, stream, client_ids):
        sizes.append(len(ids))
        for *arguments, client_id in zip(ids, logits, token_ids, client_ids, strict=True):
            count_up(*arguments, stream, client_id)

    with connect(plain_server, batched) as executor:
        name = Request.BATCHED_POST_PROCESSOR_NAME
        ids = executor.enqueue_requests([request(name, client_id=step) for step in range(1, 9)])
        for step, responses in enumerate(executor.await_responses(ids), 1):
            assert tokens(responses)[2:] == list(range(13, 13 + 5 * step, step))
    assert sum(sizes) == 32 and max(sizes) > 1


def test_a_stuck_or_failing_post_processor_affects_only_its_request(plain_server):
    entered, released = threading.Event(), threading.Event()

    def stuck(*arguments):
        entered.set()
        released.wait(60)
        count_up(*arguments)

    def failing(*arguments):
        raise KeyError("no such rule")

    with connect(plain_server, stuck=stuck, failing=failing, count=count_up) as executor:
        waiting, cancelled = executor.enqueue_requests([request("stuck"), request("stuck")])
        assert entered.wait(60)
        ids = executor.enqueue_requests([request("failing"), request("count")])
        (failed,), counted = executor.await_responses(ids)
        assert "no such rule" in failed.error_msg and tokens(counted) == COUNTED
        executor.cancel_request(cancelled)
        (response,) = executor.await_responses(cancelled)
        assert response.result.finish_reasons == [FinishReason.CANCELLED]
        assert executor.get_num_responses_ready() == 0
        released.set()
        assert tokens(executor.await_responses(waiting)) == COUNTED
    wait_until_idle(plain_server.address)


@pytest.mark.parametrize(
    ("requests", "field"),
    [
        ([request(None), request("unknown")], "logits_post_processor_name"),
        ([request("batched")], "logits_post_processor_name"),
        ([request(None)] * 3, "max_queue_size"),
    ],
)
def test_a_refused_batch_enqueues_nothing(plain_server, requests, field):
    with connect(plain_server, max_queue_size=2) as executor:
        with pytest.raises(RuntimeError, match=field):
            executor.enqueue_requests(requests)
        for expected_ids in ([1, 2], [3, 4]):
            assert executor.enqueue_requests([request(None)] * 2) == expected_ids
            executor.await_responses(expected_ids)


def test_the_multiplexer_takes_plain_and_async_callbacks(plain_server):
    def plain(token_ids, logits):
        logits[:] = -np.inf
        logits[token_ids[-1] + 1] = 0

    async def awaiting(token_ids, logits):
        await asyncio.sleep(0)
        plain(token_ids, logits)

    def failing(token_ids, logits):
        raise ValueError("no such rule")

    async def run():
        async with AsyncClient(plain_server.address) as client, client.multiplex() as stream:
            calls = [
                stream.generate(PROMPT, max_tokens=4, logits_callback=callback)
                for callback in (plain, awaiting, failing)
            ]
            return await asyncio.gather(*calls, return_exceptions=True)

    *completions, error = asyncio.run(run())
    assert [PROMPT + completion.token_ids for completion in completions] == [COUNTED] * 2
    assert isinstance(error, OctavoError) and "no such rule" in error.message
