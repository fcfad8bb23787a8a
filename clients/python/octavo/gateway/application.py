"""Builds the web application, which puts keys, limits and telemetry around every route."""

import logging
from contextlib import ExitStack
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from octavo.gateway.backend.response_store import ResponseStore
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.commons import SharedLimiter, SharedMetrics
from octavo.gateway.errors import ApiError
from octavo.gateway.http.access import authorized, tenant_of
from octavo.gateway.http.admission import RequestLimiter
from octavo.gateway.http.images import ImageFetcher
from octavo.gateway.http.origins import OriginPolicy
from octavo.gateway.http.rate_limits import rate_limit_headers
from octavo.gateway.http.telemetry import RECORD, LocalMetrics, RequestRecord, Telemetry
from octavo.gateway.operations.context import Call, Services
from octavo.gateway.operations.runner import run_operation
from octavo.gateway.routes import PROBES, ROUTES, Probe, Route
from octavo.openai_api.fields import IGNORED_FIELDS_HEADER
from octavo_api.auth.authenticator import Authenticator
from octavo_api.auth.key_files import Right
from octavo_api.errors import OctavoError
from octavo_api.runtime.link import Link
from octavo_api.runtime.process import wait_until
from octavo_api.settings.core import GatewaySettings

# Proxies allow about 4 KiB for all the headers of an answer.
_MAX_IGNORED_FIELDS_CHARS = 1024

logger = logging.getLogger(__name__)


class Gateway:
    def __init__(
        self,
        scheduler: SchedulerClient,
        responses: ResponseStore,
        settings: GatewaySettings,
        authenticator: Authenticator,
        origins: OriginPolicy,
        logs_requests: bool,
        parent: Link | None = None,
    ) -> None:
        """`parent` leads to what this process shares with others, if it is one of several."""
        limiter = SharedLimiter(settings, parent) if parent else RequestLimiter(settings)
        metrics = SharedMetrics(parent) if parent else LocalMetrics(lambda: limiter.num_open)
        telemetry = Telemetry(metrics, logs_requests)
        images = ImageFetcher(settings)
        self._services = Services(
            settings, scheduler, responses, limiter, telemetry, authenticator, images
        )
        self._authenticator = authenticator
        self.app = app = web.Application(middlewares=[self._observe, origins.check])
        if authenticator.has_keys:
            app.middlewares.append(self._check_key)
        app.on_response_prepare.extend([_add_headers, origins.add_cors_headers])
        self._entries: dict[Handler, Route | Probe] = {}
        for route in ROUTES:
            self._add(route.method, route, partial(self._call, route))
        for probe in PROBES:
            self._add("GET", probe, partial(self._probe, probe))

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits up to `seconds` for the open ones to finish."""
        limiter = self._services.limiter
        limiter.is_draining = True
        await wait_until(lambda: not limiter.num_open, seconds)

    def _add(self, method: str, entry: Route | Probe, handler: Handler) -> None:
        self.app.add_routes([web.route(method, entry.path, handler)])
        self._entries[handler] = entry

    @web.middleware
    async def _observe(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turns exceptions into error responses, and reports every request to telemetry.

        aiohttp cancels the handler when a client disconnects, so cancellation must pass through.
        """
        entry = self._entries.get(request.match_info.handler)
        record = request[RECORD] = RequestRecord(request, is_probe=not isinstance(entry, Route))
        try:
            response = await handler(request)
            if not response.prepared:
                record.status = response.status
        except Exception as error:
            refusal = _as_refusal(request, error)
            record.status = refusal.status
            body = entry.error_body(refusal) if isinstance(entry, Route) else refusal.openai_body()
            response = web.json_response(body, status=record.status, headers=refusal.headers)
            if request.writer.output_size and request.transport:
                # Part of a response has been sent already, so the error cannot follow it.
                request.transport.abort()
        finally:
            self._services.telemetry.report(record)
        return response

    @web.middleware
    async def _check_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        entry = self._entries.get(request.match_info.handler)
        # Any key may learn that a path is unknown.
        if (right := entry.right if entry else Right.USE) is None:
            return await handler(request)
        async with authorized(request, self._authenticator, right):
            return await handler(request)

    async def _call(self, route: Route, request: web.Request) -> web.StreamResponse:
        tenant, handler = tenant_of(request), route.handler
        runs_model = isinstance(handler, type)
        with ExitStack() as resources:
            ticket = resources.enter_context(self._services.limiter.admit(tenant, runs_model))
            await self._services.limiter.confirm(tenant, runs_model, resources)
            call = Call(request, self._services, tenant, ticket, resources)
            if isinstance(handler, type):
                return await run_operation(handler, call)
            return await handler(call)

    async def _probe(self, probe: Probe, request: web.Request) -> web.StreamResponse:
        return await probe.handler(request, self._services)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        # OpenAI's clients read the first of these, and Anthropic's the second.
        response.headers["X-Request-Id"] = response.headers["Request-Id"] = record.id
        response.headers.update(rate_limit_headers(record.rate_limits))
        if names := ", ".join(record.ignored_fields):
            if len(names) > _MAX_IGNORED_FIELDS_CHARS:
                names = names[:_MAX_IGNORED_FIELDS_CHARS].rpartition(", ")[0] + ", ..."
            response.headers[IGNORED_FIELDS_HEADER] = names


def _as_refusal(request: web.Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OctavoError):
        return ApiError.from_grpc(error)
    if isinstance(error, web.HTTPException):
        return ApiError(error.status, f"{error.reason}: {request.method} {request.path}")
    if isinstance(error, ConnectionError):
        return ApiError(499, "the client has gone")
    logger.error("request %s failed", request[RECORD].id, exc_info=error)
    return ApiError(500, "the gateway failed; its log has the cause")
