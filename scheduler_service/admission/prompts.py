"""Turns the prompts of a request into token ids."""

from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.prompt_batches import prompts_in
from scheduler_service.admission.chat_images import count_images, read_chat_with_images
from scheduler_service.admission.embedding_batches import map_prompts
from scheduler_service.admission.encoder_rules import split_prompts
from scheduler_service.admission.media import Media
from scheduler_service.admission.multimodal_rules import has_multimodal, read_multimodal
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.model.tokenizer import NO_OPTIONS, EncodeOptions, TooManyTokensError

_TRUNCATION = "prompt.truncate_prompt_tokens"


class Prompts(NamedTuple):
    token_ids: "array[int]"  # The decoder reads these.
    # The encoder reads these, unless its input is features. Only a batch has more than one.
    encoder_ids: Sequence["array[int]"] = ()
    media: Media | None = None


def is_tokenized(request: pb.GenerateRequest) -> bool:
    """True if the prompts are token ids already, so that the event loop itself can read them."""
    kinds = {it.WhichOneof("kind") for it in (*prompts_in(request.prompt), request.encoder.prompt)}
    return kinds <= {None, "token_ids"} and not request.HasField("multimodal")


def read_prompts(
    request: pb.GenerateRequest,
    model: ServedModel,
    limits: RequestLimits | None = None,
    options: EncodeOptions = NO_OPTIONS,
) -> Prompts:
    """With `limits`, a text that is far too long is refused without being tokenised to its end."""
    encoder_prompt, decoder_prompt = split_prompts(request, model)
    encoder_ids = []
    if encoder_prompt is not None:
        limit = limits.max_encoder_tokens if limits else None
        own = replace(options, max_tokens=limit, truncates=request.encoder.truncate)
        field = "encoder.prompt" if request.encoder.HasField("prompt") else "prompt"

        def read(prompt: pb.Prompt) -> "array[int]":
            if prompt.HasField("token_ids"):
                return _given_ids(prompt)
            with _refusing_excess(field, limit, "for the encoder"):
                return read_prompt(prompt, model, own)

        encoder_ids = map_prompts(read, prompts_in(encoder_prompt))
    limit = limits.max_model_len - 1 if limits else None
    with _refusing_excess("prompt", limit, f"under the context limit of {limit and limit + 1}"):
        token_ids, media = _read_for_decoder(
            decoder_prompt, model, replace(options, max_tokens=limit)
        )
    if has_multimodal(request):
        if request.prompt.truncate_prompt_tokens:
            raise OctavoError.invalid(_TRUNCATION, "cannot be used with multimodal input")
        media = read_multimodal(request.multimodal, token_ids, model)
    return Prompts(token_ids, encoder_ids, media)


def read_prompt(prompt: pb.Prompt, model: ServedModel, options: EncodeOptions) -> "array[int]":
    return _read_with_images(prompt, model, options)[0]


@contextmanager
def _refusing_excess(field: str, limit: int | None, reason: str) -> Iterator[None]:
    try:
        yield
    except TooManyTokensError as error:
        problem = f"must have 1 to {limit} tokens {reason}, and has at least {error.num_tokens}"
        raise OctavoError.too_long(field, problem) from None


def _read_for_decoder(
    prompt: pb.Prompt | None, model: ServedModel, options: EncodeOptions
) -> tuple["array[int]", Media | None]:
    if prompt is not None and not (model.encoder and prompt.HasField("text")):
        return _read_with_images(prompt, model, options)
    assert model.encoder
    # A model without a decoder gets one token, which stands for the encoder's pass.
    token_ids = array("i", model.encoder.decoder_start_ids or [0])
    if prompt is not None and model.tokenizer:
        if prompt.add_special_tokens or prompt.truncate_prompt_tokens:
            raise OctavoError.invalid("prompt", "a decoder's text is neither wrapped nor truncated")
        token_ids += model.tokenizer.encode(prompt.text, options, add_special_tokens=False)
    return token_ids, None


def _read_with_images(
    prompt: pb.Prompt, model: ServedModel, options: EncodeOptions
) -> tuple["array[int]", Media | None]:
    if prompt.HasField("token_ids") or not model.tokenizer:
        return _given_ids(prompt), None
    if count_images(prompt.chat):
        if prompt.add_special_tokens:
            raise OctavoError.invalid("prompt.add_special_tokens", "cannot be used with images")
        token_ids, media = read_chat_with_images(prompt.chat, model, options)
        if 0 < prompt.truncate_prompt_tokens < len(token_ids):
            raise OctavoError.invalid(_TRUNCATION, "would cut a prompt that has images")
        return token_ids, media
    if prompt.truncate_prompt_tokens:
        options = replace(options, max_tokens=None)
    tokenizer, is_text = model.tokenizer, prompt.HasField("text")
    if is_text:
        text = prompt.text.lower() if model.config.encoder.lowercases else prompt.text
        token_ids = tokenizer.encode(text, options, add_special_tokens=False)
    else:
        token_ids = tokenizer.encode_prompt(prompt, options)
    if not (prompt.add_special_tokens if prompt.HasField("add_special_tokens") else is_text):
        return _truncated(token_ids, prompt), None
    opening, closing = tokenizer.opening_ids, tokenizer.closing_ids
    return opening + _truncated(token_ids, prompt, len(opening) + len(closing)) + closing, None


def _given_ids(prompt: pb.Prompt) -> "array[int]":
    # Going through NumPy saves making a Python integer of every id.
    token_ids = array("i", np.asarray(prompt.token_ids.ids, np.int32).tobytes())
    return _truncated(token_ids, prompt)


def _truncated(token_ids: "array[int]", prompt: pb.Prompt, num_added: int = 0) -> "array[int]":
    """Cuts the ids to the prompt's limit, less the special tokens that are yet to be added."""
    num_kept = prompt.truncate_prompt_tokens - num_added
    if not prompt.truncate_prompt_tokens or len(token_ids) <= num_kept:
        return token_ids
    if num_kept < 0:
        raise OctavoError.invalid(_TRUNCATION, f"must leave room for {num_added} special tokens")
    return token_ids[:num_kept] if prompt.truncate_end else token_ids[len(token_ids) - num_kept :]
