"""The HTTP routes."""

import logging
import time
from contextlib import suppress
from functools import partial

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler

from octavo.gateway.backend.exchange import Exchange
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError
from octavo.gateway.http.access import key_check, tenant_of
from octavo.gateway.http.admission import RequestLimiter, Ticket
from octavo.gateway.http.origins import OriginPolicy
from octavo.gateway.http.telemetry import RECORD, RequestRecord, Telemetry
from octavo.gateway.protocols.chat import Chat
from octavo.gateway.protocols.completions import Completions
from octavo.gateway.protocols.embeddings import Embeddings
from octavo.gateway.operations.operation import Operation
from octavo.gateway.operations.parsing import BodyParser
from octavo.gateway.operations.replies import Reply, StalledError
from octavo.gateway.operations.schemas import Json
from octavo.gateway.protocols.speech import Transcriptions, Translations
from octavo.openai_api.fields import IGNORED_FIELDS_HEADER
from octavo_api.auth.authenticator import Authenticator
from octavo_api.errors import OctavoError
from octavo_api.runtime.process import wait_until
from octavo_api.settings.core import GatewaySettings
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.open_bytes import open_bytes

_OPERATIONS: dict[str, type[Operation]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": Chat,
    "/v1/embeddings": Embeddings,
    "/v1/audio/transcriptions": Transcriptions,
    "/v1/audio/translations": Translations,
}
# A request of more bytes than this goes to the scheduler on the bulk transport.
_BULK_BYTES = 256 << 10
# Proxies allow about 4 KiB for all the headers of an answer.
_MAX_IGNORED_FIELDS_CHARS = 1024
_Code = grpc.StatusCode
# A scheduler answers with one of these if an adapter's name is unknown or invalid, or if adapters
# are turned off.
_NO_SUCH_ADAPTER = (_Code.NOT_FOUND, _Code.INVALID_ARGUMENT, _Code.FAILED_PRECONDITION)

logger = logging.getLogger(__name__)


class Routes:
    """Handles the gateway's HTTP requests."""

    def __init__(
        self, scheduler: SchedulerClient, settings: GatewaySettings, logs_requests: bool
    ) -> None:
        self._scheduler = scheduler
        self._settings = settings
        self._admission = admission = RequestLimiter(settings)
        self._telemetry = Telemetry(lambda: admission.num_open, logs_requests)
        self._parser = BodyParser()
        self._start_time = int(time.time())

    def application(self, authenticator: Authenticator, origins: OriginPolicy) -> web.Application:
        app = web.Application(middlewares=[self._observe, origins.check])
        if authenticator.has_keys:
            app.middlewares.append(key_check(authenticator))
        app.on_response_prepare.extend([_add_headers, origins.add_cors_headers])
        for route, kind in _OPERATIONS.items():
            app.router.add_post(route, partial(self._operate, kind))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{model:.+}", self._model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/health/live", self._liveness)
        app.router.add_get("/metrics", self._metrics)
        return app

    async def drain(self, seconds: float) -> None:
        """Refuses new requests, and waits up to `seconds` for the open ones to finish."""
        self._admission.is_draining = True
        await wait_until(lambda: not self._admission.num_open, seconds)

    @web.middleware
    async def _observe(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turns exceptions into error responses, and reports every request to telemetry.

        aiohttp cancels the handler when a client disconnects, so cancellation must pass through.
        """
        record = request[RECORD] = RequestRecord(request)
        try:
            response = await handler(request)
            if not response.prepared:
                record.status = response.status
        except Exception as error:
            refusal = _as_refusal(request, error)
            record.status = refusal.status
            response = web.json_response(
                refusal.body, status=record.status, headers=refusal.headers
            )
            if request.writer.output_size and request.transport:
                # Part of a response has been sent already, so the error cannot follow it.
                request.transport.abort()
        finally:
            self._telemetry.report(record)
        return response

    async def _operate(self, kind: type[Operation], request: web.Request) -> web.StreamResponse:
        tenant = tenant_of(request)
        with self._admission.admit(tenant) as ticket:
            operation = await self._read(kind, request, tenant, ticket)
            while True:
                try:
                    messages = await self._prepare(request, operation, ticket)
                    await operation.settle(messages, self._scheduler)
                    return await self._answer(request, operation, messages)
                except OctavoError as error:
                    if error.field.startswith(("lora", "name")) and error.code in _NO_SUCH_ADAPTER:
                        raise ApiError.no_model(operation.model_name) from None
                    if not operation.recover_from(error):
                        raise ApiError.from_grpc(error, operation.params) from None

    async def _read(
        self, kind: type[Operation], request: web.Request, tenant: str, ticket: Ticket
    ) -> Operation:
        data, record = await self._admission.read_body(request, ticket), request[RECORD]
        model, content_type = (
            self._scheduler.backend().model,
            request.headers.get("Content-Type", ""),
        )
        model.require(kind.model_kind)
        try:
            operation = await self._parser.parse(kind, content_type, data, model, tenant)
        except ApiError as refusal:
            if refusal.refused_fields:
                self._telemetry.log_refused_fields(record, tenant, refusal.refused_fields)
            raise
        record.facts["request_id"], record.ignored_fields = operation.id, operation.ignored_fields
        self._telemetry.log_ignored_fields(tenant, operation.ignored_fields)
        return operation

    async def _prepare(
        self, request: web.Request, operation: Operation, ticket: Ticket
    ) -> list[GenerateRequest]:
        # Count the bytes before and after. A batch of prompts knows its size before its requests
        # are built, and audio only afterwards.
        ticket.hold(request.content.total_bytes + operation.num_made_bytes)
        messages = await operation.prepare(self._scheduler)
        ticket.hold(request.content.total_bytes + operation.num_made_bytes)
        for index, message in enumerate(messages):
            message.tenant, message.traceparent = operation.tenant, request[RECORD].traceparent
            message.request_id = f"{operation.id}-{index}" if len(messages) > 1 else operation.id
        _require_room(messages, operation)
        return messages

    async def _answer(
        self, request: web.Request, operation: Operation, messages: list[GenerateRequest]
    ) -> web.StreamResponse:
        record, backend = request[RECORD], self._scheduler.backend()
        is_bulk = request.content.total_bytes + operation.num_made_bytes > _BULK_BYTES
        transport = backend.bulk_transport if is_bulk else backend.transport
        with Exchange(transport, messages, operation.n, operation.model.has_encoder) as exchange:
            reply = Reply(request, operation, exchange, self._settings)
            try:
                if operation.is_streamed:
                    await reply.send_events()
                else:
                    await exchange.wait_until_ended()
                    await operation.follow_up(exchange, self._scheduler)
                    await reply.send_whole()
                record.status = reply.late_error.status if reply.late_error else 200
            except ConnectionError as error:
                record.status = 408 if isinstance(error, StalledError) else 499
            except OctavoError:
                if exchange.failed_index is not None and len(messages) > 1:
                    operation.blame(exchange.failed_index)
                raise
            record.facts["output_tokens"] = exchange.num_output_tokens
        return reply.response

    async def _models(self, request: web.Request) -> web.Response:
        model = self._scheduler.backend().model
        names = dict.fromkeys([*model.names, *await self._adapter_names(request, model)])
        return web.json_response({"object": "list", "data": [self._card(model, n) for n in names]})

    async def _model(self, request: web.Request) -> web.Response:
        model, name = self._scheduler.backend().model, request.match_info["model"]
        is_known = name in model.names or (
            name.isprintable() and await self._adapter_names(request, model, name)
        )
        if not is_known:
            raise ApiError.no_model(name)
        return web.json_response(self._card(model, name))

    async def _adapter_names(
        self, request: web.Request, model: ServedModel, only: str = ""
    ) -> list[str]:
        tenant = tenant_of(request)
        try:
            return (
                await self._scheduler.adapter_names(only, tenant) if model.info.lora_modules else []
            )
        except OctavoError as error:
            if error.code in _NO_SUCH_ADAPTER:
                return []
            raise

    def _card(self, model: ServedModel, name: str) -> Json:
        encoder = model.info.model_config.encoder
        return {
            "id": name,
            "object": "model",
            "created": self._start_time,
            "owned_by": "octavo",
            "parent": None if name in model.names else model.names[0],
            "max_model_len": model.info.max_model_len,
            "vocab_size": model.info.vocab_size,
            **({"max_encoder_tokens": encoder.max_tokens} if model.has_encoder else {}),
        }

    async def _health(self, request: web.Request) -> web.Response:
        self._admission.require_open()
        self._scheduler.backend()
        try:
            status = await self._scheduler.status()
        except OctavoError as error:
            raise ApiError(503, f"the scheduler does not answer: {error}") from None
        limit = self._settings.health_stall_seconds
        live = [worker for worker in status.workers if worker.is_live]
        has_peer = any(peer.num_workers and not peer.problem for peer in status.peers)
        if not (has_peer or any(worker.seconds_without_progress < limit for worker in live)):
            problem = f"has finished a step for {limit:g} s" if live else "is live"
            raise ApiError(503, f"no worker {problem}")
        return web.json_response({"status": "ok"})

    async def _liveness(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        of_scheduler = ""
        with suppress(OctavoError):
            of_scheduler = await self._scheduler.metrics()
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=self._telemetry.text(of_scheduler).encode(), headers=headers)


def _require_room(messages: list[GenerateRequest], operation: Operation) -> None:
    """Refuses a batch that could never fit the scheduler, whose own refusal would say to retry."""
    if len(messages) == 1:
        return
    num_bytes = sum(open_bytes(own, operation.n) for own in messages)
    for name, total in (("max_open_requests", len(messages)), ("max_open_bytes", num_bytes)):
        if total > (limit := getattr(operation.model.info, name)):
            problem = f"the batch needs {total}, and {name} is {limit}"
            raise ApiError.invalid(operation.batch_param, problem)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):
        response.headers["X-Request-Id"] = record.id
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
