"""Reads JSONL files as people save them: in any Unicode encoding, and plain or gzipped."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 256 << 20
_MAX_QUOTED_CHARS = 40
_GZIP_MAGIC = b"\x1f\x8b"
# No decoder gives half of a surrogate pair, so that can mark the bytes that it could not read.
_UNREADABLE = re.compile("[\udc80-\udcff]")

codecs.register_error("octavo.mark", lambda error: ("\udcff", error.end))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank with its number, or raise ValueError for a bad file."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek().startswith(_GZIP_MAGIC)
            data = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"cannot unzip {path}: {error}") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    # splitlines() would also split at characters that JSON allows inside a string.
    lines = io.StringIO(data.decode(json.detect_encoding(data), "octavo.mark"), newline=None)
    # Files that were joined have a byte-order mark at each joint.
    texts = (line.strip().strip("\ufeff\x1a") for line in lines)
    return ((number, text) for number, text in enumerate(texts, 1) if text)


def parse_line(text: str) -> dict[str, Any]:
    """Return the line's JSON object, or raise ValueError."""
    if _UNREADABLE.search(text):
        raise ValueError("not UTF-8 text; save the file as UTF-8")
    try:
        entry = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"expected one JSON object on each line: {problem}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    if not isinstance(entry, dict):
        raise ValueError(f"expected one JSON object on each line, not {quote(entry)}")
    return entry


def require_known(entry: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in entry:
        if key not in keys:
            raise ValueError(f"{quote(key)} is not a key; the keys are {', '.join(keys)}")


def quote(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "..."


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{quote(key)} is given twice")
        values[key] = value
    return values
