"""Turns one prompt into token ids."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from scheduler_service.admission.chat_images import count_images, read_chat_with_images
from scheduler_service.admission.media import Media
from scheduler_service.model.served_model import ServedModel
from scheduler_service.model.tokenizer import EncodeOptions, Tokenizer, TooManyTokensError

TRUNCATION = "prompt.truncate_prompt_tokens"


def read_prompt(prompt: pb.Prompt, model: ServedModel, options: EncodeOptions) -> "array[int]":
    return read_with_images(prompt, model, options)[0]


@contextmanager
def refusing_excess(field: str, limit: int | None, reason: str) -> Iterator[None]:
    try:
        yield
    except TooManyTokensError as error:
        problem = f"must have 1 to {limit} tokens {reason}, and has at least {error.num_tokens}"
        raise OctavoError.too_long(field, problem) from None


def read_with_images(
    prompt: pb.Prompt, model: ServedModel, options: EncodeOptions
) -> tuple["array[int]", Media | None]:
    if prompt.HasField("token_ids") or not model.tokenizer:
        return given_ids(prompt), None
    if count_images(prompt.chat):
        if prompt.add_special_tokens:
            raise OctavoError.invalid("prompt.add_special_tokens", "cannot be used with images")
        token_ids, media = read_chat_with_images(prompt.chat, model, options)
        if 0 < prompt.truncate_prompt_tokens < len(token_ids):
            raise OctavoError.invalid(TRUNCATION, "would cut a prompt that has images")
        return token_ids, media
    if prompt.truncate_prompt_tokens:
        options = replace(options, max_tokens=None)
    tokenizer, is_text = model.tokenizer, prompt.HasField("text")
    if is_text:
        text = prompt.text.lower() if model.config.encoder.lowercases else prompt.text
        token_ids = tokenizer.encode(text, options, add_special_tokens=False)
    else:
        token_ids = tokenizer.encode_prompt(prompt, options)
    return with_special_tokens(token_ids, prompt, tokenizer), None


def with_special_tokens(
    token_ids: "array[int]", prompt: pb.Prompt, tokenizer: Tokenizer
) -> "array[int]":
    """Cuts a text's or a chat's own ids and adds the special tokens, as the prompt asks."""
    is_given = prompt.HasField("add_special_tokens")
    if not (prompt.add_special_tokens if is_given else prompt.HasField("text")):
        return _truncated(token_ids, prompt)
    opening, closing = tokenizer.opening_ids, tokenizer.closing_ids
    return opening + _truncated(token_ids, prompt, len(opening) + len(closing)) + closing


def given_ids(prompt: pb.Prompt) -> "array[int]":
    # Going through NumPy saves making a Python integer of every id.
    token_ids = array("i", np.asarray(prompt.token_ids.ids, np.int32).tobytes())
    return _truncated(token_ids, prompt)


def _truncated(token_ids: "array[int]", prompt: pb.Prompt, num_added: int = 0) -> "array[int]":
    """Cuts the ids to the prompt's limit, less the special tokens that are yet to be added."""
    num_kept = prompt.truncate_prompt_tokens - num_added
    if not prompt.truncate_prompt_tokens or len(token_ids) <= num_kept:
        return token_ids
    if num_kept < 0:
        raise OctavoError.invalid(TRUNCATION, f"must leave room for {num_added} special tokens")
    return token_ids[:num_kept] if prompt.truncate_end else token_ids[len(token_ids) - num_kept :]
