"""Serves the health checks and the metrics."""

import re
from contextlib import suppress

from aiohttp import web

from octavo.gateway.errors import ApiError
from octavo.gateway.http.access import named_tenant
from octavo.gateway.operations.context import Services
from octavo_api.errors import OctavoError

_USAGE_SAMPLE = re.compile(r"^octavo_usage_.*\n", re.MULTILINE)


async def health(request: web.Request, services: Services) -> web.Response:
    services.limiter.require_open()
    services.scheduler.backend()
    try:
        status = await services.scheduler.status()
    except OctavoError as error:
        raise ApiError(503, f"the scheduler does not answer: {error}") from None
    limit = services.settings.health_stall_seconds
    live = [worker for worker in status.workers if worker.is_live]
    has_peer = any(peer.num_workers and not peer.problem for peer in status.peers)
    if not (has_peer or any(worker.seconds_without_progress < limit for worker in live)):
        problem = f"has finished a step for {limit:g} s" if live else "is live"
        raise ApiError(503, f"no worker {problem}")
    return web.json_response({"status": "ok"})


async def liveness(request: web.Request, services: Services) -> web.Response:
    return web.json_response({"status": "ok"})


async def metrics(request: web.Request, services: Services) -> web.Response:
    of_scheduler = ""
    with suppress(OctavoError):
        of_scheduler = await services.scheduler.metrics()
    if named_tenant(request):
        # The header may come from a proxy that checks users, who must not learn of one another.
        of_scheduler = _USAGE_SAMPLE.sub("", of_scheduler)
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    own = await services.telemetry.metrics.text(bool(of_scheduler))
    return web.Response(body=(own + of_scheduler).encode(), headers=headers)
