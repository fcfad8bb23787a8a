"""Serves /v1/models."""

import time

from aiohttp import web

from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.errors import ApiError, is_unknown_adapter
from octavo.gateway.operations.context import Call
from octavo.gateway.operations.schemas import Json
from octavo_api.errors import OctavoError

_START_TIME = int(time.time())


async def list_models(call: Call) -> web.Response:
    model = call.services.scheduler.backend().model
    names = dict.fromkeys([*model.names, *await _adapter_names(call, model)])
    return web.json_response({"object": "list", "data": [_card(model, name) for name in names]})


async def get_model(call: Call) -> web.Response:
    model, name = call.services.scheduler.backend().model, call.request.match_info["model"]
    if not (
        name in model.names or (name.isprintable() and await _adapter_names(call, model, name))
    ):
        raise ApiError.no_model(name)
    return web.json_response(_card(model, name))


async def _adapter_names(call: Call, model: ServedModel, only: str = "") -> list[str]:
    if not model.info.lora_modules:
        return []
    try:
        return await call.services.scheduler.adapter_names(only, call.tenant)
    except OctavoError as error:
        if is_unknown_adapter(error):
            return []
        raise


def _card(model: ServedModel, name: str) -> Json:
    encoder = model.info.model_config.encoder
    return {
        "id": name,
        "object": "model",
        "created": _START_TIME,
        "owned_by": "octavo",
        "parent": None if name in model.names else model.names[0],
        "max_model_len": model.info.max_model_len,
        "vocab_size": model.info.vocab_size,
        **({"max_encoder_tokens": encoder.max_tokens} if model.has_encoder else {}),
    }
