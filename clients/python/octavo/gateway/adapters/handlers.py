"""Serves /v1/adapters, and vLLM's routes for loading and unloading an adapter."""

import asyncio
import uuid
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import grpc
from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from octavo.gateway.adapters.rights import manager_of, viewer_of
from octavo.gateway.adapters.upload import Upload
from octavo.gateway.errors import ApiError
from octavo.gateway.http.bodies import parse_json
from octavo.gateway.operations.context import Call
from octavo.io.proto_json import to_json_value
from octavo_api.auth.key_files import Right
from octavo_api.errors import OctavoError
from octavo_api.v1 import adapter_pb2 as pb

if TYPE_CHECKING:
    from octavo_api.v1.executor_pb2_grpc import ExecutorAsyncStub

# A change may wait for the store's lock, and a load may convert gigabytes.
_CHANGE_SECONDS = 900
_MAX_BODY_BYTES = 1 << 16


class _Change(BaseModel):
    """Unknown fields are refused, since a misspelt one would send traffic to another version."""

    model_config = ConfigDict(extra="forbid")


class _Rollback(_Change):
    to: Annotated[str, Field(min_length=1)] | None = None


class _Split(_Rollback):
    percent: Annotated[float, Field(strict=True)]


class _Unload(BaseModel):
    """vLLM's bodies have further fields, none of which changes what Octavo would serve."""

    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False


class _Page(_Change):
    after: str = ""
    limit: Annotated[int, Field(ge=1)] | None = None


_Body = TypeVar("_Body", bound=BaseModel)


async def list_adapters(call: Call) -> web.Response:
    page = _validated(_Page, dict(call.request.query))
    request = _list_request(call, after=page.after)
    found = await call.services.scheduler.list_adapters(request, page.limit and page.limit + 1)
    shown = found[: page.limit]

    def encode() -> bytes:
        data = [_card(info) for info in shown]
        return to_json({"object": "list", "data": data, "has_more": len(found) > len(shown)})

    # Thousands of adapters take long enough to delay the streams on the event loop.
    return web.Response(body=await asyncio.to_thread(encode), content_type="application/json")


async def get_adapter(call: Call) -> web.Response:
    name = _name(call)
    if not (found := await call.services.scheduler.list_adapters(_list_request(call, name=name))):
        raise ApiError(404, f"no adapter is named {name!r}", "name")
    return web.json_response(_card(found[0]))


async def add_adapter(call: Call) -> web.Response:
    manager, upload = manager_of(call), Upload(call)
    first = await upload.read_options()
    first.manager.CopyFrom(manager)
    has_begun = False

    async def send(stub: "ExecutorAsyncStub") -> pb.AddAdapterResponse:
        nonlocal has_begun
        if has_begun:
            raise ApiError(503, "the scheduler was lost during the upload; send it again")
        rpc: Any = stub.AddAdapter()
        # The scheduler sends its headers as soon as it has refused the upload.
        refused = asyncio.ensure_future(rpc.initial_metadata())
        try:
            # A write fails if the call has ended, and the call's own result then says why.
            with suppress(asyncio.InvalidStateError, grpc.RpcError):
                await rpc.write(first)
                has_begun = True
                async for piece in upload.pieces():
                    if refused.done():
                        break
                    await rpc.write(pb.AddAdapterRequest(files=[piece], has_more=True))
                else:
                    await rpc.write(pb.AddAdapterRequest())
                await rpc.done_writing()
            response: pb.AddAdapterResponse = await rpc
            return response
        finally:
            refused.cancel()
            rpc.cancel()

    return web.json_response(_card((await call.services.scheduler.call(send)).adapter))


async def remove_adapter(call: Call) -> web.Response:
    name = _name(call)
    await _remove(call, name)
    return web.json_response({"object": "adapter", "name": name, "deleted": True})


async def roll_back(call: Call) -> web.Response:
    body = await _read(_Rollback, call)
    return await _update(call, rollback=pb.UpdateAdapterRequest.Rollback(digest=body.to or ""))


async def split(call: Call) -> web.Response:
    body = await _read(_Split, call)
    change = pb.UpdateAdapterRequest.Split(digest=body.to or "", percent=body.percent)
    return await _update(call, split=change)


async def promote(call: Call) -> web.Response:
    await _read(_Change, call)
    return await _update(call, promote=pb.UpdateAdapterRequest.Promote())


async def load_lora_adapter(call: Call) -> web.Response:
    manager, body = manager_of(call, Right.ADMIN), await _read(_Load, call)
    request = pb.LoadAdapterRequest(
        name=body.lora_name, path=body.lora_path, may_replace=body.load_inplace, manager=manager
    )
    try:
        await call.services.scheduler.call(
            lambda s: s.LoadAdapter(request, timeout=_CHANGE_SECONDS)
        )
    except OctavoError as error:
        if error.code == grpc.StatusCode.ALREADY_EXISTS:
            problem = f"{error.message}. Set load_inplace to replace them"
            raise ApiError.invalid("lora_name", problem) from None
        raise ApiError.from_grpc(error, {"name": "lora_name", "path": "lora_path"}) from None
    return web.Response(text=f"Success: the adapter {body.lora_name!r} was added.")


async def unload_lora_adapter(call: Call) -> web.Response:
    name = (await _read(_Unload, call)).lora_name
    await _remove(call, name)
    return web.Response(text=f"Success: the adapter {name!r} was removed.")


async def _update(call: Call, **change: Any) -> web.Response:
    request = pb.UpdateAdapterRequest(
        name=_name(call), manager=manager_of(call), change_id=uuid.uuid4().hex, **change
    )
    scheduler = call.services.scheduler
    response = await scheduler.call(lambda s: s.UpdateAdapter(request, timeout=_CHANGE_SECONDS))
    return web.json_response(_card(response.adapter))


async def _remove(call: Call, name: str) -> None:
    request = pb.RemoveAdapterRequest(name=name, manager=manager_of(call))
    await call.services.scheduler.call(lambda s: s.RemoveAdapter(request, timeout=_CHANGE_SECONDS))


def _name(call: Call) -> str:
    """Returns the name in the path of a route that takes no query."""
    if call.request.query:
        raise ApiError(
            400, f"this route takes no query, and got {next(iter(call.request.query))!r}"
        )
    if not (name := call.request.match_info["name"]).isprintable():
        raise ApiError.invalid("name", "must be printable text")
    return name


def _list_request(call: Call, after: str = "", name: str = "") -> pb.ListAdaptersRequest:
    viewer = viewer_of(call)
    return pb.ListAdaptersRequest(
        after=after,
        name=name,
        tenant=viewer or "",
        is_for_tenant=viewer is not None,
        with_versions=True,
    )


def _card(info: pb.AdapterInfo) -> dict[str, Any]:
    return {"object": "adapter", **to_json_value(info)}


async def _read(schema: type[_Body], call: Call) -> _Body:
    data = await call.read_body()
    if len(data) > _MAX_BODY_BYTES:
        raise ApiError(413, f"the body may have {_MAX_BODY_BYTES} bytes")
    return _validated(schema, parse_json(data.strip() or b"{}"))


def _validated(schema: type[_Body], values: Any) -> _Body:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise ApiError(400, "the body must be a JSON object") from None
        raise ApiError.invalid(str(first["loc"][0]), first["msg"]) from None
