"""Turns the bytes of a JSON body or of a form into values."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import BodyPartReader, MultipartReader, StreamReader
from aiohttp.base_protocol import BaseProtocol
from aiohttp.helpers import parse_mimetype
from aiohttp.http import HttpProcessingError
from pydantic_core import from_json

from octavo.gateway.errors import ApiError

# This is the JSON parser's own limit.
MAX_DEPTH = 200
# Validating an object or array costs far more than its size suggests, so their number is limited.
MAX_CONTAINERS = 1 << 15
MAX_FORM_FIELDS = 32
_MAX_PART_HEADERS, _MAX_PART_HEADER_BYTES = 8, 4096
_FILE_FIELD = "file"


def parse_json(data: bytes) -> Any:
    is_suspect = _num_containers(data) > MAX_CONTAINERS
    if is_suspect and _num_containers(_without_strings(data)) > MAX_CONTAINERS:
        raise ApiError(400, f"the body has more than {MAX_CONTAINERS} objects and arrays")
    try:
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        problem = f"the body is not valid JSON of at most {MAX_DEPTH} levels: {error}"
        raise ApiError(400, problem) from None


def _num_containers(data: bytes) -> int:
    return data.count(b"{") + data.count(b"[")


def _without_strings(data: bytes) -> bytes:
    # Joining text, unlike bytes, needs no memory for each piece.
    pieces = data.replace(b"\\\\", b"").replace(b'\\"', b"").decode("latin-1").split('"')
    return "".join(pieces[::2]).encode("latin-1")


async def parse_form(content_type: str, data: bytes) -> dict[str, Any]:
    """Returns the fields of a multipart form.

    `file` stays bytes, and empty text counts as absent. Parts named NAME[] or NAME[KEY] make a list
    called NAME.
    """
    values: dict[str, Any] = {}
    async for label, contents in _form_parts(content_type, data):
        name = label.partition("[")[0]
        try:
            value = contents if name == _FILE_FIELD else contents.decode()
        except UnicodeError:
            raise ApiError.invalid(name, "must be UTF-8 text") from None
        if name not in values:
            values[name] = value if name == label else [value]
        elif name != label and isinstance(values[name], list):
            values[name].append(value)
        else:
            raise ApiError.invalid(name, "is given twice")
    return {name: value for name, value in values.items() if value != ""}


async def _form_parts(content_type: str, data: bytes) -> AsyncIterator[tuple[str, bytes]]:
    kind, data = parse_mimetype(content_type), data.lstrip()
    boundary = kind.parameters.get("boundary", "")
    if (kind.type, kind.subtype) != ("multipart", "form-data") or not boundary:
        raise ApiError(400, "Content-Type: must be multipart/form-data, with a boundary")
    malformed = ApiError(400, "the form is malformed: it must open and close with its boundary")
    # The reader would pass over a preamble line by line, which takes seconds if it is long.
    if not data.startswith(b"--%s\r\n" % boundary.encode(errors="replace")):
        raise malformed
    try:
        reader = MultipartReader(
            {"Content-Type": content_type},
            _as_stream(data),
            max_field_size=_MAX_PART_HEADER_BYTES,
            max_headers=_MAX_PART_HEADERS,
        )
        for _ in range(MAX_FORM_FIELDS + 1):
            if (part := await reader.next()) is None:
                return
            if not (isinstance(part, BodyPartReader) and part.name and part.name.isprintable()):
                raise ApiError(400, "each part of the form needs a name")
            yield part.name, bytes(await part.read())
    except (ValueError, RuntimeError, AssertionError, HttpProcessingError):
        raise malformed from None
    raise ApiError(400, f"the form may have at most {MAX_FORM_FIELDS} fields")


def _as_stream(data: bytes) -> StreamReader:
    """Wraps a body that was already read, since aiohttp's reader limits neither size nor stalls."""
    loop = asyncio.get_running_loop()
    stream = StreamReader(BaseProtocol(loop), limit=len(data), loop=loop)
    stream.feed_data(data)
    stream.feed_eof()
    return stream
