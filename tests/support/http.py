"""Talking to a gateway: as the openai package does, and below it."""

import http.client
import json
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families


def openai_client(url, **options):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", **options)


def anthropic_client(url, **options):
    """It raises an error for any answer or event that does not fit the package's types."""
    options = {"api_key": "unused", "max_retries": 0} | options
    return anthropic.Anthropic(base_url=url, _strict_response_validation=True, **options)


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data, parse_constant=refuse)


@contextmanager
def sent(url, route, body=None, headers=None, receive_bytes=None, method=None):
    """Yields the connection, whose answer nobody has read. A body makes it a POST."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.sock = socket.socket()
    try:
        if receive_bytes:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        connection.sock.settimeout(60)
        connection.sock.connect((connection.host, connection.port))
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, route, data, headers or {})
        yield connection
    finally:
        connection.close()


def fetch(url, route, body=None, headers=None):
    """The status, and the body's bytes."""
    with sent(url, route, body, headers) as connection:
        response = connection.getresponse()
        return response.status, response.read()


def events(data):
    """A stream's chunks, after checking its end marker."""
    lines = [line[6:] for line in data.split(b"\n\n") if line.startswith(b"data: ")]
    assert lines.pop() == b"[DONE]"
    return list(map(strict_json, lines))


def named_events(data):
    """A stream's events, after checking that each is named for its type."""
    found = []
    for text in data.split(b"\n\n"):
        if text and not text.startswith(b":"):
            name, line = text.split(b"\n")
            found.append(strict_json(line.removeprefix(b"data: ")))
            assert name.decode() == f"event: {found[-1]['type']}"
    return found


def samples(url):
    families = text_string_to_metric_families(fetch(url, "/metrics")[1].decode())
    return [sample for family in families for sample in family.samples]


def metric(url, name, **labels):
    """Summed over the other labels."""
    return sum(
        s.value for s in samples(url) if s.name == name and labels.items() <= s.labels.items()
    )
