"""One tenant's requests, bodies and connections leave the gateway to the others."""

import asyncio
import json
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest

from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.http.admission import RequestLimiter
from octavo.gateway.operations import parsing
from octavo.gateway.operations.parsing import BodyParser
from octavo.gateway.protocols.completions import Completions
from octavo_api.settings.core import GatewaySettings
from octavo_api.v1.executor_pb2 import GetModelInfoResponse
from tests.support.http import events, fetch, sent
from tests.support.programs import has_ended
from tests.support.scripted_chat import MAX_REQUESTS
from tests.support.serving import wait_for, wait_until_idle

ROUTE = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 2, "seed": 1, "ignore_eos": True}
WHOLE_HEADER = b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"


def as_tenant(name):
    return {"X-Octavo-Tenant": name}


def connect(url):
    return socket.create_connection((urlsplit(url).hostname, urlsplit(url).port), timeout=60)


def test_a_tenant_that_fills_the_gateway_leaves_room_for_another(stage):
    url, body = stage.strict_url, SHORT | {"stream": True}
    with ExitStack() as stack:
        with stage.rig.hold():
            tenants = ["greedy"] * (MAX_REQUESTS + 1) + ["other"]
            responses = [
                stack.enter_context(sent(url, ROUTE, body, as_tenant(name))).getresponse()
                for name in tenants
            ]
        assert [it.status for it in responses] == [200] * MAX_REQUESTS + [429, 200]
        assert events(responses[-1].read())[-1]["choices"][0]["finish_reason"] == "length"
    wait_until_idle(stage.rig.address)


def test_a_tenants_bodies_and_what_is_made_of_them_count_against_its_own_share():
    admission = RequestLimiter(GatewaySettings())
    for _ in range(2):
        with admission.admit("greedy") as first, admission.admit("greedy") as second:
            first.hold(200 << 20)
            second.hold(56 << 20)
            with pytest.raises(ApiError, match="is full"):
                second.hold(57 << 20)
            with admission.admit("other") as other:
                other.hold(64 << 20)


def test_headers_have_a_deadline_and_an_idle_connection_does_not(stage):
    with ExitStack() as stack:
        idle, reused, silent, half = (
            stack.enter_context(connect(stage.strict_url)) for _ in range(4)
        )
        for connection in (idle, reused):
            connection.sendall(WHOLE_HEADER)
            answer = b""
            while not answer.endswith(b"}"):
                answer += connection.recv(4096)
        for connection in (half, reused):
            connection.sendall(WHOLE_HEADER[:30])
        assert [connection.recv(1) for connection in (silent, half, reused)] == [b""] * 3
        idle.sendall(WHOLE_HEADER)
        assert idle.recv(4096).startswith(b"HTTP/1.1 200")


def test_a_large_body_is_parsed_in_another_process_which_is_replaced_if_it_dies(stage):
    def choices(body):
        status, data = fetch(stage.url, ROUTE, body)
        assert status == 200, data
        return json.loads(data)["choices"]

    gateway, expected = psutil.Process(stage.gateway.process.pid), choices(SHORT)
    strings = json.dumps(SHORT | {"metadata": ["ab"] * 1_600_000}, separators=(",", ":")).encode()
    before = gateway.memory_info().rss
    assert choices(strings) == expected
    # As Python objects, the strings alone would take about 100 MB.
    assert gateway.memory_info().rss - before < 48 << 20
    (child,) = [it for it in gateway.children() if parsing.__name__ in it.cmdline()]
    child.kill()
    wait_for(lambda: has_ended(child), "the parser to end")
    assert choices(SHORT | {"user": "u" * 100_000}) == expected
    status, data = fetch(stage.url, ROUTE, SHORT | {"user": "u" * 100_000, "temprature": 0})
    assert (status, json.loads(data)["error"]["param"]) == (400, "temprature")


@pytest.mark.parametrize("num_bytes", [10_000, 100_000], ids=["on the loop", "in the child"])
def test_a_tenants_body_does_not_wait_for_all_of_anothers(num_bytes):
    model = ServedModel(GetModelInfoResponse(model="m"), [], GatewaySettings())
    data, order = json.dumps({"prompt": "a" * num_bytes}).encode(), []

    async def run():
        parser = BodyParser()

        async def parse(tenant):
            order.append((await parser.parse(Completions, "", data, model, tenant)).tenant)

        await asyncio.gather(*map(parse, ["greedy"] * 20 + ["other"]))

    asyncio.run(run())
    assert len(order) == 21 and order.index("other") <= 2
