"""Converts images in chat messages, and a caller's own multimodal inputs, to request fields."""

import binascii
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from octavo_api.v1 import request_pb2 as pb

MULTIMODAL_OPTIONS = (
    *("multimodal_embedding", "multimodal_positions", "multimodal_lengths", "multimodal_hashes"),
    *("mrope_rotary_cos_sin", "mrope_position_deltas"),
)
# The server detects the format from the bytes, so the URL's media type is ignored.
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_MAX_HEAD_SIZE = 256


def read_data_url(url: str) -> bytes:
    if not (start := _DATA_URL.match(url)):
        raise ValueError("must be a URL like data:image/png;base64,...")
    try:
        return binascii.a2b_base64("".join(url[start.end() :].split()), strict_mode=True)
    except ValueError as error:
        raise ValueError(f"is not valid base64: {error}") from None


def content_fields(parts: Iterable[str | bytes]) -> dict[str, Any]:
    """Returns a ChatMessage's fields for texts and images. A newline joins adjacent texts."""
    own: list[pb.ContentPart] = []
    for is_text, group in groupby(parts, lambda part: isinstance(part, str)):
        run: list[Any] = list(group)
        if is_text:
            own.append(pb.ContentPart(text="\n".join(run)))
        else:
            own += [pb.ContentPart(image=image) for image in run]
    if any(part.HasField("image") for part in own):
        return {"parts": own}
    return {"content": own[0].text if own else ""}


def chat_message(message: Mapping[str, Any]) -> pb.ChatMessage:
    values = dict(message)
    if isinstance(values.get("content"), list | tuple):
        values.update(content_fields(map(_read_part, values.pop("content"))))
    return pb.ChatMessage(**values)


def _read_part(part: object) -> str | bytes:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image", "image": image} | {
            "type": "image_url",
            "image_url": {"url": image} | image,
        } if isinstance(image, str | bytes | bytearray):
            return read_data_url(image) if isinstance(image, str) else bytes(image)
        case {"type": str(kind)} if "audio" in kind or "video" in kind:
            raise ValueError(f"a chat takes no audio or video, so no part of type {kind!r}")
    raise ValueError(
        "a part must be {'type': 'text', 'text': TEXT}, {'type': 'image', 'image': IMAGE} or "
        "{'type': 'image_url', 'image_url': {'url': IMAGE}}, where IMAGE is bytes or a data URL"
    )


def multimodal_input(option: str, value: Any, prompt: pb.Prompt) -> pb.MultimodalInput:
    if option == "multimodal_embedding":
        rows = np.asarray(value, "<f4")
        if rows.ndim < 2 or not rows.size:
            raise ValueError(f"must have a row for each token, not the shape {list(rows.shape)}")
        value = rows.tobytes()
    elif option == "multimodal_hashes":
        value = [_hash_bytes(it) for it in value]
    elif option == "mrope_rotary_cos_sin":
        value = _needed_rotations(value, len(prompt.token_ids.ids))
    return pb.MultimodalInput(**{option.removeprefix("multimodal_"): value})


def _hash_bytes(value: Sequence[int] | bytes) -> bytes:
    if isinstance(value, bytes):
        return value
    return b"".join(int(word).to_bytes(4, "big", signed=word < 0) for word in value)


def _needed_rotations(table: ArrayLike, num_tokens: int) -> bytes:
    """Drops rows past the prompt. TensorRT-LLM's callers give more than fit in a message."""
    values = np.asarray(table, "<f4").ravel()
    if not values.size:
        raise ValueError("is empty")
    return values[: num_tokens * _MAX_HEAD_SIZE or None].tobytes()
