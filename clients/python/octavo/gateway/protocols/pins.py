"""Serves /v1/pins, which ends the pins that requests have made."""

import re

from aiohttp import web

from octavo.gateway.errors import ApiError
from octavo.gateway.operations.context import Call


async def unpin(call: Call) -> web.Response:
    text = call.request.match_info["id"]
    is_id = re.fullmatch("[0-9]{1,20}", text) and int(text) < 1 << 64
    if not (is_id and await call.services.scheduler.unpin(int(text), call.tenant)):
        raise ApiError(404, "the tenant has no such pin; it may have expired")
    return web.json_response({"id": text, "object": "pin", "deleted": True})
