"""Serves the routes that get, cancel and delete a stored response."""

import re
import time

from aiohttp import web
from pydantic_core import from_json, to_json

from octavo.gateway.backend.response_store import StoredResponse
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.context import Call
from octavo.gateway.operations.schemas import Json

_ID = re.compile("resp_[0-9a-f]{1,64}")


async def get_response(call: Call) -> web.Response:
    if call.request.query.get("stream", "false").lower() != "false":
        raise ApiError.invalid("stream", "a stored response cannot be streamed")
    return web.json_response(body=(await _require_response(call)).body)


async def cancel_response(call: Call) -> web.Response:
    """Marks a background response as cancelled. The gateway that runs it then stops it."""
    stored = await _require_response(call)
    if not from_json(stored.body)["background"]:
        problem = "only a background response can be cancelled; any other ends with its connection"
        raise ApiError(400, problem)
    if stored.running_until:
        cancelled = _ended(stored, {"status": "cancelled"})
        await call.services.responses.put(call.tenant, _id_of(call), cancelled, if_running=True)
        # It may have finished first.
        stored = await _require_response(call)
    return web.json_response(body=stored.body)


async def delete_response(call: Call) -> web.Response:
    response_id = _id_of(call)
    if not await call.services.responses.delete(call.tenant, response_id):
        raise _not_found(response_id)
    return web.json_response({"id": response_id, "object": "response", "deleted": True})


def failure(message: str) -> Json:
    """Returns the fields of a response that has failed."""
    return {"status": "failed", "error": {"code": "server_error", "message": message}}


async def _require_response(call: Call) -> StoredResponse:
    response_id = _id_of(call)
    if not (stored := await call.services.responses.get(call.tenant, response_id)):
        raise _not_found(response_id)
    if 0 < stored.running_until < time.time():
        return _ended(stored, failure("the gateway that ran the response was lost"))
    return stored


def _id_of(call: Call) -> str:
    if not _ID.fullmatch(response_id := call.request.match_info["id"]):
        raise _not_found(response_id)
    return response_id


def _ended(running: StoredResponse, fields: Json) -> StoredResponse:
    return StoredResponse(to_json(from_json(running.body) | fields))


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"no stored response has the id {response_id!a}")
