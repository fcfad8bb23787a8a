"""Renders and tokenises a request's prompts off the event loop."""

import threading

from octavo_api.block_hash import salt_hash
from octavo_api.v1.request_pb2 import GenerateRequest
from scheduler_service.adapter import Adapter
from scheduler_service.admission.preprocessing_pool import PreprocessingPool
from scheduler_service.admission.prompts import Prompts, read_prompts
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.model.tokenizer import EncodeOptions


async def read_on_thread(
    pool: PreprocessingPool,
    request: GenerateRequest,
    adapter: Adapter | None,
    model: ServedModel,
    limits: RequestLimits,
) -> Prompts:
    """`model` is the base model, without the adapter's vocabulary."""

    def read(cancelled: threading.Event) -> Prompts:
        audience = salt_hash(b"text", request.tenant, request.kv_cache.cache_salt)
        options = EncodeOptions(adapter, audience=audience, cancelled=cancelled)
        return read_prompts(request, model.for_adapter(adapter), limits, options)

    parts = (request.prompt, request.encoder.prompt, request.multimodal)
    return await pool.run(request.tenant, sum(part.ByteSize() for part in parts), read)
