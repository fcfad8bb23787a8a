"""Identifies a request's conversation, so that all its turns get the same version of an adapter."""

import hashlib

from octavo_api.v1.adapter_pb2 import ResolveAdapterRequest
from octavo_api.v1.request_pb2 import GenerateRequest, Prompt
from octavo_api.wire.prompt_batches import prompts_in

# A plain prompt does not show where its first turn ends, so its opening stands for that turn.
_OPENING_CHARS = 64
_OPENING_TOKENS = 16


def conversation_key(request: GenerateRequest) -> bytes:
    """Returns a hash that is the same for every turn of the request's conversation."""
    if request.lora.conversation_id:
        return hashlib.sha256(request.lora.conversation_id.encode()).digest()
    if request.encoder.features:
        return hashlib.sha256(request.encoder.features).digest()
    has_encoder_prompt = request.encoder.HasField("prompt")
    return prompt_key(request.encoder.prompt if has_encoder_prompt else request.prompt)


def version_question(request: GenerateRequest) -> ResolveAdapterRequest | None:
    """Asks which version a request would get, or is None if no name leaves that open."""
    lora = request.lora
    if not request.HasField("lora") or lora.digest or lora.files:
        return None
    return ResolveAdapterRequest(
        name=str(lora.task_id) if lora.HasField("task_id") else lora.name,
        tenant=request.tenant,
        conversation_key=conversation_key(request),
    )


def prompt_key(prompt: Prompt) -> bytes:
    """Hashes the part of a prompt that later turns repeat.

    For a chat that is the first user message. The system message is left out, because many
    conversations share it, and agents rewrite it on each turn with the time or their state.
    """
    if prompt.batch.prompts:
        prompt = prompt.batch.prompts[0]
    prompt = next(iter(prompts_in(prompt)), prompt)
    key = hashlib.sha256((prompt.text or prompt.pair.first)[:_OPENING_CHARS].encode())
    key.update(repr(prompt.token_ids.ids[:_OPENING_TOKENS]).encode())
    messages = prompt.chat.messages
    if messages:
        first = next((message for message in messages if message.role == "user"), messages[0])
        key.update(first.content.encode())
        for part in first.parts:
            key.update(part.image or part.text.encode())
    return key.digest()
