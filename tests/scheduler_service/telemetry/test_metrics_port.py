"""Foreign names are only header values, sent to a port of our own on loopback."""

import asyncio
from urllib.parse import urlsplit

import pytest

from octavo_api.auth.authenticator import Authenticator
from octavo_api.http.hosts import HostPolicy
from octavo_api.rpc.transport import ListenError
from scheduler_service.telemetry import metrics_port


def answer_to(request, host="127.0.0.1"):
    """Returns all that the port sends before it closes the connection."""

    async def run():
        hosts = HostPolicy(host, ["scheduler.example"])
        url = await metrics_port.serve_metrics(lambda: "up 1", host, 0, Authenticator({}), hosts)
        reader, writer = await asyncio.open_connection(host, urlsplit(url).port)
        writer.write(request.encode())
        try:
            return (await asyncio.wait_for(reader.read(), 60)).decode()
        finally:
            writer.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("name", "is_served"),
    [("10.0.0.7:9090", True), ("scheduler.example", True), ("rebound.example", False)],
)
def test_a_rebound_name_cannot_read_the_metrics(name, is_served):
    answer = answer_to(f"GET /metrics HTTP/1.1\r\nHost: {name}\r\nConnection: close\r\n\r\n")
    assert answer.endswith("up 1") == is_served != ("--allowed-host" in answer)


def test_a_connection_that_never_finishes_its_headers_is_closed(monkeypatch):
    monkeypatch.setattr(metrics_port, "_HEADER_SECONDS", 0.05)
    assert answer_to("GET /metrics HTTP/1.1\r\nHost: local") == ""


def test_the_port_never_takes_over_the_schedulers_own_socket(tmp_path):
    with pytest.raises(ListenError, match="needs a --host"):
        answer_to("", f"unix:{tmp_path}/scheduler")
