"""A server of two workers, which has two engine processes and two gateway processes."""

import asyncio
import json
import signal
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import grpc
import psutil
import pytest

from octavo import AsyncClient, Client, Completion, KvIndex
from octavo.bench.vocabulary import write_tokenizer
from octavo_api.v1.executor_pb2 import MultiplexRequest
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest
from tests.support.adapters import save_peft
from tests.support.checkpoints import save_tiny, tiny_model
from tests.support.fleets import SimulatedFleet
from tests.support.http import fetch, metric, sent
from tests.support.programs import OCTAVO, Program, child_services, has_ended, start_local_server
from tests.support.proxy import Proxy
from tests.support.serving import (
    SMALL_WINDOW,
    generate_all,
    random_prompts,
    wait_for,
    wait_until_idle,
)
from tests.support.usage import recorded

SHAPE = {"vocab_size": 1500, "eos_token_id": 1499, "max_position_embeddings": 8192}
ENGINE, GATEWAY = "scheduler_service.processes", "octavo.gateway"
MAX_HTTP_REQUESTS = 2
MAX_UNREAD_LOGITS_BYTES = 5 << 20
PROMPT = list(range(20, 60))
SAMPLED = {"adapter": "kept", "max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 7}
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}


def ban_a_token(token_ids, logits):
    logits[7] = float("-inf")


KINDS = [
    SAMPLED,
    SAMPLED | {"stop": "qqq"},
    SAMPLED | {"num_sequences": 2, "logprobs": True, "prompt_logprobs": True},
    SAMPLED | {"generation_logits": True, "context_logits": True},
    SAMPLED | {"max_tokens": 60, "logits_callback": ban_a_token},
    {"adapter": "kept", "max_tokens": 60, "ignore_eos": True, "beam_width": 2},
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), **SHAPE)
    write_tokenizer(folder, SHAPE["vocab_size"])
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    save_peft(adapter := tmp_path_factory.mktemp("adapter"), tiny_model(**SHAPE), 0)
    settings = {"workers": 2, "kv_blocks": 1024, "max_http_requests": MAX_HTTP_REQUESTS}
    settings |= {"served_model_name": ["tiny"], "add_adapter": [f"kept={adapter}"]}
    settings |= {"max_unread_logits_bytes": MAX_UNREAD_LOGITS_BYTES}
    with start_local_server(folder, **settings) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client
        wait_for(lambda: all(it.is_live for it in client.status().workers), "both workers")
        wait_until_idle(server.address)


@contextmanager
def only_gateway(server, index):
    """Pauses the other gateway process, so that this one accepts the block's connections."""
    other = child_services(server.gateway.process.pid, GATEWAY)[1 - index]
    other.suspend()
    try:
        yield
    finally:
        other.resume()


def test_a_server_of_one_worker_starts_no_further_process(chat_server):
    assert not child_services(chat_server.scheduler.process.pid, ENGINE)
    assert not child_services(chat_server.gateway.process.pid, GATEWAY)


def test_every_kind_of_request_goes_on_when_the_engine_processes_die(server, client):
    def signal_workers(number):
        for worker in server.workers:
            worker.process.send_signal(number)

    async def run(victims):
        begun = [asyncio.Event() for _ in range(len(KINDS) + 1)]

        async def follow(sender, options, has_begun):
            pieces = []
            async for piece in sender.stream(PROMPT, **options):
                pieces.append(piece)
                if len(pieces) == 2:
                    has_begun.set()
            return Completion.join(pieces)

        async with AsyncClient(server.address) as own, own.multiplex() as shared:
            senders = [(shared, options) for options in KINDS] + [(own, SAMPLED)]
            calls = [follow(*pair, event) for pair, event in zip(senders, begun, strict=True)]
            tasks = list(map(asyncio.create_task, [*calls, own.generate(PROMPT, **SAMPLED)]))
            # The workers run in short turns, so that a request seldom ends before all have begun.
            while victims and not all(event.is_set() for event in begun):
                signal_workers(signal.SIGCONT)
                time.sleep(0.01)
                signal_workers(signal.SIGSTOP)
                await asyncio.sleep(0.05)
            are_open = not any(task.done() for task in tasks)
            for victim in victims if are_open else ():
                victim.kill()
            signal_workers(signal.SIGCONT)
            answers = await asyncio.gather(*tasks)
            rounds.append(answers)
            return answers if are_open else None

    def counted():
        rows = client.usage()
        return sum(it.num_requests for it in rows), sum(it.num_output_tokens for it in rows)

    engines = child_services(server.scheduler.process.pid, ENGINE)
    assert len(engines) == 2
    rounds, before = [], counted()
    expected = asyncio.run(run([]))
    answers = wait_for(lambda: asyncio.run(run(engines)), "all to be open at once", 300)
    for ours, theirs in zip(answers, expected, strict=True):
        for one, other in zip(ours.sequences, theirs.sequences, strict=True):
            assert (one.token_ids, one.text) == (other.token_ids, other.text)
            assert one.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        assert ours.usage.num_output_tokens == theirs.usage.num_output_tokens
        assert ours.prompt_logprobs == pytest.approx(theirs.prompt_logprobs, abs=1e-3)
        if theirs.generation_logits is not None:
            assert ours.generation_logits == pytest.approx(theirs.generation_logits, abs=1e-3)
            assert ours.context_logits == pytest.approx(theirs.context_logits, abs=1e-3)
    assert not any(engine.is_running() for engine in engines)
    num_tokens = [answer.usage.num_output_tokens for answers in rounds for answer in answers]
    assert counted() == (before[0] + len(num_tokens), before[1] + sum(num_tokens))


def test_a_request_is_cancelled_by_its_id_and_counts_what_it_was_sent(client):
    stream = client.stream(PROMPT, ignore_eos=True, request_id="long", tenant="cancelled")
    pieces = [next(stream)]
    assert client.cancel("long", tenant="cancelled")
    answer = Completion.join([*pieces, *stream])
    assert answer.finish_reason == "cancelled"
    (row,) = (row for row in client.usage() if row.tenant == "cancelled")
    assert (row.num_requests, row.num_output_tokens) == (1, len(answer.token_ids))


@pytest.mark.parametrize("is_multiplexed", [False, True])
def test_logits_that_wait_in_the_main_process_count_as_unread(server, client, is_multiplexed):
    # An engine has room for one such request's logits, and not for two.
    request = GenerateRequest(max_tokens=1, output={"context_logits": True})
    request.prompt.token_ids.ids.extend(range(500))

    def start(stub):
        if is_multiplexed:
            return stub.Multiplex(iter([MultiplexRequest(starts=[{"request": request}])]))
        return stub.GenerateStream(request)

    def is_refused(call):
        try:
            text = "".join(
                it.error.message for part in call for it in getattr(part, "responses", ())
            )
        except grpc.RpcError as error:
            text = error.details()
        assert not text or "max_unread_logits_bytes" in text
        return bool(text)

    def has_run(num_steps):
        workers = client.status().workers
        is_idle = not any(it.num_running for it in workers)
        return is_idle and sum(it.num_steps for it in workers) > num_steps

    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stub, calls = ExecutorStub(channel), []
        for _ in range(3):
            num_steps = sum(it.num_steps for it in client.status().workers)
            calls.append(start(stub))
            wait_for(partial(has_run, num_steps), "its prefill")
        assert any(map(is_refused, calls[1:]))
        for call in calls:
            call.cancel()
        wait_until_idle(server.address)
        assert not any(is_refused(start(stub)) for _ in range(3))


def test_a_prefill_and_its_decode_count_as_one_request(client):
    options = {"max_tokens": 5, "ignore_eos": True, "tenant": "phases"}
    params = client.generate(PROMPT, request_type="context_only", **options).context_phase_params
    client.generate(PROMPT, request_type="generation_only", context_phase_params=params, **options)
    assert recorded(client, "phases") == (1, len(PROMPT), 0, 5)


def test_the_caches_and_figures_of_both_engines_are_one_servers(server, client):
    client.reset_prefix_cache()
    last_step = max((it.iteration for it in client.stats()), default=0)
    num_first_tokens = metric(server.url, "octavo_first_token_seconds_count")
    prompts, index = random_prompts([64] * 8, 1000), KvIndex()
    with closing(client.kv_events()) as batches:
        while len(index.workers) < 2:
            index.apply(next(batches))
        pinned = generate_all(server.address, prompts, max_tokens=1, pin_ms=60_000)
        while sum(len(cache.blocks) for cache in index.workers.values()) < 8 * 4:
            index.apply(next(batches))
    workers = client.status().workers
    assert [len(index.workers[it.address].blocks) for it in workers] == [
        it.num_cached_blocks for it in workers
    ]
    assert {it.worker for it in client.stats(last_step)} == {it.address for it in workers}
    assert metric(server.url, "octavo_first_token_seconds_count") == num_first_tokens + 8
    assert all(client.unpin(answer.kv_cache.pin_id) for answer in pinned)
    assert not client.unpin(pinned[0].kv_cache.pin_id)
    assert all(client.generate(it, max_tokens=1).usage.num_cached_tokens >= 48 for it in prompts)
    client.reset_prefix_cache()
    assert [it.num_cached_blocks for it in client.status().workers] == [0, 0]


def test_gateway_processes_share_responses_and_metrics(server):
    body = {"model": "tiny", "input": "a", "max_output_tokens": 16}
    num_before = metric(server.url, "octavo_http_requests_total", route="/v1/responses")
    with only_gateway(server, 0):
        status, data = fetch(server.url, "/v1/responses", body)
    assert status == 200, data
    with only_gateway(server, 1):
        stored = fetch(server.url, f"/v1/responses/{json.loads(data)['id']}")[1]
        num_after = metric(server.url, "octavo_http_requests_total", route="/v1/responses")
    assert json.loads(stored) == json.loads(data)
    assert num_after == num_before + 1


def test_gateway_processes_share_a_limit_and_a_dead_one_is_replaced(server, client):
    brief = ENDLESS | {"max_tokens": 1}
    victim = child_services(server.gateway.process.pid, GATEWAY)[0]
    with ExitStack() as streams:
        with only_gateway(server, 0):
            for _ in range(MAX_HTTP_REQUESTS):
                connection = streams.enter_context(sent(server.url, "/v1/completions", ENDLESS))
                assert connection.getresponse().status == 200
        with only_gateway(server, 1):
            assert fetch(server.url, "/v1/completions", brief)[0] == 429
        victim.send_signal(signal.SIGKILL)
        wait_for(lambda: not victim.is_running(), "the process to be reaped")
        assert fetch(server.url, "/v1/completions", brief)[0] == 200
    wait_for(lambda: len(child_services(server.gateway.process.pid, GATEWAY)) == 2, "another")


def test_draining_finishes_the_streams_and_leaves_no_process(server):
    services = (server.scheduler.process.pid, server.gateway.process.pid)
    children = [it for pid in services for it in psutil.Process(pid).children(recursive=True)]
    with sent(server.url, "/v1/completions", ENDLESS | {"max_tokens": 200}) as connection:
        response = connection.getresponse()
        server.drain()
        assert b'"length"' in response.read()
    assert [it.process.returncode for it in (server.scheduler, server.gateway)] == [0, 0]
    wait_for(lambda: all(map(has_ended, children)), "every child to end")


def test_a_gateway_spreads_requests_over_the_schedulers_behind_one_address(tmp_path):
    with SimulatedFleet(tmp_path) as fleet:
        workers = [fleet.add_worker() for _ in range(2)]
        # With round-robin, a scheduler that has a worker relays nothing.
        schedulers = [fleet.add_scheduler(routing="round-robin") for _ in workers]
        wait_for(lambda: [len(it.held()) for it in schedulers] == [1, 1], "an even split")
        balancer = fleet.enter_context(Proxy(schedulers[0].address))
        flags = ("--server", balancer.address, "--http-port", 0, "--spread-requests")
        gateway = fleet.enter_context(Program(*OCTAVO, "gateway", *flags))
        url, body = (
            gateway.wait_until_ready(),
            {"model": "simulated", "prompt": [5], "max_tokens": 2},
        )

        def has_reached(reached):
            assert fetch(url, "/v1/completions", body)[0] == 200
            return [bool(it.num_tokens) for it in workers].count(True) == reached

        wait_for(lambda: "sending requests to" in gateway.output, "the first scheduler")
        assert has_reached(1)
        balancer.target = schedulers[1].address
        wait_for(lambda: has_reached(2), "requests at both schedulers")
