"""The gRPC interceptor that authenticates every call, so handlers can trust a request's tenant."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from octavo_api.auth.authenticator import (
    SERVICE,
    Authenticator,
    acting_tenant,
    confine_usage,
    managed_tenant,
    require,
)
from octavo_api.auth.key_files import Caller, Right
from octavo_api.errors import OctavoError
from octavo_api.v1.adapter_pb2 import AddAdapterRequest, ListAdaptersRequest
from octavo_api.v1.executor_pb2 import MultiplexRequest
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.usage_pb2 import GetUsageRequest

EXECUTOR = "octavo_api.v1.Executor"
_FOR_TENANTS = (
    "Generate",
    "GenerateStream",
    "Multiplex",
    "Classify",
    "Score",
    "Rerank",
    "Cancel",
    "Tokenize",
    "Detokenize",
    "GetVocabulary",
    "GetModelInfo",
    "UnpinBlocks",
    "ListAdapters",
    "ResolveAdapter",
    "GetUsage",
)
_FOR_ADAPTER_MANAGERS = ("AddAdapter", "UpdateAdapter", "RemoveAdapter")
# These calls show the sizes and times of other tenants' requests, and the workers' addresses.
_FOR_MONITORS = ("GetStatus", "GetMetrics", "GetStats")
# A call that is not listed here needs an administrator's key.
_RIGHTS = {
    f"/{reflection.SERVICE_NAME}/ServerReflectionInfo": Right.USE,
    **{f"/{EXECUTOR}/{name}": Right.USE for name in _FOR_TENANTS},
    **{f"/{EXECUTOR}/{name}": Right.MANAGE_ADAPTERS for name in _FOR_ADAPTER_MANAGERS},
    **{f"/{EXECUTOR}/{name}": Right.MONITOR for name in _FOR_MONITORS},
}
_HEALTH = f"/{health.SERVICE_NAME}/"
_NAME_PROPERTIES = ("x509_subject_alternative_name", "x509_common_name")

_Context = grpc.aio.ServicerContext[Any, Any]
_Behaviour = Callable[[Any, _Context], Any]


class AuthInterceptor(grpc.aio.ServerInterceptor):
    """Checks each call and its messages. Responses do not pass through it, so they cost nothing."""

    def __init__(self, authenticator: Authenticator) -> None:
        self._authenticator = authenticator

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        method, authenticator = handler_call_details.method, self._authenticator
        handler = await continuation(handler_call_details)
        if method.startswith(_HEALTH):
            return handler
        authorization = str(dict(handler_call_details.invocation_metadata).get("authorization", ""))
        right = _RIGHTS.get(method, Right.ADMIN)
        # A certificate can be seen only from inside a handler.
        if authorization or not authenticator.mutual_tls.tls_client_ca:
            try:
                caller = authenticator.identify(authorization)
                require(caller, right, "this call")
            except OctavoError as refusal:
                # The refusal is a streaming handler whatever the call, so that no message is read
                # first.
                return grpc.stream_stream_rpc_method_handler(partial(_refuse, refusal))
            if caller is SERVICE:
                return handler
        if handler is None:
            return None
        kind = "_".join(
            "stream" if is_stream else "unary"
            for is_stream in (handler.request_streaming, handler.response_streaming)
        )
        behaviour = partial(
            self._serve, getattr(handler, kind), handler.request_streaming, authorization, right
        )
        return handler._replace(**{kind: behaviour})

    async def _serve(
        self,
        behaviour: _Behaviour,
        reads_stream: bool,
        authorization: str,
        right: Right,
        request: Any,
        context: _Context,
    ) -> Any:
        if not authorization and self._has_service_certificate(context):
            return await _run(behaviour, request, context)
        try:
            async with self._authenticator.admit(authorization, right) as caller:
                if reads_stream:
                    request = _confined(caller, request)
                else:
                    _confine(caller, request)
                return await _run(behaviour, request, context)
        except OctavoError as refusal:
            await refusal.abort(context)

    def _has_service_certificate(self, context: _Context) -> bool:
        properties, name = (
            context.auth_context(),
            self._authenticator.mutual_tls.tls_service_identity,
        )
        return any(name.encode() in properties.get(kind, ()) for kind in _NAME_PROPERTIES)


async def _refuse(refusal: OctavoError, messages: object, context: _Context) -> None:
    await refusal.abort(context)


async def _run(behaviour: _Behaviour, request: Any, context: _Context) -> Any:
    result = behaviour(request, context)
    if not inspect.isasyncgen(result):
        return await result
    # Reflection yields its responses.
    async for response in result:
        await context.write(response)
    return None


async def _confined(caller: Caller, messages: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """Checks each message. A refusal ends the whole stream, as only its handler may write to it."""
    async for message in messages:
        _confine(caller, message)
        yield message


def _confine(caller: Caller, message: Any) -> None:
    """Sets a message's tenant to the caller's, and refuses fields that need a higher right."""
    fields = message.DESCRIPTOR.fields_by_name
    if "tenant" in fields:
        message.tenant = acting_tenant(caller, message.tenant)
    if "manager" in fields:
        message.manager.tenant = managed_tenant(caller, message.manager.tenant, "manager.tenant")
        message.manager.identity = caller.identity
    if "is_relayed" in fields and message.is_relayed:
        # No key may set this, because a relayed request is neither metered nor rate-limited.
        problem = "is_relayed: only another scheduler may relay a request"
        raise OctavoError(grpc.StatusCode.PERMISSION_DENIED, problem, "is_relayed")
    if "batch_id" in fields and Right.ADMIN not in caller.right:
        message.ClearField("batch_id")
    if isinstance(message, MultiplexRequest):
        for start in message.starts:
            _confine(caller, start.request)
    elif isinstance(message, GenerateRequest) and message.lora.files:
        require(caller, Right.ADMIN, "sending an adapter's weights", "lora.files")
    elif isinstance(message, AddAdapterRequest) and message.HasField("sender"):
        message.sender = acting_tenant(caller, message.sender)
    elif isinstance(message, ListAdaptersRequest) and Right.ADMIN not in caller.right:
        message.is_for_tenant = True
    elif isinstance(message, GetUsageRequest):
        confine_usage(caller, message)
