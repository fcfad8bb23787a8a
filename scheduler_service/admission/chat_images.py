"""Tokenises a chat that has images. Only their headers are read here; the worker decodes them."""

import math
from array import array
from hashlib import blake2b

import numpy as np

from octavo_api.errors import OctavoError
from octavo_api.media.image_files import ImageFile
from octavo_api.media.image_layout import Layout, layout_of
from octavo_api.v1 import request_pb2 as pb
from octavo_api.v1 import worker_pb2
from octavo_api.v1.executor_pb2 import ImageConfig
from octavo_api.wire.columns import pack_ints
from scheduler_service.admission import bounds
from scheduler_service.admission.media import Media
from scheduler_service.model.served_model import ServedModel
from scheduler_service.model.tokenizer import EncodeOptions, Tokenizer

MAX_IMAGES = 64
MAX_PARTS = 8192

_FIELD = "prompt.chat"
# Idefics3 and SmolVLM put these tokens around the tiles of an image.
_BORDER, _OVERVIEW = "<fake_token_around_image>", "<global-img>"


def count_images(chat: pb.Chat) -> int:
    return sum(part.HasField("image") for message in chat.messages for part in message.parts)


def check_parts(chat: pb.Chat, model: ServedModel) -> None:
    bounds.at_most(_FIELD, sum(len(it.parts) for it in chat.messages), MAX_PARTS, "parts")
    for message in chat.messages:
        if message.parts and message.content:
            raise OctavoError.invalid(_FIELD, "a message has both content and parts")
        if not all(part.WhichOneof("kind") for part in message.parts):
            raise OctavoError.invalid(_FIELD, "every part needs a text or an image")
    if (count := count_images(chat)) and not model.config.HasField("images"):
        reason = " under --language-model-only" * model.config.is_language_model_only
        raise OctavoError.invalid(_FIELD, f"{model.architecture} takes no images{reason}")
    bounds.at_most(_FIELD, count, MAX_IMAGES, "images")


def read_chat_with_images(
    chat: pb.Chat, model: ServedModel, options: EncodeOptions
) -> tuple["array[int]", Media]:
    config = model.config.images
    files = [it.image for message in chat.messages for it in message.parts if it.HasField("image")]
    layouts = [layout_of(ImageFile(data, n), config) for n, data in enumerate(files, 1)]
    brief = np.array(_encode(chat, layouts, model, options), np.int32)
    sizes = np.repeat([it.piece_tokens for it in layouts], [it.num_pieces for it in layouts])
    counts, is_piece = np.ones(len(brief), np.int64), brief == config.token_id
    if is_piece.sum() != len(sizes):
        raise OctavoError.invalid(_FIELD, "the model's tokenizer does not keep its image token")
    counts[is_piece] = sizes
    starts = (counts.cumsum() - counts)[is_piece]
    firsts = starts[np.cumsum([0, *(it.num_pieces for it in layouts[:-1])])].tolist()
    # An extra hash key on an image's first token is enough, since each block's hash covers the
    # blocks before it. Its last block then has no key, so a part of that block can be reused
    # without running the vision encoder.
    extra_keys = {
        place: b"i" + blake2b(data, digest_size=32).digest()
        for place, data in zip(firsts, files, strict=True)
    }
    media = Media(
        extra_keys,
        worker_pb2.AttachRequest(images=files, piece_starts=starts.tolist()),
        pack_ints(np.stack((starts, starts + sizes, sizes * config.merge_size**2), axis=1)),
        sum(3 * it.num_pieces * math.prod(it.piece) for it in layouts),
        tuple(map(range, starts, starts + sizes)) if config.is_bidirectional else (),
    )
    return array("i", brief.repeat(counts).tobytes()), media


def _encode(
    chat: pb.Chat, layouts: list[Layout], model: ServedModel, options: EncodeOptions
) -> "array[int]":
    """Returns the chat's ids, with a single image token for each piece of an image."""
    tokenizer, config = model.tokenizer, model.config.images
    assert tokenizer
    token = placeholder(model)
    if not token or tokenizer.mark(token) == token:
        raise OctavoError.invalid(_FIELD, "the model's tokenizer lacks its image token")
    rendered = tokenizer.chat.render(chat, options.adapter, options.cancelled, token)
    first, *texts = rendered.text.split(tokenizer.mark(token))
    if len(texts) != len(layouts):
        problem = (
            f"has {len(layouts)} images, and the chat template wrote {token} {len(texts)} times"
        )
        raise OctavoError.invalid(_FIELD, problem)
    spelt = (tokenizer.mark(_spell(it, config, tokenizer)) for it in layouts)
    text = first + "".join(image + after for image, after in zip(spelt, texts, strict=True))
    return tokenizer.encode_marked(rendered._replace(text=text), options)


def placeholder(model: ServedModel) -> str:
    """Returns the token that the model's chat template writes for an image."""
    config = model.config.images
    assert model.tokenizer
    is_start = config.markup == ImageConfig.MARKUP_GEMMA3
    return model.tokenizer.decode([config.start_token_id if is_start else config.token_id])


def _spell(layout: Layout, config: ImageConfig, tokenizer: Tokenizer) -> str:
    """Returns what replaces an image's placeholder, with one image token for each piece."""
    token = tokenizer.decode([config.token_id])
    if config.markup == ImageConfig.MARKUP_UNSPECIFIED:
        return _spell_tiles(layout, token) if config.tile_size else token
    start, end = (tokenizer.decode([it]) for it in (config.start_token_id, config.end_token_id))
    margin = "\n\n" if config.markup == ImageConfig.MARKUP_GEMMA3 else ""
    return margin + start + token + end + margin


def _spell_tiles(layout: Layout, token: str) -> str:
    columns, rows = (range(1, count + 1) for count in layout.tiles)
    lines = ["".join(f"{_BORDER}<row_{r}_col_{c}>{token}" for c in columns) for r in rows]
    whole = _BORDER + _OVERVIEW + token + _BORDER
    return "\n".join([*lines, "", whole]) if lines else whole
