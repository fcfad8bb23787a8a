"""Sends a run's requests to any server that speaks OpenAI's API."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import aiohttp

from octavo.bench.driver import Driver, Run, Stream
from octavo.bench.workloads import BenchError, Workload
from octavo.client.completion import Completion, Usage
from octavo.client.request import Prompt
from octavo.openai_api.session import error_message, open_session

# This is assumed where a server does not give its vocabulary's size. Every real one is larger.
_SAFE_VOCAB_SIZE = 10_000
_PROBE_SECONDS = 0.25
_JSON = {"Content-Type": "application/json"}


class RemoteModel(NamedTuple):
    name: str
    vocab_size: int
    max_model_len: int | None


class HttpDriver(Driver):
    """`server` is the gRPC address behind the URL, if that is known."""

    def __init__(self, runner: asyncio.Runner, server: str, url: str, model: str | None) -> None:
        super().__init__(runner, server)
        self._url = url
        self.model = runner.run(self._describe(model))

    @asynccontextmanager
    async def _connect(self, workload: Workload, run: Run) -> AsyncIterator[Stream]:
        async def stream(prompt: Prompt, **options: Any) -> AsyncGenerator[Completion, None]:
            route, body = _request(prompt, options | dict(workload.options), self.model.name)
            if workload.file_jobs:
                # Random prompts are new in each run, and a file's are not.
                body["cache_salt"] = run.tenant
            sent = time.perf_counter()
            async with self._calling(session, "POST", route, body) as response:
                if response.status == 429 and workload.overload:
                    run.refusal_seconds.append(time.perf_counter() - sent)
                    return
                await self._require_success(response)
                async for piece in _pieces(response):
                    yield piece

        async with open_session({"X-Octavo-Tenant": run.tenant}) as session:
            prober = asyncio.create_task(self._probe(session, run)) if workload.overload else None
            try:
                yield stream
            finally:
                if prober:
                    prober.cancel()

    async def _probe(self, session: aiohttp.ClientSession, run: Run) -> None:
        while True:
            try:
                async with self._calling(session, "GET", "/health") as response:
                    run.health_checks.append(response.status == 200)
            except BenchError:
                run.health_checks.append(False)
            await asyncio.sleep(_PROBE_SECONDS)

    async def _describe(self, name: str | None) -> RemoteModel:
        async with open_session() as session, self._calling(session, "GET", "/v1/models") as reply:
            await self._require_success(reply)
            try:
                cards = {card["id"]: card for card in json.loads(await reply.read())["data"]}
                name = name or next(iter(cards))
            except (ValueError, LookupError, TypeError, StopIteration):
                raise BenchError(f"{self._url}/v1/models lists no model") from None
        card = cards.get(name, {})
        return RemoteModel(
            name, card.get("vocab_size", _SAFE_VOCAB_SIZE), card.get("max_model_len")
        )

    @asynccontextmanager
    async def _calling(
        self, session: aiohttp.ClientSession, method: str, route: str, body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        data = body and json.dumps(body, separators=(",", ":"))
        try:
            async with session.request(
                method, self._url + route, data=data, headers=_JSON
            ) as reply:
                yield reply
        except (aiohttp.ClientError, OSError) as error:
            raise BenchError(f"cannot use {self._url}: {str(error) or repr(error)}") from None

    async def _require_success(self, response: aiohttp.ClientResponse) -> None:
        if response.status != 200:
            message = error_message(await response.read())
            raise BenchError(f"{response.url} gave status {response.status}: {message}")


def _request(prompt: Prompt, options: dict[str, Any], model: str) -> tuple[str, dict[str, Any]]:
    adapter = options.pop("adapter")
    if options.pop("logprobs", False):
        options["logprobs"] = options.pop("top_logprobs", 0)
    if schema := options.pop("json_schema", None):
        described = {"name": "benchmark", "schema": schema}
        options["response_format"] = {"type": "json_schema", "json_schema": described}
    body = {
        "model": model if adapter is None else str(adapter),
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        **options,
    }
    if isinstance(prompt[0], dict):
        return "/v1/chat/completions", body | {"messages": prompt}
    return "/v1/completions", body | {"prompt": prompt}


async def _pieces(response: aiohttp.ClientResponse) -> AsyncIterator[Completion]:
    """A chunk does not say how many tokens it holds, so each stands for one until the usage."""
    usage = None
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        try:
            chunk = json.loads(data)
            if "error" in chunk:
                raise BenchError(f"{response.url} failed in mid-stream: {error_message(data)}")
            if any(map(_has_tokens, chunk.get("choices") or ())):
                yield Completion(token_ids=[0])
            if counts := chunk.get("usage"):
                num_cached = (counts.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                usage = Usage(counts["prompt_tokens"], num_cached, counts["completion_tokens"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BenchError(
                f"{response.url} sent a chunk that is not OpenAI's: {data[:200]!r}"
            ) from None
    if usage is None:
        raise BenchError(f"{response.url} sent no usage, so its tokens cannot be counted")
    yield Completion(usage=usage)


def _has_tokens(choice: dict[str, Any]) -> bool:
    """Some servers send a chat's role before its first token."""
    delta = choice.get("delta")
    is_bare = delta is not None and not any(v for k, v in delta.items() if k != "role")
    return bool(choice.get("finish_reason")) or not is_bare
