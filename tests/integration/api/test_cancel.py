"""Every way of giving up on a request stops its work and frees its blocks."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing

import grpc
import pytest

from octavo import AsyncClient, Client, Completion, OctavoError
from octavo.client.request import build_request
from tests.support.programs import Program
from tests.support.serving import wait_for, wait_until_idle, worker_status

ENDLESS = {"ignore_eos": True, "max_tokens": 60_000}


@pytest.fixture(autouse=True)
def work_stops_early(plain_server):
    before = worker_status(plain_server.address).num_steps
    yield
    wait_until_idle(plain_server.address)
    assert worker_status(plain_server.address).num_steps - before < ENDLESS["max_tokens"]


def wait_until_running(address):
    wait_for(lambda: worker_status(address).num_running, "the request to run")


def test_the_cancel_call_ends_a_stream_with_what_it_had(plain_client):
    stream = plain_client.stream([5], request_id="x", **ENDLESS)
    first = next(stream)
    assert plain_client.cancel("x")
    assert not plain_client.cancel("x")
    completion = Completion.join([first, *stream])
    assert completion.finish_reason == "cancelled"
    assert completion.usage.num_output_tokens == len(completion.token_ids)


def test_the_cancel_call_ends_a_unary_call(plain_server, plain_client):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(plain_client.generate, [5], request_id="x", timeout=60, **ENDLESS)
        wait_until_running(plain_server.address)
        assert plain_client.cancel("x")
        assert answer.result().finish_reason == "cancelled"


def test_a_request_id_belongs_to_its_tenant(plain_client):
    ours = plain_client.stream([5], request_id="x", tenant="us", **ENDLESS)
    theirs = plain_client.stream([5], request_id="x", tenant="them", **ENDLESS)
    with closing(ours), closing(theirs):
        next(ours), next(theirs)
        assert not plain_client.cancel("x", tenant="nobody")
        assert plain_client.cancel("x", tenant="them")
        assert list(theirs)[-1].finish_reason == "cancelled"
        with pytest.raises(OctavoError) as caught:
            plain_client.generate([5], request_id="x", tenant="us", max_tokens=1)
        assert caught.value.code == grpc.StatusCode.ALREADY_EXISTS
        assert plain_client.status().workers[0].num_running == 1
        assert plain_client.cancel("x", tenant="us")


def test_a_request_id_is_free_again_once_its_request_has_ended(plain_client):
    for _ in range(20):
        assert plain_client.generate([5], request_id="x", max_tokens=1).token_ids
        assert list(plain_client.stream([5], request_id="x", max_tokens=1))


def test_closing_a_stream(plain_server, plain_client):
    with closing(plain_client.stream([5], **ENDLESS)) as stream:
        assert next(stream).token_ids
    wait_until_idle(plain_server.address)


def test_cancelling_a_unary_call(plain_server, plain_stub):
    call = plain_stub.Generate.future(build_request([5], ENDLESS, ""))
    wait_until_running(plain_server.address)
    assert call.cancel()


def test_closing_the_client(plain_server):
    with Client(plain_server.address) as client:
        stream = client.stream([5], **ENDLESS)
        next(stream)
    with pytest.raises(OctavoError) as caught:
        list(stream)
    assert caught.value.code == grpc.StatusCode.CANCELLED


@pytest.mark.parametrize("is_multiplexed", [False, True])
def test_giving_up_in_asyncio(plain_server, is_multiplexed):
    async def run():
        async with AsyncClient(plain_server.address) as client, client.multiplex() as multiplexer:
            source = multiplexer if is_multiplexed else client
            task = asyncio.create_task(source.generate([5], **ENDLESS))
            await asyncio.to_thread(wait_until_running, plain_server.address)
            task.cancel()
            async with aclosing(source.stream([5], **ENDLESS)) as stream:
                await anext(stream)
            async with aclosing(source.stream([5], request_id="x", **ENDLESS)) as stream:
                await anext(stream)
                assert await client.cancel("x")
                assert [piece async for piece in stream][-1].finish_reason == "cancelled"
            await asyncio.to_thread(wait_until_idle, plain_server.address)

    asyncio.run(run())


def test_closing_a_multiplexer_fails_its_open_requests(plain_server):
    async def run():
        async with AsyncClient(plain_server.address) as client:
            async with client.multiplex() as multiplexer:
                task = asyncio.create_task(multiplexer.generate([5], **ENDLESS))
                await asyncio.to_thread(wait_until_running, plain_server.address)
            with pytest.raises(OctavoError, match="closed"):
                await task
            await asyncio.to_thread(wait_until_idle, plain_server.address)

    asyncio.run(run())


def test_a_client_that_dies(plain_server):
    code = f"import octavo; octavo.Client({plain_server.address!r}).generate([5], **{ENDLESS})"
    with Program(sys.executable, "-c", code) as client:
        wait_until_running(plain_server.address)
        client.process.kill()
        wait_until_idle(plain_server.address)


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_deadline(plain_client, is_streamed):
    with pytest.raises(OctavoError) as caught:
        if is_streamed:
            list(plain_client.stream([5], timeout=0.3, **ENDLESS))
        else:
            plain_client.generate([5], timeout=0.3, **ENDLESS)
    assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_request_that_is_cancelled_as_it_is_tokenised(chat_server):
    async def run():
        async with AsyncClient(chat_server.address) as client, client.multiplex() as multiplexer:
            for index in range(8):
                name = str(index)
                task = asyncio.create_task(
                    multiplexer.generate("word " * 60_000, request_id=name, ignore_eos=True)
                )
                while not await client.cancel(name):
                    assert not task.done()
                assert (await task).finish_reason == "cancelled"

    asyncio.run(run())
    wait_until_idle(chat_server.address)
