"""Manages adapters through a gateway's HTTP API, with the methods that `Client` has for that."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import aiohttp
import grpc
from google.protobuf.json_format import ParseDict

from octavo.client.adapter_files import open_folder
from octavo.openai_api.session import error_message, open_session, root_url
from octavo_api.errors import OctavoError
from octavo_api.v1.adapter_pb2 import AdapterInfo

_CODES: dict[int, grpc.StatusCode] = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    HTTPStatus.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.TOO_MANY_REQUESTS: grpc.StatusCode.RESOURCE_EXHAUSTED,
    HTTPStatus.SERVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


class HttpAdapterClient:
    """Its calls block, take their key and TLS files from the environment, and raise OctavoError."""

    def __init__(self, url: str) -> None:
        self._url = f"{root_url(url)}/v1/adapters"

    def add_adapter(
        self,
        name: str,
        source: str,
        tenants: Iterable[str] = (),
        *,
        public: bool = False,
        canary_percent: float | None = None,
    ) -> AdapterInfo:
        with ExitStack() as stack:
            files, stated = stack.enter_context(open_folder(source, bool(tenants or public)))
            fields = [("name", name), *(("tenant", tenant) for tenant in stated or tenants)]
            form = aiohttp.FormData([*fields, ("public", str(public or stated == ()))])
            if canary_percent is not None:
                form.add_field("canary_percent", str(canary_percent))
            for file_name, path in files.items():
                form.add_field("files", stack.enter_context(path.open("rb")), filename=file_name)
            return _info(self._request("POST", "", data=form))

    def list_adapters(self) -> list[AdapterInfo]:
        return [_info(card) for card in self._request("GET", "")["data"]]

    def get_adapter(self, name: str) -> AdapterInfo:
        return _info(self._request("GET", _path(name)))

    def remove_adapter(self, name: str) -> None:
        self._request("DELETE", _path(name))

    def rollback_adapter(self, name: str, *, to: str | None = None) -> AdapterInfo:
        return _info(self._request("POST", f"{_path(name)}/rollback", json={"to": to}))

    def split_adapter(self, name: str, percent: float, *, to: str | None = None) -> AdapterInfo:
        body = {"percent": percent, "to": to}
        return _info(self._request("POST", f"{_path(name)}/split", json=body))

    def promote_adapter(self, name: str) -> AdapterInfo:
        return _info(self._request("POST", f"{_path(name)}/promote"))

    def _request(self, method: str, path: str, **options: Any) -> Any:
        async def send() -> tuple[int, bytes]:
            async with (
                open_session() as session,
                # A redirect would turn a change into a GET, which would seem to have succeeded.
                session.request(
                    method, self._url + path, allow_redirects=False, **options
                ) as reply,
            ):
                return reply.status, await reply.read()

        try:
            status, body = asyncio.run(send())
            if status == HTTPStatus.OK:
                return json.loads(body)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            message = f"no gateway answered at {self._url}: {error}"
            raise OctavoError(grpc.StatusCode.UNAVAILABLE, message) from None
        message = error_message(body) or f"{self._url} answered with status {status}"
        raise OctavoError(_CODES.get(status, grpc.StatusCode.UNKNOWN), message)


def _path(name: str) -> str:
    if not name.strip("."):
        raise OctavoError.invalid("name", "is not an adapter's name")
    return f"/{quote(name, safe='')}"


def _info(card: dict[str, Any]) -> AdapterInfo:
    return ParseDict(card, AdapterInfo(), ignore_unknown_fields=True)
