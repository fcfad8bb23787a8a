"""Both stores of responses keep their bounds, and gateways can share the one in Redis."""

import asyncio
import json
import secrets
from unittest.mock import Mock

import openai
import pytest

from octavo.gateway.backend.response_store import MemoryStore, RedisStore, StoredResponse
from octavo.gateway.protocols.responses.stored import get_response
from octavo_api.settings.core import GatewaySettings
from tests.support.http import openai_client
from tests.support.programs import OCTAVO, Program
from tests.support.redis import PASSWORD, RedisServer
from tests.support.scripted_chat import SCRIPTS
from tests.support.serving import wait_for

RESPONSE = StoredResponse(b"{}" * 500, bytes(range(256)))
RUNNING = RESPONSE._replace(running_until=1e12 + 0.5)


@pytest.fixture(scope="module")
def redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.start()


@pytest.fixture(params=["memory", "redis"])
def make_store(request):
    def make(**limits):
        settings = GatewaySettings(stored_response_bytes=3 * RESPONSE.num_bytes, **limits)
        if request.param == "memory":
            return MemoryStore(settings)
        return RedisStore(settings, request.getfixturevalue("redis").url, secrets.token_hex())

    return make


async def held(store, tenant, names):
    return "".join([name for name in names if await store.get(tenant, name)])


def test_a_tenant_loses_only_its_own_oldest_responses(make_store):
    async def run(store):
        await store.put("quiet", "a", RESPONSE)
        for name in "edcba":
            assert await store.put("busy", name, RESPONSE)
        assert await held(store, "busy", "abcde") == "abc"
        assert await held(store, "quiet", "abcde") == "a"
        assert not await store.put("busy", "f", StoredResponse(bytes(3 * RESPONSE.num_bytes)))
        assert [await store.delete("busy", name) for name in "aa"] == [True, False]
        await store.put("busy", "f", RESPONSE)
        assert await held(store, "busy", "abcdef") == "bcf"
        assert await store.get("quiet", "a") == RESPONSE

    asyncio.run(run(make_store()))


def test_a_response_expires(make_store):
    async def run(store):
        assert await store.put("t", "a", RESPONSE)
        async with asyncio.timeout(60):
            while await store.get("t", "a"):
                await asyncio.sleep(0.02)

    asyncio.run(run(make_store(stored_response_seconds=0.05)))


def test_a_response_that_has_ended_or_gone_is_not_replaced_by_its_runner(make_store):
    async def run(store):
        assert not await store.put("t", "a", RUNNING, if_running=True)
        await store.put("t", "a", RUNNING)
        assert await store.get("t", "a") == RUNNING
        assert await store.renew("t", "a", 2e12) and not await store.renew("other", "a", 2e12)
        assert await store.get("t", "a") == RUNNING._replace(running_until=2e12)
        assert await store.put("t", "a", RESPONSE, if_running=True)
        assert not await store.renew("t", "a", 3e12)
        assert not await store.put("t", "a", RUNNING, if_running=True)
        assert await store.get("t", "a") == RESPONSE

    asyncio.run(run(make_store()))


def test_any_number_of_tenants_fit_in_bounded_memory():
    async def run(store):
        for tenant in range(100):
            await store.put(str(tenant), "a", RESPONSE)
        return [bool(await store.get(str(tenant), "a")) for tenant in range(100)]

    store = MemoryStore(GatewaySettings(stored_response_bytes=RESPONSE.num_bytes))
    assert asyncio.run(run(store)) == [False] * 84 + [True] * 16


def test_when_memory_is_full_the_tenants_that_hold_most_make_room():
    async def run(store):
        await store.put("quiet", "a", RESPONSE)
        for tenant in range(20):
            for name in "abcdefgh":
                await store.put(str(tenant), name, RESPONSE)
        return [await held(store, it, "abcdefgh") for it in ("quiet", *map(str, range(20)))]

    store = MemoryStore(GatewaySettings(stored_response_bytes=8 * RESPONSE.num_bytes))
    quiet, *busy = asyncio.run(run(store))
    assert quiet == "a" and len("".join(busy)) == 16 * 8 - 1
    assert all(it.endswith("fgh") for it in busy)


def test_a_background_response_whose_gateway_stopped_renewing_it_has_failed():
    async def run(store):
        await store.put("t", "resp_1", StoredResponse(b'{"status": "in_progress"}', b"", 1.0))
        request = Mock(match_info={"id": "resp_1"}, query={})
        return await get_response(Mock(request=request, tenant="t", services=Mock(responses=store)))

    assert json.loads(asyncio.run(run(MemoryStore(GatewaySettings()))).body)["status"] == "failed"


def test_gateways_share_responses_in_redis_and_answer_without_it(stage, redis):
    command = (*OCTAVO, "gateway", "--server", stage.rig.address, "--http-port", 0)
    command += ("--response-store", "redis", "--redis", redis.url)
    with Program(*command) as one, Program(*command) as two:
        first, second = (openai_client(it.wait_until_ready(), max_retries=0) for it in (one, two))
        response = first.responses.create(model="actor", input="Hi")
        assert second.responses.retrieve(response.id) == response
        later = second.responses.create(model="actor", input="Hi", previous_response_id=response.id)
        assert later.usage.input_tokens > 2 * response.usage.input_tokens
        keys = redis.client.keys("octavo:*")
        assert len(keys) == 4 and all(key.startswith(b"octavo:responses:v1:") for key in keys)
        assert all(redis.client.ttl(key) > 0 for key in keys)

        with stage.rig.hold():
            running = first.responses.create(model="actor", input="Hi", background=True)
            assert second.responses.cancel(running.id).status == "cancelled"
            ended = f'"request_id": "{running.id}", "outcome": "cancelled"'
            wait_for(lambda: ended in stage.scheduler.output, "the first gateway to stop it")

        redis.stop()
        unstored = first.responses.create(model="actor", input="Hi")
        assert (unstored.output_text, unstored.store) == (SCRIPTS["plain"], False)
        with pytest.raises(openai.InternalServerError, match="does not answer"):
            first.responses.retrieve(response.id)
        redis.start()
        assert first.responses.create(model="actor", input="Hi").store
        assert PASSWORD not in one.output and "Traceback" not in one.output
