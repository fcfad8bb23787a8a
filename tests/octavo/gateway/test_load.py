"""Many streams, too many streams, and clients that misbehave. No test is timed."""

import asyncio
from contextlib import ExitStack

import aiohttp
import openai
import psutil
import pytest

from octavo import Client
from octavo.openai_api.session import allow_more_files
from tests.support.http import events, fetch, metric, sent
from tests.support.scripted_chat import MAX_REQUESTS
from tests.support.serving import wait_for, wait_until_idle, worker_status

ROUTE = "/v1/completions"
ENDLESS = {"prompt": "Hi", "ignore_eos": True}
SMALL_BUFFER = 4096


def num_sequences(stage):
    worker = worker_status(stage.rig.address)
    return worker.num_running + worker.num_waiting


def memory(stage):
    return psutil.Process(stage.gateway.process.pid).memory_info().rss


def test_a_thousand_streams_at_once_complete_in_bounded_memory(stage):
    allow_more_files()
    body = ENDLESS | {"max_tokens": 32, "stream": True, "return_token_ids": True}
    before = memory(stage)

    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            with stage.rig.hold():
                posts = (session.post(stage.url + ROUTE, json=body) for _ in range(1000))
                responses = await asyncio.gather(*posts)
                assert num_sequences(stage) == 1000
                assert fetch(stage.url, "/health")[0] == 200
            return await asyncio.gather(*(response.read() for response in responses))

    for data in asyncio.run(run()):
        choices = [chunk["choices"][0] for chunk in events(data)]
        assert sum(len(choice["token_ids"]) for choice in choices) == 32
        assert choices[-1]["finish_reason"] == "length"
    assert memory(stage) - before < 64 << 20
    wait_until_idle(stage.rig.address)
    assert metric(stage.url, "octavo_http_open_requests") == 0


def test_five_times_the_capacity_is_refused_without_waiting_for_a_step(stage, strict_client):
    options = {"model": "actor", "prompt": "Hi", "max_tokens": 3, "stream": True}
    with stage.rig.hold():
        streams = [strict_client.completions.create(**options) for _ in range(MAX_REQUESTS)]
        for _ in range(4 * MAX_REQUESTS):
            with pytest.raises(openai.RateLimitError) as caught:
                strict_client.completions.create(**options)
            assert caught.value.response.headers["Retry-After"] == "1"
        assert fetch(stage.strict_url, "/v1/models")[0] == 200
    assert all(list(stream)[-1].choices[0].finish_reason for stream in streams)
    assert list(strict_client.completions.create(**options))


def test_health_follows_progress_and_a_quiet_stream_is_kept_alive(stage):
    url, body = stage.strict_url, ENDLESS | {"max_tokens": 2, "stream": True}
    with ExitStack() as stack:
        with stage.rig.hold():
            assert fetch(url, "/health")[0] == 200
            response = stack.enter_context(sent(url, ROUTE, body)).getresponse()
            assert response.readline() == b": keep-alive\n"
            wait_for(lambda: fetch(url, "/health")[0] == 503, "the stall to show")
            assert fetch(url, "/health/live")[0] == 200
        assert events(response.read().lstrip())[-1]["choices"][0]["finish_reason"] == "length"
    wait_until_idle(stage.rig.address)
    assert fetch(url, "/health")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_socket_stops_every_sequence(stage, stream):
    body = ENDLESS | {"max_tokens": 2000, "n": 3, "stream": stream}
    with stage.rig.hold(after_steps=5), Client(stage.rig.address) as client:
        before = worker_status(stage.rig.address).num_steps
        with sent(stage.url, ROUTE, body):
            wait_for(lambda: worker_status(stage.rig.address).num_steps == before + 5, "5 steps")
            assert num_sequences(stage) == 3
        wait_for(lambda: not client.status().num_open_requests, "the request to close")
    wait_until_idle(stage.rig.address)
    # The two that were in flight.
    assert worker_status(stage.rig.address).num_steps <= before + 5 + 2


def test_a_paused_reader_loses_nothing_and_holds_up_no_other(stage):
    body = ENDLESS | {"max_tokens": 1000, "seed": 1, "logprobs": 1, "return_token_ids": True}
    # More than the sockets' buffers hold.
    heavy = body | {"n": 8, "logprobs": 20}
    before, streamed = memory(stage), {"stream": True}
    with (
        sent(stage.url, ROUTE, heavy | streamed, receive_bytes=SMALL_BUFFER),
        sent(stage.url, ROUTE, heavy | streamed, receive_bytes=SMALL_BUFFER) as paused,
    ):

        async def others():
            async def read():
                async with session.post(stage.url + ROUTE, json=body | streamed) as response:
                    return await response.read()

            async with aiohttp.ClientSession() as session:
                return await asyncio.gather(*(read() for _ in range(18)))

        answers = [events(data) for data in asyncio.run(others())]
        wait_until_idle(stage.rig.address)
        assert metric(stage.url, "octavo_http_open_requests") == 2
        assert memory(stage) - before < 64 << 20
        answers.append(events(paused.getresponse().read()))
    firsts = [[c["choices"][0] for c in own if not c["choices"][0]["index"]] for own in answers]
    ids = [[i for choice in own for i in choice["token_ids"]] for own in firsts]
    assert len(ids[0]) == 1000 and ids == [ids[0]] * 19
    assert sum(len(choice["logprobs"]["token_logprobs"]) for choice in firsts[-1]) == 1000
    wait_for(lambda: not metric(stage.url, "octavo_http_open_requests"), "both to close")


def test_a_stalled_reader_is_dropped_and_its_blocks_are_freed(stage):
    body = ENDLESS | {"max_tokens": 2000, "n": 32, "logprobs": 20, "stream": True}
    url, name = stage.strict_url, "octavo_http_requests_total"
    before = metric(url, name, status="408")
    with stage.rig.hold(after_steps=400), sent(url, ROUTE, body, receive_bytes=SMALL_BUFFER):
        wait_for(lambda: metric(url, name, status="408") > before, "the reader to be dropped")
        wait_for(lambda: not metric(url, "octavo_open_requests"), "its request to close")
    wait_until_idle(stage.rig.address)


def test_a_lower_priority_number_goes_first(stage):
    """The first fills two steps, so the others queue behind it. Only one gets the third step."""
    with ExitStack() as stack:
        with stage.rig.hold(after_steps=3):
            with stage.rig.hold():
                waiting = []
                for letter, length, priority in (("a", 1024, 0), ("b", 512, 5), ("c", 512, -5)):
                    body = {"prompt": letter * length, "max_tokens": 1, "priority": priority}
                    waiting.append(stack.enter_context(sent(stage.url, ROUTE, body)))
                    # A request is open before it is tokenised, and can be overtaken until then.
                    wait_for(lambda: num_sequences(stage) == len(waiting), "it to queue")
            assert waiting[2].getresponse().status == 200
            assert num_sequences(stage) == 1
        assert waiting[1].getresponse().status == 200
    wait_until_idle(stage.rig.address)
