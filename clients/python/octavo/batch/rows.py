"""The input file's rows."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from json import dumps
from pathlib import Path
from typing import Any

from octavo.openai_api.fields import ANSWER_CHANGING_FIELDS, FieldPolicy, safe_name
from octavo_api.json_lines import parse_line, quote, read_lines

ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
    "/classify",
)
_KEYS = ("custom_id", "method", "url", "body")
_MAX_LISTED_PROBLEMS = 8
_BODY_FIELDS = ANSWER_CHANGING_FIELDS["embedding"] | ANSWER_CHANGING_FIELDS["chat"]
_POLICY = FieldPolicy(_BODY_FIELDS, _KEYS, is_closed=False)
_intended_name = lru_cache(4096)(_POLICY.intended_name)


class BatchError(Exception):
    """The batch cannot start, or cannot go on."""


@dataclass(slots=True)
class Row:
    line: int
    # This is made from the row's contents, so a resumed batch recognises a row that has moved.
    id: str = ""
    custom_id: str | int | None = None
    route: str = ""
    body: bytes = b""
    problem: str = ""
    # The keys beside the body that were not read, and could not change the answer.
    ignored_keys: list[str] = field(default_factory=list)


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
    row.ignored_keys = _ignorable_keys(entry)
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


def _ignorable_keys(entry: dict[str, Any]) -> list[str]:
    """Raises ValueError for the keys that are misspelt, or that belong inside the body."""
    ignored, problems = [], []
    for key, value in entry.items():
        if key in _KEYS or value is None:
            continue
        intended = _intended_name(key)
        if intended in _KEYS:
            problems.append(f"{quote(key)} is not a key; did you mean {intended}?")
        elif _POLICY.objection(intended, key, entry) and not _repeats_body(entry, key):
            problems.append(f"{quote(key)} would change the answer, so it must be inside body")
        else:
            ignored.append(safe_name(key))
    if problems:
        raise ValueError("; ".join(problems[:_MAX_LISTED_PROBLEMS]))
    return ignored


def _repeats_body(entry: dict[str, Any], key: str) -> bool:
    return isinstance(body := entry.get("body"), dict) and body.get(key) == entry[key]
