"""Serves /v1/usage."""

import asyncio
import json

from aiohttp import web

from octavo.gateway.errors import ApiError
from octavo.gateway.http.access import key_holder, named_tenant
from octavo.gateway.operations.context import Call
from octavo_api.auth.authenticator import confine_usage
from octavo_api.auth.key_files import Caller, Right
from octavo_api.wire.usage import columns_of, csv_report, json_report, usage_query

_PARAMETERS = ("start", "end", "tenant", "adapter", "group_by", "format")
_CALL_SECONDS = 120


async def get_usage(call: Call) -> web.Response:
    given = call.request.query
    arguments = {**given, "group_by": ",".join(given.getall("group_by", ["tenant", "adapter"]))}
    for name in given:
        # Passing over a misspelt filter would give a larger sum than was asked for.
        if name not in _PARAMETERS:
            raise ApiError.invalid(name, f"is unknown; the parameters are {', '.join(_PARAMETERS)}")
        if name != "group_by" and len(given.getall(name)) > 1:
            raise ApiError.invalid(name, "must be given only once")
    if (form := arguments.pop("format", "json").lower()) not in ("json", "csv"):
        raise ApiError.invalid("format", "must be json or csv")
    query = usage_query(**arguments)
    # The tenant's header may come from a proxy that checks users, so it always narrows the view.
    if named_tenant(call.request):
        confine_usage(Caller(call.tenant, Right.USE), query)
    elif caller := key_holder(call.request):
        confine_usage(caller, query)
    answer = await call.services.scheduler.call(lambda s: s.GetUsage(query, timeout=_CALL_SECONDS))

    def encode() -> str:
        report = json_report(answer.rows)
        return (
            csv_report(columns_of(query), report["data"]) if form == "csv" else json.dumps(report)
        )

    text, headers = await asyncio.to_thread(encode), {"Cache-Control": "no-store"}
    if form == "json":
        return web.json_response(text=text, headers=headers)
    headers["Content-Disposition"] = 'attachment; filename="usage.csv"'
    return web.Response(text=text, content_type="text/csv", headers=headers)
