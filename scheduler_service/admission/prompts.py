"""From a request's prompts to token ids."""

from array import array
from typing import NamedTuple

import numpy as np

from octavo_api.v1 import request_pb2 as pb
from scheduler_service.admission.chat_images import count_images, read_chat_with_images
from scheduler_service.admission.encoder_rules import split_prompts
from scheduler_service.admission.media import Media
from scheduler_service.admission.multimodal_rules import has_multimodal, read_multimodal
from scheduler_service.model.served_model import ServedModel


class Prompts(NamedTuple):
    token_ids: "array[int]"  # the decoder's
    encoder_ids: "array[int] | None" = None
    media: Media | None = None


def is_tokenized(request: pb.GenerateRequest) -> bool:
    """If so, `read_prompts` is quick enough for the planner's thread."""
    kinds = {request.prompt.WhichOneof("kind"), request.encoder.prompt.WhichOneof("kind")}
    return kinds <= {None, "token_ids"} and not request.HasField("multimodal")


def read_prompts(request: pb.GenerateRequest, model: ServedModel) -> Prompts:
    if not (config := model.encoder):
        token_ids, media = _read_with_images(request.prompt, model)
        if has_multimodal(request):
            media = read_multimodal(request.multimodal, token_ids, model)
        return Prompts(token_ids, None, media)
    encoders, decoders = split_prompts(request, model)
    # With no decoder, one token stands for the encoder's pass.
    token_ids = array("i", config.decoder_start_ids or [0])
    if decoders is not None and decoders.HasField("text") and model.tokenizer:
        token_ids.extend(model.tokenizer.encode(decoders.text, add_special_tokens=False))
    elif decoders is not None:
        token_ids = read_prompt(decoders, model)
    return Prompts(token_ids, None if encoders is None else read_prompt(encoders, model))


def read_prompt(prompt: pb.Prompt, model: ServedModel) -> "array[int]":
    return _read_with_images(prompt, model)[0]


def _read_with_images(prompt: pb.Prompt, model: ServedModel) -> tuple["array[int]", Media | None]:
    if prompt.HasField("token_ids") or not model.tokenizer:
        # Through NumPy, protobuf makes no Python integers.
        return array("i", np.asarray(prompt.token_ids.ids, np.int32).tobytes()), None
    if count_images(prompt.chat):
        return read_chat_with_images(prompt.chat, model)
    if prompt.HasField("text") and model.config.encoder.lowercases:
        prompt = pb.Prompt(text=prompt.text.lower())
    return array("i", model.tokenizer.encode_prompt(prompt)), None
