"""Answers Tokenize and Detokenize. These functions run on a preprocessing thread."""

import threading

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.request_pb2 import TokenIds
from octavo_api.wire.limits import MAX_WORD_TOKENS
from scheduler_service.adapter import Adapter
from scheduler_service.admission import bounds
from scheduler_service.admission.prompt_ids import read_prompt
from scheduler_service.model.served_model import ServedModel
from scheduler_service.model.tokenizer import EncodeOptions, Tokenizer

# Copying ids into a response holds the GIL, so it is done this many at a time.
_IDS_PER_COPY = 1 << 16
_MAX_WORD_CHARS = 256
# The text of this many tokens fits in a message.
_MAX_SPELT_TOKENS = 1 << 20


def tokenize(
    request: pb.TokenizeRequest,
    model: ServedModel,
    adapter: Adapter | None,
    cancelled: threading.Event,
) -> pb.TokenizeResponse:
    if request.words:
        return _tokenize_words(request, _tokenizer_of(model, "words"))
    if request.prompt.HasField("pair"):
        raise OctavoError.invalid("prompt.pair", "can only be embedded or scored")
    response = pb.TokenizeResponse()
    token_ids = read_prompt(request.prompt, model, EncodeOptions(adapter, cancelled=cancelled))
    bounds.ids_below("prompt", token_ids, model.vocab_size)
    if request.return_pieces:
        bounds.at_most("prompt", len(token_ids), _MAX_SPELT_TOKENS, "tokens")
    for start in range(0, len(token_ids), _IDS_PER_COPY):
        run = token_ids[start : start + _IDS_PER_COPY]
        response.token_ids.extend(run)
        if request.return_pieces:
            tokenizer = _tokenizer_of(model, "return_pieces")
            response.pieces.extend([tokenizer.piece(token_id) for token_id in run])
    return response


def detokenize(request: pb.DetokenizeRequest, model: ServedModel) -> pb.DetokenizeResponse:
    tokenizer = _tokenizer_of(model, "token_ids")
    bounds.at_most("token_ids", len(request.token_ids), _MAX_SPELT_TOKENS, "ids")
    bounds.ids_below("token_ids", request.token_ids, model.vocab_size)
    return pb.DetokenizeResponse(text=tokenizer.decode_whole(request.token_ids[:]))


def _tokenize_words(request: pb.TokenizeRequest, tokenizer: Tokenizer) -> pb.TokenizeResponse:
    if request.HasField("prompt"):
        raise OctavoError.invalid("words", "cannot be used with a prompt")
    bounds.at_most("words", len(request.words), bounds.MAX_WORDS // 2, "words")
    spellings: dict[tuple[int, ...], None] = {}
    for word in request.words:
        bounds.at_most("words", len(word), _MAX_WORD_CHARS, "characters in a word")
        bare = word.lstrip(" ") or word
        for text in (bare, f" {bare}") if word else ("",):
            token_ids = tuple(tokenizer.encode(text, add_special_tokens=False))
            if not 0 < len(token_ids) <= MAX_WORD_TOKENS:
                raise OctavoError.invalid("words", f"each must have 1 to {MAX_WORD_TOKENS} tokens")
            spellings[token_ids] = None
    return pb.TokenizeResponse(words=[TokenIds(ids=token_ids) for token_ids in spellings])


def _tokenizer_of(model: ServedModel, field: str) -> Tokenizer:
    if not model.tokenizer:
        raise OctavoError.invalid(field, "the model has no tokenizer")
    return model.tokenizer
