"""Images that a chat names by URL. Every URL that could be fetched is of a server of this test."""

import asyncio
import json

import pytest
from yarl import URL

from octavo.gateway.http.images import ImageError, ImageFetcher, _allowed_host, _matches
from octavo_api.settings.core import GatewaySettings, SettingsError
from octavo_api.v1.request_pb2 import ChatMessage
from tests.support.http import fetch
from tests.support.image_host import ImageHost

IMAGE = b"\x89PNG" + bytes(996)


@pytest.fixture
def host():
    with ImageHost(IMAGE) as host:
        yield host


@pytest.fixture
def forbidden():
    with ImageHost(IMAGE) as host:
        yield host
    assert host.paths == []


def fetched(host, *urls, **settings):
    message, sizes = ChatMessage(parts=[{"image": url.encode()} for url in urls]), []
    fetcher = ImageFetcher(GatewaySettings(allowed_image_host=(host.address,), **settings))
    asyncio.run(fetcher.fetch_all([message], sizes.append))
    assert sum(sizes) == sum(len(part.image) for part in message.parts)
    return [part.image for part in message.parts]


def test_an_allowed_host_may_redirect_to_itself(host):
    assert fetched(host, f"{host.url}/image", f"{host.url.upper()}/to?/image") == [IMAGE] * 2


def test_no_other_host_is_called_even_by_way_of_a_redirect(host, forbidden):
    for url, problem in [
        (f"{forbidden.url}/image", "does not name '127.0.0.1"),
        (f"{host.url}/to?{forbidden.url}/image", "the host that a redirect leads to"),
        (f"{host.url}/to?//{forbidden.address}/image", "the host that a redirect leads to"),
        (f"{host.url}/to?ftp://{host.address}/image", "must be plain http or https"),
        (f"{host.url}@{forbidden.address}/image", "with no user"),
    ]:
        with pytest.raises(ImageError, match=problem):
            fetched(host, url)


@pytest.mark.parametrize(
    ("paths", "settings", "problem"),
    [
        (["/loop"], {}, "redirects over 3 times"),
        (["/missing"], {}, "status 404"),
        (["/endless"], {}, "exceed 8388608 bytes"),
        (["/image"] * 3, {"max_http_body_bytes": 2500}, "exceed 2500 bytes"),
        (["/image"] * 33, {}, "at most 32 images"),
        (["/stall"], {"image_fetch_seconds": 0.05}, "took over 0.05 s"),
    ],
)
def test_a_fetch_is_bounded(host, paths, settings, problem):
    with pytest.raises(ImageError, match=problem):
        fetched(host, *(host.url + path for path in paths), **settings)


@pytest.mark.parametrize(
    ("allowed", "url", "is_allowed"),
    [
        ("HTTPS://Img.example/", "https://img.example./a", True),
        ("img.example", "https://img.example:8443/a", False),
        ("img.example", "https://img.example.other.example/a", False),
        ("*.cdn.example", "http://a.b.cdn.example/a", True),
        ("*.cdn.example", "http://mycdn.example/a", False),
        ("[::1]:9000", "http://[::1]:9000/a", True),
    ],
)
def test_a_host_is_matched_by_its_whole_name_and_port(allowed, url, is_allowed):
    assert _matches(URL(url), *_allowed_host(allowed)) == is_allowed


@pytest.mark.parametrize(
    "text", ["*", "*.1", "a*.example", "a.example/path", "a.example,b.example"]
)
def test_a_pattern_that_is_too_wide_or_unclear_is_refused(text):
    with pytest.raises(SettingsError, match="--allowed-image-host must be one host"):
        _allowed_host(text)


def test_by_default_no_protocol_fetches_anything(stage, forbidden):
    url = f"{forbidden.url}/image"
    for route, key, part in [
        ("/v1/chat/completions", "messages", {"type": "image_url", "image_url": {"url": url}}),
        ("/tokenize", "messages", {"type": "image_url", "image_url": {"url": url}}),
        ("/v1/responses", "input", {"type": "input_image", "image_url": url}),
        ("/v1/messages", "messages", {"type": "image", "source": {"type": "url", "url": url}}),
    ]:
        status, data = fetch(stage.url, route, {key: [{"role": "user", "content": [part]}]})
        assert status == 400
        assert f"{key}: --allowed-image-host does not name" in json.loads(data)["error"]["message"]
