"""The table of HTTP routes."""

from collections.abc import Awaitable, Callable
from functools import cache
from typing import NamedTuple

from aiohttp import web
from pydantic_core import to_json

from octavo.gateway.adapters import handlers as adapters
from octavo.gateway.adapters.rights import who_am_i
from octavo.gateway.console.files import serve_file
from octavo.gateway.console.status import get_status
from octavo.gateway.errors import ApiError
from octavo.gateway.operations.context import Call, Handler, Services
from octavo.gateway.operations.operation import Operation
from octavo.gateway.operations.schemas import Body, Json
from octavo.gateway.protocols import (
    chat,
    completions,
    description,
    embeddings,
    messages,
    models,
    monitoring,
    pins,
    scoring,
    speech,
    tokens,
    usage,
)
from octavo.gateway.protocols.responses import create, stored
from octavo_api.auth.key_files import Right


class Route(NamedTuple):
    """A route of the API. Its calls need a key with `right`, and count against the limits."""

    method: str
    path: str
    # An operation runs the model. Other routes are counted apart, so they answer when it is full.
    handler: type[Operation] | Handler
    right: Right = Right.USE
    error_body: Callable[[ApiError], Json] = ApiError.openai_body
    # This is the schema of the body, for /openapi.json. An operation has its own.
    body: type[Body] | None = None


class Probe(NamedTuple):
    """A GET route for monitoring or the console, which answers even when the gateway is full."""

    path: str
    handler: Callable[[web.Request, Services], Awaitable[web.StreamResponse]]
    # With None, it needs no key.
    right: Right | None


async def _openapi(call: Call) -> web.Response:
    return web.json_response(body=_openapi_json())


@cache
def _openapi_json() -> bytes:
    endpoints = []
    for route in ROUTES:
        body, takes_form = route.body, False
        if isinstance(route.handler, type) and issubclass(route.handler, Operation):
            body, takes_form = route.handler.schema, route.handler.takes_form
        endpoints.append(description.Endpoint(route.method, route.path, body, takes_form))
    endpoints += [description.Endpoint("GET", it.path, needs_key=bool(it.right)) for it in PROBES]
    return to_json(description.openapi_document(endpoints))


_ADAPTER = "/v1/adapters/{name:.+}"
ROUTES = (
    Route("POST", "/v1/chat/completions", chat.Chat),
    Route("POST", "/v1/completions", completions.Completions),
    Route("POST", "/v1/responses", create.Responses),
    Route(
        "POST",
        "/v1/responses/input_tokens",
        create.count_input_tokens,
        body=create.Responses.schema,
    ),
    Route("GET", "/v1/responses/{id}", stored.get_response),
    Route("DELETE", "/v1/responses/{id}", stored.delete_response),
    Route("POST", "/v1/responses/{id}/cancel", stored.cancel_response),
    Route("POST", "/v1/messages", messages.Messages, error_body=messages.error_body),
    Route(
        "POST",
        "/v1/messages/count_tokens",
        messages.count_tokens,
        error_body=messages.error_body,
        body=messages.Messages.schema,
    ),
    Route("POST", "/v1/embeddings", embeddings.Embeddings),
    Route("POST", "/rerank", scoring.Rerank),
    Route("POST", "/v1/rerank", scoring.Rerank),
    Route("POST", "/v2/rerank", scoring.RerankV2),
    Route("POST", "/score", scoring.Score),
    Route("POST", "/v1/score", scoring.Score),
    Route("POST", "/classify", scoring.Classify),
    Route("POST", "/v1/audio/transcriptions", speech.Transcriptions),
    Route("POST", "/v1/audio/translations", speech.Translations),
    Route("POST", "/tokenize", tokens.tokenize, body=tokens.TokenizeBody),
    Route("POST", "/detokenize", tokens.detokenize, body=tokens.DetokenizeBody),
    Route("DELETE", "/v1/pins/{id}", pins.unpin),
    Route("GET", "/version", description.get_version),
    Route("GET", "/openapi.json", _openapi),
    Route("GET", "/v1/models", models.list_models),
    Route("GET", "/v1/models/{model:.+}", models.get_model),
    Route("GET", "/v1/usage", usage.get_usage),
    Route("GET", "/v1/whoami", who_am_i),
    Route("GET", "/v1/adapters", adapters.list_adapters),
    Route("GET", _ADAPTER, adapters.get_adapter),
    Route("POST", "/v1/adapters", adapters.add_adapter, Right.MANAGE_ADAPTERS),
    Route("PUT", _ADAPTER, adapters.add_adapter, Right.MANAGE_ADAPTERS),
    Route("DELETE", _ADAPTER, adapters.remove_adapter, Right.MANAGE_ADAPTERS),
    Route("POST", f"{_ADAPTER}/rollback", adapters.roll_back, Right.MANAGE_ADAPTERS),
    Route("POST", f"{_ADAPTER}/split", adapters.split, Right.MANAGE_ADAPTERS),
    Route("POST", f"{_ADAPTER}/promote", adapters.promote, Right.MANAGE_ADAPTERS),
    Route("POST", "/v1/load_lora_adapter", adapters.load_lora_adapter, Right.ADMIN),
    Route("POST", "/v1/unload_lora_adapter", adapters.unload_lora_adapter, Right.MANAGE_ADAPTERS),
)
PROBES = (
    Probe("/health", monitoring.health, None),
    Probe("/health/live", monitoring.liveness, None),
    Probe("/metrics", monitoring.metrics, Right.MONITOR),
    Probe("/v1/status", get_status, Right.MONITOR),
    Probe("/", serve_file, None),
    Probe("/console/{file}", serve_file, None),
)
