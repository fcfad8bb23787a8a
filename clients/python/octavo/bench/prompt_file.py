"""Reads a JSONL file of prompts."""

import codecs
import io
import json
from pathlib import Path
from typing import Any

from octavo.bench.driver import BenchError
from octavo.bench.workloads import MAX_REQUESTS, Job
from octavo.client import Client
from octavo.request import Prompt
from octavo_api.errors import OctavoError

MAX_FILE_BYTES = 256 << 20
DEFAULT_OUTPUT_TOKENS = 128
_KEYS = ("prompt", "messages", "max_tokens", "adapter")
_MAX_QUOTED_CHARS = 40


def read_prompts(path: Path) -> list[Job]:
    jobs: list[Job] = []
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(io.StringIO(_read_text(path), newline=None), 1):
        # Files that were joined have a byte-order mark at each joint.
        if text := line.strip().strip("\ufeff\x1a"):
            source = f"{path}, line {number}"
            if len(jobs) == MAX_REQUESTS:
                raise BenchError(f"{source}: a file may hold at most {MAX_REQUESTS:,} prompts")
            try:
                jobs.append(_job(_parse(text), source))
            except ValueError as error:
                raise BenchError(f"{source}: {error}") from None
    if not jobs:
        raise BenchError(f"{path} holds no prompts")
    return jobs


def check_prompts(client: Client, jobs: list[Job]) -> None:
    """Finds a line that the server would refuse, before any time goes into runs."""
    limit = client.model_info().max_model_len
    for job in jobs:
        try:
            length = len(client.tokenize(job.prompt))
        except OctavoError as error:
            raise BenchError(f"{job.source}: {error}") from None
        if length + job.num_output_tokens > limit:
            raise BenchError(
                f"{job.source}: {length} prompt and {job.num_output_tokens} output tokens exceed "
                f"the context limit of {limit}"
            )


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise BenchError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
    encoding = json.detect_encoding(data)
    if encoding == "utf-8-sig":
        # That codec counts an error's position from after the mark.
        data, encoding = data.removeprefix(codecs.BOM_UTF8), "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        before = io.StringIO(data[: error.start].decode(encoding, "replace"), newline=None)
        number = before.read().count("\n") + 1
        raise BenchError(
            f"{path}, line {number}: not {encoding.upper()} text; save the file as UTF-8"
        ) from None


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(f"expected one JSON object on each line: {problem}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"{_quote(key)} is given twice")
        values[key] = value
    return values


def _job(entry: Any, source: str) -> Job:
    if not isinstance(entry, dict):
        raise ValueError(f"expected one JSON object on each line, not {_quote(entry)}")
    for key in entry:
        if key not in _KEYS:
            raise ValueError(f"{_quote(key)} is not a key; the keys are {', '.join(_KEYS)}")
    # A table that is exported writes null for a missing value, and then 8.0 for 8.
    given = {key: value for key, value in entry.items() if value is not None}
    max_tokens = given.get("max_tokens", DEFAULT_OUTPUT_TOKENS)
    if type(max_tokens) is float and max_tokens.is_integer():
        max_tokens = int(max_tokens)
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError(f"max_tokens must be a whole number above 0, not {_quote(max_tokens)}")
    adapter = given.get("adapter")
    if adapter is not None and type(adapter) not in (str, int):
        raise ValueError(f"adapter must be a name or a task id, not {_quote(adapter)}")
    return Job(_prompt(given), max_tokens, None if adapter == "" else adapter, source)


def _prompt(given: dict[str, Any]) -> Prompt:
    if ("prompt" in given) == ("messages" in given):
        raise ValueError("give either prompt or messages")
    prompt: Prompt = given["prompt" if "prompt" in given else "messages"]
    items = prompt if isinstance(prompt, list) else []
    if "messages" in given:
        if not items or not all(map(_is_message, items)):
            raise ValueError("messages must be a list of objects with only a role and a content")
    elif not prompt or not (
        isinstance(prompt, str) or (items and all(type(item) is int for item in items))
    ):
        raise ValueError(f"prompt must be some text or a list of token ids, not {_quote(prompt)}")
    return prompt


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and item.keys() == {"role", "content"}
        and all(isinstance(value, str) for value in item.values())
    )


def _quote(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "..."
