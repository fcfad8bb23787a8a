"""Foreign web pages are kept out. Their names are only header values sent to our own gateway."""

import asyncio
import json
import socket
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from octavo.gateway.http.origins import OriginPolicy
from octavo_api.http.hosts import HostPolicy
from octavo_api.settings.core import GatewaySettings, SettingsError
from tests.support.http import fetch, sent

ROUTE = "/v1/chat/completions"
BODY = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
ALLOWED = "https://app.example"


def exchange(url, head):
    """Sends a request with no body exactly as it is written, and returns the whole answer."""
    address = urlsplit(url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(f"{head}\r\nHost: localhost\r\nConnection: close\r\n\r\n".encode())
        return connection.makefile("rb").read().decode()


@pytest.mark.parametrize(
    "origin",
    ["https://foreign.example", "null", "http://localhost:3000", f"{ALLOWED}.foreign.example"],
)
def test_a_foreign_pages_post_is_refused(stage, origin):
    for url in (stage.url, stage.strict_url):
        with sent(url, ROUTE, BODY, {"Content-Type": "text/plain", "Origin": origin}) as connection:
            response = connection.getresponse()
            assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers
            assert "--allowed-origin" in json.load(response)["error"]["message"]


@pytest.mark.parametrize(
    "host",
    ["rebound.example", "REBOUND.example.:8000", "localhost.rebound.example", "127.0.0.1.example"],
)
def test_a_rebound_name_can_neither_list_nor_run_a_tenants_models(stage, host):
    headers = {"Host": host, "X-Octavo-Tenant": "acme"}
    for url in (stage.url, stage.strict_url):
        assert fetch(url, ROUTE, BODY, headers | {"Origin": f"http://{host}"})[0] == 403
        for route in ("/v1/models", "/metrics"):
            status, data = fetch(url, route, None, headers)
            assert status == 403 and b"--allowed-host" in data
        assert fetch(url, "/health/live", None, headers)[0] == 200


@pytest.mark.parametrize("first", ["acme", ""])
def test_two_tenant_headers_are_refused(stage, first):
    head = f"GET /v1/models HTTP/1.1\r\nX-Octavo-Tenant: {first}\r\nx-octavo-tenant: other"
    answer = exchange(stage.url, head)
    assert answer.startswith("HTTP/1.1 400") and "must be sent only once" in answer


@pytest.mark.parametrize(
    "headers",
    [
        {"Content-Type": "application/x-www-form-urlencoded"},
        {"Host": "localhost:8000"},
        {"Host": "[::1]:8000"},
        {"Host": "gateway:8000"},
        {"Host": "octavo-gateway.default.svc.cluster.local"},
        {"X-Forwarded-Host": "llm.example", "X-Forwarded-For": "192.0.2.1", "X-Octavo-Tenant": "a"},
    ],
    ids=["curl", "localhost", "IPv6", "compose", "Kubernetes", "proxy"],
)
def test_curl_containers_and_proxies_need_no_flag(stage, headers):
    assert fetch(stage.url, ROUTE, BODY, headers)[0] == 200


def test_an_allowed_host_is_served_and_so_are_its_own_pages(stage):
    headers = {"Host": "eu.llm.example", "Origin": "https://eu.llm.example"}
    assert fetch(stage.strict_url, ROUTE, BODY, headers)[0] == 200
    assert fetch(stage.url, ROUTE, BODY, headers)[0] == 403


def test_an_allowed_origin_gets_cors_for_its_preflight_streams_and_errors(stage):
    head = f"OPTIONS {ROUTE} HTTP/1.1\r\nOrigin: {ALLOWED}\r\nAccess-Control-Request-Method: POST"
    answer = exchange(stage.strict_url, f"{head}\r\nAccess-Control-Request-Headers: authorization")
    assert answer.startswith("HTTP/1.1 204")
    assert f"Access-Control-Allow-Origin: {ALLOWED}\r\n" in answer
    assert "Access-Control-Allow-Headers: authorization\r\n" in answer
    assert exchange(stage.url, head).startswith("HTTP/1.1 403")
    for fields, status in (({"stream": True}, 200), ({"n": 0}, 400)):
        with sent(stage.strict_url, ROUTE, BODY | fields, {"Origin": ALLOWED}) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers["Vary"]) == (status, "Origin")
            assert response.headers["Access-Control-Allow-Origin"] == ALLOWED


@pytest.mark.parametrize(
    "headers",
    [{"Origin": ALLOWED}, {"X-Forwarded-For": "192.0.2.1"}, {"Forwarded": "for=192.0.2.1"}],
)
def test_an_allowed_page_or_a_proxys_user_may_not_change_adapters(stage, headers):
    route, body = "/v1/unload_lora_adapter", {"lora_name": "absent"}
    assert fetch(stage.strict_url, route, body, headers)[0] == 403
    assert fetch(stage.strict_url, route, body, {"Origin": stage.strict_url})[0] != 403


def test_with_api_keys_any_name_goes_on_to_the_key_check():
    async def key_check(request):
        return web.Response(status=401)

    async def run():
        headers = {"Host": "llm.example", "Origin": "https://foreign.example"}
        policy = OriginPolicy(GatewaySettings(), HostPolicy("127.0.0.1"), has_keys=True)
        return await policy.check(make_mocked_request("POST", ROUTE, headers), key_check)

    assert asyncio.run(run()).status == 401


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("allowed_origin", "app.example"),
        ("allowed_origin", "https://a.example,https://b.example"),
        ("allowed_host", "a.example, b.example"),
        ("allowed_host", "https://"),
    ],
)
def test_an_entry_that_could_never_match_stops_start_up(name, value):
    with pytest.raises(SettingsError, match=name.replace("_", "-")):
        hosts = HostPolicy("127.0.0.1", [value] if name == "allowed_host" else [])
        OriginPolicy(GatewaySettings(allowed_origin=(value,)), hosts, has_keys=False)
