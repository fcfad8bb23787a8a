"""Turns the prompts of a request into token ids."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from octavo_api.errors import OctavoError
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.prompt_batches import prompts_in
from octavo_api.wire.scoring import is_pooled
from scheduler_service.admission import bounds
from scheduler_service.admission.encoder_rules import split_prompts
from scheduler_service.admission.media import Media
from scheduler_service.admission.multimodal_rules import has_multimodal, read_multimodal
from scheduler_service.admission.pooled_prompts import PooledPrompts
from scheduler_service.admission.prompt_ids import (
    TRUNCATION,
    read_prompt,
    read_with_images,
    refusing_excess,
)
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.model.tokenizer import NO_OPTIONS, EncodeOptions


class Prompts(NamedTuple):
    token_ids: "array[int]"  # The decoder reads these.
    # The encoder reads these, unless its input is features. Only a batch has more than one.
    encoder_ids: Sequence["array[int]"] = ()
    media: Media | None = None
    # These are the other prompts of a batch that a causal model embeds or scores.
    later_prompts: Sequence["array[int]"] = ()


def is_tokenized(request: pb.GenerateRequest) -> bool:
    """True if the prompts are token ids already, so that the event loop itself can read them."""
    kinds = {it.WhichOneof("kind") for it in (*prompts_in(request.prompt), request.encoder.prompt)}
    return kinds <= {None, "token_ids"} and not request.HasField("multimodal")


def read_prompts(
    request: pb.GenerateRequest,
    model: ServedModel,
    limits: RequestLimits,
    options: EncodeOptions = NO_OPTIONS,
) -> Prompts:
    """A text that is far too long is refused without being tokenised to its end."""
    encoder_prompt, decoder_prompt = split_prompts(request, model)
    encoder_ids = []
    if is_pooled(request):
        prompts = prompts_in(encoder_prompt or request.prompt)
        encoder_ids = PooledPrompts(request, model, limits, options).read(prompts)
        if not model.encoder:
            return Prompts(encoder_ids[0], later_prompts=encoder_ids[1:])
    elif encoder_prompt is not None:
        limit, truncates = limits.max_encoder_tokens, request.encoder.truncate
        own = replace(options, max_tokens=limit, truncates=truncates)
        field = "encoder.prompt" if request.encoder.HasField("prompt") else "prompt"
        with refusing_excess(field, limit, "for the encoder"):
            token_ids = read_prompt(encoder_prompt, model, own)
        if truncates and len(token_ids) > limit:
            # The last token is the tokenizer's closing token.
            token_ids = token_ids[: limit - 1] + token_ids[-1:]
        bounds.ids_below(field, token_ids, model.vocab_size)
        encoder_ids = [token_ids]
    limit = limits.max_model_len - 1
    with refusing_excess("prompt", limit, f"under the context limit of {limit + 1}"):
        token_ids, media = _read_for_decoder(
            decoder_prompt, model, replace(options, max_tokens=limit)
        )
    if has_multimodal(request):
        if request.prompt.truncate_prompt_tokens:
            raise OctavoError.invalid(TRUNCATION, "cannot be used with multimodal input")
        media = read_multimodal(request.multimodal, token_ids, model)
    return Prompts(token_ids, encoder_ids, media)


def _read_for_decoder(
    prompt: pb.Prompt | None, model: ServedModel, options: EncodeOptions
) -> tuple["array[int]", Media | None]:
    if prompt is not None and not (model.encoder and prompt.HasField("text")):
        return read_with_images(prompt, model, options)
    assert model.encoder
    # A model without a decoder gets one token, which stands for the encoder's pass.
    token_ids = array("i", model.encoder.decoder_start_ids or [0])
    if prompt is not None and model.tokenizer:
        if prompt.add_special_tokens or prompt.truncate_prompt_tokens:
            raise OctavoError.invalid("prompt", "a decoder's text is neither wrapped nor truncated")
        token_ids += model.tokenizer.encode(prompt.text, options, add_special_tokens=False)
    return token_ids, None
