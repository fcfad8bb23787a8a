"""What may wait in the queue, and for how long."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from octavo import AsyncClient, Client, OctavoError
from octavo.client.request import build_request
from octavo_api.v1.executor_pb2 import ERROR_REASON_CONTEXT_LENGTH_EXCEEDED
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.wire.open_bytes import open_bytes
from tests.support.rig import start_rig
from tests.support.serving import random_prompts, wait_for, wait_until_idle

CONTEXT = 8 * 16
MAX_OPEN_REQUESTS = 4
MAX_OPEN_BYTES = 1000
SHORT = {"max_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def rig(plain_model):
    flags = ("--max-open-requests", MAX_OPEN_REQUESTS, "--max-open-bytes", MAX_OPEN_BYTES)
    with start_rig(plain_model, *flags, kv_blocks=8) as rig:
        yield rig


@pytest.fixture
def client(rig):
    with Client(rig.address) as client:
        yield client
    wait_until_idle(rig.address)


def wait_until_open(client, count):
    wait_for(lambda: client.status().num_open_requests == count, f"{count} open requests")


def test_the_context_limit_is_what_the_pool_holds(client):
    assert client.model_info().max_model_len == CONTEXT


@pytest.mark.parametrize(
    ("length", "max_tokens", "refused_field"),
    [
        (112, None, None),
        (113, None, None),
        (127, 1, None),
        (20, 108, None),
        (128, None, "prompt"),
        (129, None, "prompt"),
        (20, 109, "max_tokens"),
        (20, 500, "max_tokens"),
    ],
)
def test_a_request_at_the_edge_of_the_pool_finishes_or_is_refused(
    rig, length, max_tokens, refused_field
):
    (prompt,) = random_prompts([length], 320, seed=length)

    async def run():
        async with AsyncClient(rig.address) as client, client.multiplex() as multiplexer:
            large = multiplexer.generate(prompt, max_tokens=max_tokens, ignore_eos=True)
            short = multiplexer.generate([5], **SHORT)
            return await asyncio.wait_for(asyncio.gather(large, short, return_exceptions=True), 60)

    large, short = asyncio.run(run())
    assert len(short.token_ids) == 2
    if refused_field:
        assert (large.code, large.field) == (grpc.StatusCode.INVALID_ARGUMENT, refused_field)
        assert f"limit of {CONTEXT}" in large.message
        assert large.reason == ERROR_REASON_CONTEXT_LENGTH_EXCEEDED
    else:
        assert len(large.token_ids) == CONTEXT - length
    wait_until_idle(rig.address)


@pytest.mark.parametrize(
    ("limit", "num_admitted", "padding"),
    [
        (f"max_open_requests is {MAX_OPEN_REQUESTS}", MAX_OPEN_REQUESTS, []),
        (f"max_open_bytes is {MAX_OPEN_BYTES}", 2, [0] * 400),
    ],
)
def test_a_full_server_refuses_more_until_it_has_room(rig, client, limit, num_admitted, padding):
    def generate():
        return client.generate([5], stop_token_ids=padding, **SHORT)

    expected = generate()
    with ThreadPoolExecutor(num_admitted) as pool:
        with rig.hold():
            admitted = [pool.submit(generate) for _ in range(num_admitted)]
            wait_until_open(client, num_admitted)
            with pytest.raises(OctavoError, match=limit) as caught:
                generate()
            assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert [answer.result() for answer in admitted] == [expected] * num_admitted
    assert generate() == expected


@pytest.mark.parametrize(
    "options", [{}, {"num_sequences": 16, "temperature": 1.0}], ids=["requests", "bytes"]
)
def test_a_tenant_that_fills_the_server_leaves_room_for_another(rig, client, options):
    prompt = [5] * 7
    size = open_bytes(
        build_request(prompt, SHORT | options, "greedy"), options.get("num_sequences", 1)
    )
    num_admitted = min(MAX_OPEN_REQUESTS, MAX_OPEN_BYTES // size)
    assert (num_admitted < MAX_OPEN_REQUESTS) == bool(options)

    def fill():
        return client.generate(prompt, tenant="greedy", **SHORT, **options)

    with ThreadPoolExecutor(num_admitted + 1) as pool:
        with rig.hold():
            admitted = [pool.submit(fill) for _ in range(num_admitted)]
            wait_until_open(client, num_admitted)
            with pytest.raises(OctavoError, match="the tenant has its share"):
                fill()
            other = pool.submit(client.generate, prompt * 6, tenant="other", **SHORT)
            wait_until_open(client, num_admitted + 1)
        assert len(other.result().token_ids) == 2
        assert all(answer.result() for answer in admitted)


def test_token_ids_count_at_their_size_in_memory(client):
    with pytest.raises(OctavoError, match=f"max_open_bytes is {MAX_OPEN_BYTES}"):
        client.generate([5] * 100, num_sequences=3, temperature=1.0, **SHORT)


def test_a_request_larger_than_the_whole_queue_is_not_told_to_try_again(client):
    with pytest.raises(OctavoError, match=f"max_open_bytes is {MAX_OPEN_BYTES}") as caught:
        client.generate([5], stop_token_ids=[0] * MAX_OPEN_BYTES)
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "again" not in caught.value.message


def test_a_unary_call_gives_the_reason_only_for_a_prompt_that_is_too_long(client):
    for prompt, reason in (([5] * CONTEXT, ERROR_REASON_CONTEXT_LENGTH_EXCEEDED), ([-1], 0)):
        with pytest.raises(OctavoError) as caught:
            client.generate(prompt)
        assert (caught.value.field, caught.value.reason) == ("prompt", reason)


def test_a_waiting_request_can_be_cancelled_or_time_out(rig, client):
    (large,) = random_prompts([120], 320)
    with ThreadPoolExecutor(2) as pool:
        with rig.hold():
            running = pool.submit(client.generate, large, **SHORT)
            wait_until_open(client, 1)
            waiting = pool.submit(client.generate, [5], request_id="x")
            wait_for(lambda: client.status().workers[0].num_waiting, "a request to wait")
            assert client.cancel("x")
            assert (waiting.result().finish_reason, waiting.result().token_ids) == ("cancelled", [])
            with pytest.raises(OctavoError) as caught:
                client.generate([5], timeout=0.2)
            assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
            wait_until_open(client, 1)
        assert len(running.result().token_ids) == 2


def test_a_request_finishes_though_another_tenant_cancels_the_same_id(rig, client):
    with ThreadPoolExecutor(2) as pool:
        with rig.hold():
            ours, theirs = (
                pool.submit(client.generate, [5], request_id="x", tenant=tenant, **SHORT)
                for tenant in ("us", "them")
            )
            wait_until_open(client, 2)
            assert client.cancel("x", tenant="them")
        assert theirs.result().finish_reason == "cancelled"
        assert ours.result() == client.generate([5], **SHORT)


def test_a_client_may_ping_often_while_its_call_is_quiet(rig):
    """With gRPC's defaults, the server hangs up at the fourth ping."""
    options = [
        ("grpc.keepalive_time_ms", 1000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.enable_http_proxy", 0),
    ]
    with grpc.insecure_channel(rig.address, options) as channel:
        with rig.hold():
            call = ExecutorStub(channel).Generate.future(build_request([5], SHORT, ""))
            time.sleep(7)
        assert len(call.result(60).outputs[0].token_ids) == 2
