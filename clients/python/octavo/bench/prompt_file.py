"""Reads a JSONL file of prompts."""

from pathlib import Path
from typing import Any

from octavo.bench.workloads import MAX_REQUESTS, BenchError, Job
from octavo.client.request import Prompt
from octavo.client.sync_client import Client
from octavo_api.errors import OctavoError
from octavo_api.json_lines import parse_line, quote, read_lines, require_known

DEFAULT_OUTPUT_TOKENS = 128
_KEYS = ("prompt", "messages", "max_tokens", "adapter")


def read_prompts(path: Path) -> list[Job]:
    jobs: list[Job] = []
    try:
        lines = read_lines(path)
    except ValueError as error:
        raise BenchError(error) from None
    for number, text in lines:
        source = f"{path}, line {number}"
        if len(jobs) == MAX_REQUESTS:
            raise BenchError(f"{source}: a file may hold at most {MAX_REQUESTS:,} prompts")
        try:
            jobs.append(_job(parse_line(text), source))
        except ValueError as error:
            raise BenchError(f"{source}: {error}") from None
    if not jobs:
        raise BenchError(f"{path} holds no prompts")
    return jobs


def check_prompts(client: Client, jobs: list[Job]) -> None:
    """Find a line that the server would refuse, before any time goes into runs."""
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


def _job(entry: dict[str, Any], source: str) -> Job:
    require_known(entry, _KEYS)
    # A table that is exported writes null for a missing value, and then 8.0 for 8.
    given = {key: value for key, value in entry.items() if value is not None}
    max_tokens = given.get("max_tokens", DEFAULT_OUTPUT_TOKENS)
    if type(max_tokens) is float and max_tokens.is_integer():
        max_tokens = int(max_tokens)
    if type(max_tokens) is not int or max_tokens < 1:
        raise ValueError(f"max_tokens must be a whole number above 0, not {quote(max_tokens)}")
    adapter = given.get("adapter")
    if adapter is not None and type(adapter) not in (str, int):
        raise ValueError(f"adapter must be a name or a task id, not {quote(adapter)}")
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
        raise ValueError(f"prompt must be some text or a list of token ids, not {quote(prompt)}")
    return prompt


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and item.keys() == {"role", "content"}
        and all(isinstance(value, str) for value in item.values())
    )
