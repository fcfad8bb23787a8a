"""The input file's rows."""

from collections import Counter
from dataclasses import dataclass
from hashlib import blake2b
from json import dumps
from pathlib import Path
from typing import Any

from octavo.json_lines import parse_line, quote, read_lines, require_known

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_KEYS = ("custom_id", "method", "url", "body")


class BatchError(Exception):
    """The batch cannot start, or cannot go on."""


@dataclass(slots=True)
class Row:
    line: int
    # Of its contents, so that a resume knows it wherever it has moved to, unless it has changed.
    id: str = ""
    custom_id: str | int | None = None
    route: str = ""
    body: bytes = b""
    problem: str = ""


def read_rows(path: Path) -> list[Row]:
    try:
        lines = read_lines(path)
    except ValueError as error:
        raise BatchError(error) from None
    rows, first_lines, copies = [], dict[str | int, int](), Counter[bytes]()
    for number, text in lines:
        rows.append(row := Row(number))
        try:
            _fill(row, parse_line(text))
            assert row.custom_id is not None
            if (first := first_lines.setdefault(row.custom_id, number)) != number:
                raise ValueError(f"line {first} has the same custom_id")
            contents = dumps([row.custom_id, row.route]).encode() + row.body
        except ValueError as error:
            row.problem, contents = str(error), text.encode(errors="replace")
        copies[digest := blake2b(contents, digest_size=12).digest()] += 1
        row.id = f"batch_req_{digest.hex()}" + (f"_{copies[digest]}" if copies[digest] > 1 else "")
    if not rows:
        raise BatchError(f"{path} holds no requests")
    return rows


def _fill(row: Row, entry: dict[str, Any]) -> None:
    custom_id, method, route, body = map(entry.get, _KEYS)
    if type(custom_id) in (str, int) and custom_id != "":
        row.custom_id = custom_id
    require_known(entry, _KEYS)
    if row.custom_id is None:
        raise ValueError(f"custom_id must be some text, not {quote(custom_id)}")
    if str(method or "POST").strip().upper() != "POST":
        raise ValueError(f"method must be POST, not {quote(method)}")
    if route not in ROUTES:
        raise ValueError(f"url must be {' or '.join(ROUTES)}, not {quote(route)}")
    if not isinstance(body, dict):
        raise ValueError(f"body must be an object, not {quote(body)}")
    if body.get("stream"):
        raise ValueError("a batch cannot stream")
    try:
        row.route, row.body = route, dumps(body).encode()
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
