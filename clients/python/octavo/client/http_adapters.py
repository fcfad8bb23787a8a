"""Manages adapters through a gateway's HTTP API, with the methods that `Client` has for that."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from urllib.parse import quote

import aiohttp
from google.protobuf.json_format import ParseDict

from octavo.client.adapter_files import open_folder
from octavo.client.transport.http import request_json
from octavo.openai_api.session import root_url
from octavo_api.errors import OctavoError
from octavo_api.v1.adapter_pb2 import AdapterInfo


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
        return request_json(method, self._url + path, **options)


def _path(name: str) -> str:
    if not name.strip("."):
        raise OctavoError.invalid("name", "is not an adapter's name")
    return f"/{quote(name, safe='')}"


def _info(card: dict[str, Any]) -> AdapterInfo:
    return ParseDict(card, AdapterInfo(), ignore_unknown_fields=True)
