"""Takes an operation from its HTTP request's body to its answer, in the same way for them all."""

import asyncio
from contextlib import ExitStack, nullcontext
from typing import TypeVar, cast

from aiohttp import web

from octavo.gateway.backend.exchange import Exchange
from octavo.gateway.errors import ApiError, is_unknown_adapter
from octavo.gateway.http.access import authorized, key_holder, text_header
from octavo.gateway.http.origins import VERSION_HEADER
from octavo.gateway.operations.context import Call
from octavo.gateway.operations.operation import Operation, RequestReader
from octavo.gateway.operations.parsing import BodyParser
from octavo.gateway.operations.replies import Reply, StalledError
from octavo.gateway.operations.text import TextOperation
from octavo_api.auth.authenticator import CallerRefusedError
from octavo_api.auth.key_files import Right
from octavo_api.errors import OctavoError
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.open_bytes import open_bytes
from octavo_api.wire.prompt_batches import num_prompts

# A request of more bytes than this goes to the scheduler on the bulk transport.
_BULK_BYTES = 256 << 10
_CONVERSATION_HEADER = "X-Octavo-Conversation"
_PARSER = BodyParser()
# The event loop keeps only weak references to its tasks.
_BACKGROUND_TASKS: set[asyncio.Task[None]] = set()

Op = TypeVar("Op", bound=RequestReader)


async def run_operation(kind: type[Operation], call: Call) -> web.StreamResponse:
    operation = await read_operation(kind, call)
    while True:
        try:
            requests = await _prepare(call, operation)
            await operation.settle(requests)
            return await _answer(call, operation, requests)
        except OctavoError as error:
            recover_or_raise(operation, error)


async def read_operation(kind: type[Op], call: Call) -> Op:
    data, record, services = await call.read_body(), call.record, call.services
    model = services.scheduler.backend().model
    if kind.model_kind:
        model.require(kind.model_kind)
    content_type = call.request.headers.get("Content-Type", "")
    try:
        operation = await _PARSER.parse(kind, content_type, data, model, call.tenant)
    except ApiError as refusal:
        if refusal.refused_fields:
            services.telemetry.log_refused_fields(record, call.tenant, refusal.refused_fields)
        raise
    operation.services, operation.rate_limits = services, record.rate_limits
    operation.hold_bytes = lambda count: call.ticket.hold(call.request.content.total_bytes + count)
    if isinstance(operation, TextOperation) and operation.request.HasField("lora"):
        lora = operation.request.lora
        lora.conversation_id = lora.conversation_id or text_header(
            call.request, _CONVERSATION_HEADER
        )
    record.facts["request_id"], record.ignored_fields = operation.id, operation.ignored_fields
    services.telemetry.log_ignored_fields(call.tenant, operation.ignored_fields)
    try:
        await operation.fill_in()
    except OctavoError as error:
        raise ApiError.from_grpc(error, operation.params) from None
    return cast(Op, operation)


def recover_or_raise(operation: Operation, error: OctavoError) -> None:
    """Returns if the operation can be tried again, and otherwise raises the client's error."""
    if error.field.startswith(("lora", "name", "adapter")) and is_unknown_adapter(error):
        raise ApiError.no_model(operation.model_name) from None
    if not operation.recover_from(error):
        raise ApiError.from_grpc(error, operation.params) from None


async def _prepare(call: Call, operation: Operation) -> list[GenerateRequest]:
    # Count the bytes before and after. A batch of prompts knows its size before its requests are
    # built, and audio only afterwards.
    call.ticket.hold(_num_bytes(call, operation))
    requests = await operation.prepare()
    call.ticket.hold(_num_bytes(call, operation))
    for index, request in enumerate(requests):
        request.tenant, request.traceparent = operation.tenant, call.record.traceparent
        request.request_id = f"{operation.id}-{index}" if len(requests) > 1 else operation.id
        request.batch_id = operation.id
    _require_room(requests, operation)
    first, scheduler = requests[0], call.services.scheduler
    spells_tokens = first.output.logprobs or first.output.prompt_token_ids
    if first.lora.name and (len(requests) > 1 or spells_tokens):
        # An answer names one version, so neither a split nor an upload may divide its prompts.
        digest = await scheduler.adapter_version(first)
        for request in requests:
            request.lora.digest = digest
        if spells_tokens:
            info = await scheduler.adapter_info(first.lora.name, digest, call.tenant)
            operation.model = operation.model.with_added_tokens(info)
    return requests


async def _answer(
    call: Call, operation: Operation, requests: list[GenerateRequest]
) -> web.StreamResponse:
    record, backend = call.record, call.services.scheduler.backend()
    is_bulk = _num_bytes(call, operation) > _BULK_BYTES
    transport = backend.bulk_transport if is_bulk else backend.transport
    exchange = Exchange(
        transport, requests, operation.n, operation.model.has_encoder, record.rate_limits
    )
    if operation.is_background:
        return await _answer_in_background(call, operation, exchange)
    with exchange:
        reply = Reply(call.request, operation, exchange, call.services.settings)
        try:
            if operation.is_streamed:
                await reply.send_events()
            else:
                await exchange.wait_until_ended()
                await operation.follow_up(exchange)
                await reply.send_whole()
            record.status = reply.late_error.status if reply.late_error else 200
        except ConnectionError as error:
            record.status = 408 if isinstance(error, StalledError) else 499
        except OctavoError as error:
            counts = list(map(num_prompts, requests))
            if exchange.failed_index is not None and sum(counts) > 1:
                operation.blame(sum(counts[: exchange.failed_index]) + error.prompt_index)
            raise
        record.facts["output_tokens"] = exchange.num_output_tokens
    return reply.response


async def _answer_in_background(
    call: Call, operation: Operation, exchange: Exchange
) -> web.StreamResponse:
    """Answers at once. The operation counts against the limits, and needs its key, to its end."""

    async def finish(resources: ExitStack) -> None:
        request, authenticator = call.request, call.services.authenticator
        key = (
            authorized(request, authenticator, Right.USE) if key_holder(request) else nullcontext()
        )
        with resources:
            try:
                async with key:
                    await operation.finish_in_background(exchange)
            except ApiError as error:
                await operation.fail_in_background(error)
            except CallerRefusedError as error:
                await operation.fail_in_background(ApiError.from_grpc(error))

    with ExitStack() as resources:
        resources.enter_context(exchange)
        await exchange.wait_until_accepted()
        body = await operation.start_in_background()
        resources.enter_context(call.resources.pop_all())
        task = asyncio.create_task(finish(resources.pop_all()))
    _BACKGROUND_TASKS.add(task)
    task.add_done_callback(_BACKGROUND_TASKS.discard)
    return web.json_response(body=body, headers={VERSION_HEADER: exchange.version})


def _num_bytes(call: Call, operation: Operation) -> int:
    return call.request.content.total_bytes + operation.num_made_bytes


def _require_room(requests: list[GenerateRequest], operation: Operation) -> None:
    """Refuses a batch that could never fit the scheduler, whose own refusal would say to retry."""
    if len(requests) == 1:
        return
    num_bytes = sum(open_bytes(own, operation.n) for own in requests)
    for name, total in (("max_open_requests", len(requests)), ("max_open_bytes", num_bytes)):
        if total > (limit := getattr(operation.model.info, name)):
            problem = f"the batch needs {total}, and {name} is {limit}"
            raise ApiError.invalid(operation.batch_param, problem)
