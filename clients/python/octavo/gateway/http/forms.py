"""Reads a multipart/form-data body. Only headers go to the email parser, which is slow."""

from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value
from typing import Any

from octavo.gateway.errors import ApiError

MAX_FIELDS = 32
_MAX_HEADER_BYTES = 4096
_FILE_FIELD = "file"


def parse_form(content_type: str, data: bytearray) -> dict[str, Any]:
    """The field `file` stays bytes, and those named NAME[] make a list. Empty text is absent."""
    header = Message()
    header["Content-Type"] = content_type
    boundary = header.get_boundary("")
    if header.get_content_type() != "multipart/form-data" or not (boundary and boundary.isascii()):
        raise ApiError(400, "Content-Type: must be multipart/form-data, with a boundary")
    _, *parts = (b"\r\n" + data).split(b"\r\n--" + boundary.encode(), MAX_FIELDS + 1)
    if not (parts and parts.pop().startswith(b"--")):
        raise ApiError(400, f"the form must close its boundary, after at most {MAX_FIELDS} fields")
    values: dict[str, Any] = {}
    for label, contents in map(_read_part, parts):
        name = label.removesuffix("[]")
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


def _read_part(part: bytes) -> tuple[str, bytes]:
    end = part.find(b"\r\n\r\n", 0, _MAX_HEADER_BYTES)
    headers = BytesHeaderParser().parsebytes(part[: max(end, 0)].lstrip())
    name = collapse_rfc2231_value(headers.get_param("name", "", "Content-Disposition"))
    if not (name and name.isprintable()):
        raise ApiError(400, f"each part of the form needs a name, in {_MAX_HEADER_BYTES} bytes")
    return name, part[end + 4 :]
