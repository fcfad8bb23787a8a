"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from operator import methodcaller
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, overload

from octavo.audio.decoding import Audio
from octavo.client import scoring
from octavo.client.adapter_files import AdapterSource
from octavo.client.completion import Completion, Logits
from octavo.client.embedding import Inputs, embedding_requests, embeddings_of
from octavo.client.multiplexer import Multiplexer
from octavo.client.request import (
    DEFAULT_SERVER,
    Options,
    Prompt,
    build_prompt,
    build_request,
    build_requests,
    is_many,
    needs_streaming,
)
from octavo.client.scoring import Classification, RankedDocument, ScoringOptions
from octavo.client.sync_client import MAX_OPEN_REQUESTS, Client
from octavo.client.transcription import SpeechOptions, Transcript, Transcription
from octavo.client.transport.errors import octavo_errors
from octavo.client.transport.servers import RetryState, Servers
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials, open_async_channel
from octavo_api.v1 import adapter_pb2, kv_pb2, stats_pb2, usage_pb2
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.conversation import version_question
from octavo_api.wire.usage import DEFAULT_GROUPS, Time, usage_query

if TYPE_CHECKING:
    from octavo_api.v1.executor_pb2_grpc import ExecutorAsyncStub

T = TypeVar("T")


class AsyncClient:
    """An asyncio client of a scheduler's gRPC API.

    Create it inside the event loop that will use it. A call that fails raises OctavoError.
    """

    def __init__(
        self,
        server: str | Sequence[str] = DEFAULT_SERVER,
        *,
        tenant: str = "",
        credentials: Credentials | None = None,
        resume_seconds: float | None = None,
    ) -> None:
        """Takes the same arguments as Client."""
        self._servers = servers = Servers(server, credentials, resume_seconds)
        self._channels = {
            it: open_async_channel(it, servers.credentials) for it in servers.addresses
        }
        self._stubs = {it: ExecutorStub(channel) for it, channel in self._channels.items()}
        self._tenant = tenant

    @overload
    async def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt | None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion: ...

    @overload
    async def generate(
        self, prompt: Sequence[Prompt], *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...

    async def generate(
        self, prompt: Any, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """Returns the completion of a prompt, or a list of them for a list of prompts.

        A prompt is text, token ids or chat messages. `timeout` is in seconds, and applies to each
        prompt separately.
        """
        if is_many(prompt):
            requests = build_requests(prompt, options, self._tenant)
            if needs_streaming(requests[0]):
                return [await self.generate(it, timeout=timeout, **options) for it in prompt]
            return await self._generate_all(requests, timeout)
        request = build_request(prompt, options, self._tenant)
        # Only a streamed request can resume from the tokens that a lost scheduler had sent.
        if needs_streaming(request) or self._servers.resume_seconds:
            options["in_bulk"] = True
            async with aclosing(self.stream(prompt, timeout=timeout, **options)) as pieces:
                return Completion.join([piece async for piece in pieces])
        response = await self._call(lambda stub: stub.Generate(request, timeout=timeout))
        return Completion.join(Completion.split(response))

    async def stream(
        self, prompt: Prompt | None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        """Yields the completion of a prompt in pieces, as it is generated.

        The request starts when the first piece is asked for. Closing the generator cancels it.
        """
        request, servers = build_request(prompt, options, self._tenant), self._servers
        retries = RetryState(request, servers.resume_seconds, timeout)
        while True:
            address, has_ended = servers.current, False
            call = self._stubs[address].GenerateStream(retries.request, timeout=retries.timeout)
            try:
                with octavo_errors():
                    async for response in call:
                        retries.note(response)
                        has_ended = response.HasField("usage")
                        for piece in Completion.split(response):
                            yield piece
                return
            except OctavoError as error:
                if has_ended:
                    return
                servers.fail_over_if_lost(address, error)
                await asyncio.sleep(retries.pause_after(error))
            finally:
                call.cancel()

    async def embed(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Logits:
        """Returns a prompt's embedding, or a matrix with a row for each of a list of prompts.

        Short prompts travel in batches. `timeout` is in seconds, and applies to each batch.
        """
        requests = embedding_requests(inputs, options, self._tenant)
        if options.get("adapter") is not None:
            requests = list(requests)
            if len(requests) > 1:
                await self._pin_version(requests, timeout)
        return embeddings_of(inputs, await self._generate_all(requests, timeout))

    @overload
    async def classify(  # type: ignore[overload-overlap]
        self,
        inputs: scoring.Input,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Classification: ...

    @overload
    async def classify(
        self,
        inputs: Sequence[scoring.Input],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> list[Classification]: ...

    async def classify(
        self, inputs: Any, *, timeout: float | None = None, **options: Unpack[ScoringOptions]
    ) -> Classification | list[Classification]:
        """Returns an input's score for each label, or a list of those for a list of inputs.

        An input is text, token ids, chat messages, or a tuple of two texts.
        """
        request = scoring.classify_request(inputs, options, self._tenant)
        response = await self._call(methodcaller("Classify", request, timeout=timeout))
        return scoring.classifications_of(inputs, response)

    async def score(
        self,
        pairs: Sequence[Sequence[str]],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> list[float]:
        """Returns a cross-encoder's or a reranker's score for each pair of texts."""
        request = scoring.score_request(pairs, options, self._tenant)
        return list((await self._call(methodcaller("Score", request, timeout=timeout))).scores)

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        max_tokens_per_document: int | None = None,
        timeout: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> list[RankedDocument]:
        """Returns each document's index and score, or those of the best `top_n`, best first."""
        request = scoring.rerank_request(
            query, documents, top_n, max_tokens_per_document, options, self._tenant
        )
        response = await self._call(methodcaller("Rerank", request, timeout=timeout))
        return [RankedDocument(it.index, it.score) for it in response.results]

    async def transcribe(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> Transcript:
        """Returns the transcript of an audio file, which is given as a path or as bytes.

        `timeout` is in seconds, and applies to each 30-second window of audio separately.
        """
        job = await asyncio.to_thread(Transcription, await self.model_info(), options, self._tenant)
        previous_ids = await self.tokenize(job.previous_text) if job.previous_text else []
        await asyncio.to_thread(job.read, audio, previous_ids)
        await self._pin_version(job.requests, timeout)
        if detection := job.detection():
            job.set_language((await self._generate_all([detection], timeout))[0].token_ids)
        while job.requests:
            job.take(await self._generate_all(job.requests, timeout))
        return job.result()

    def multiplex(self) -> Multiplexer:
        """Returns a Multiplexer, which runs many requests over one gRPC call.

        That costs the client and the scheduler far less than a call for each request.
        """
        return Multiplexer(self._servers, self._tenant)

    async def cancel(self, request_id: str, *, tenant: str | None = None) -> bool:
        """Cancels the tenant's open request with this id, and returns whether there was one."""
        return await self._on_thread(lambda client: client.cancel(request_id, tenant=tenant))

    async def tokenize(self, prompt: Prompt, *, adapter: str | int | None = None) -> list[int]:
        """Returns a prompt's token ids. With `adapter`, a chat uses that adapter's template."""
        request = pb.TokenizeRequest(
            prompt=build_prompt(prompt),
            adapter="" if adapter is None else str(adapter),
            tenant=self._tenant,
        )
        return (await self._call(lambda stub: stub.Tokenize(request))).token_ids[:]

    async def model_info(self, *, adapter: str | int | None = None) -> pb.GetModelInfoResponse:
        """Describes the served model. With `adapter`, the chat template is that adapter's."""
        request = pb.GetModelInfoRequest(
            adapter="" if adapter is None else str(adapter), tenant=self._tenant
        )
        return await self._call(lambda stub: stub.GetModelInfo(request))

    async def status(self) -> pb.GetStatusResponse:
        """Returns the scheduler's current load, workers and peers."""
        return await self._call(lambda stub: stub.GetStatus(pb.GetStatusRequest()))

    async def usage(
        self,
        *,
        start: Time | None = None,
        end: Time | None = None,
        tenant: str | None = None,
        adapter: str | None = None,
        group_by: str | Iterable[str] = DEFAULT_GROUPS,
    ) -> list[usage_pb2.UsageRow]:
        """Returns the requests and tokens of the hours that overlap `start` up to `end`, in UTC.

        `group_by` takes "tenant", "adapter", and one of "hour", "day" and "month".
        """
        query = usage_query(start, end, tenant, adapter, group_by)
        return list((await self._call(lambda stub: stub.GetUsage(query))).rows)

    async def stats(self, after_iteration: int = 0) -> list[stats_pb2.IterationStats]:
        """Returns the stats of the steps after `after_iteration` that the server still has.

        They describe the requests of this client's tenant only.
        """
        return await self._on_thread(lambda client: client.stats(after_iteration))

    async def kv_events(self) -> AsyncGenerator[kv_pb2.KvEventBatch, None]:
        """Yields a snapshot of each worker's KV cache and then every change, until closed."""
        call = self._stubs[self._servers.current].WatchKvEvents(kv_pb2.WatchKvEventsRequest())
        try:
            with octavo_errors():
                async for batch in call:
                    yield batch
        finally:
            call.cancel()

    async def unpin(self, pin_id: int, *, tenant: str | None = None) -> bool:
        """Releases the KV blocks that a request pinned, and returns whether the pin still held."""
        return await self._on_thread(lambda client: client.unpin(pin_id, tenant=tenant))

    async def reset_prefix_cache(self) -> None:
        """Empties the prefix cache, for all tenants."""
        await self._on_thread(Client.reset_prefix_cache)

    async def add_adapter(
        self,
        name: str | int,
        source: AdapterSource,
        tenants: Iterable[str] = (),
        *,
        public: bool = False,
        sender: str | None = None,
        canary_percent: float | None = None,
    ) -> adapter_pb2.AdapterInfo:
        """Uploads an adapter as `Client.add_adapter` does."""
        return await self._on_thread(
            lambda client: client.add_adapter(
                name, source, tenants, public=public, sender=sender, canary_percent=canary_percent
            )
        )

    async def list_adapters(self) -> list[adapter_pb2.AdapterInfo]:
        """Returns the registered adapters, and where each is cached."""
        return await self._on_thread(Client.list_adapters)

    async def get_adapter(self, name: str | int) -> adapter_pb2.AdapterInfo:
        """Describes one adapter, with its history in `versions`."""
        return await self._on_thread(lambda client: client.get_adapter(name))

    async def rollback_adapter(
        self, name: str | int, *, to: str | None = None
    ) -> adapter_pb2.AdapterInfo:
        """Rolls an adapter back as `Client.rollback_adapter` does."""
        return await self._on_thread(lambda client: client.rollback_adapter(name, to=to))

    async def split_adapter(
        self, name: str | int, percent: float, *, to: str | None = None
    ) -> adapter_pb2.AdapterInfo:
        """Splits an adapter's traffic as `Client.split_adapter` does."""
        return await self._on_thread(lambda client: client.split_adapter(name, percent, to=to))

    async def promote_adapter(self, name: str | int) -> adapter_pb2.AdapterInfo:
        """Makes the adapter's canary its current version."""
        return await self._on_thread(lambda client: client.promote_adapter(name))

    async def remove_adapter(self, name: str | int) -> None:
        """Unregisters an adapter and its history. Requests that are using it finish."""
        await self._on_thread(lambda client: client.remove_adapter(name))

    async def reset_adapter_device_cache(self) -> int:
        """Evicts the idle adapters from device memory, and returns how many there were."""
        return await self._on_thread(Client.reset_adapter_device_cache)

    async def _pin_version(self, requests: list[GenerateRequest], timeout: float | None) -> None:
        """Keeps a split or an upload from dividing one result between an adapter's versions."""
        if question := version_question(requests[0]):
            answer = await self._call(methodcaller("ResolveAdapter", question, timeout=timeout))
            for request in requests:
                request.lora.digest = answer.digest

    async def _generate_all(
        self, requests: Iterable[GenerateRequest], timeout: float | None
    ) -> list[Completion]:
        """Runs the requests concurrently. The first failure cancels the rest."""
        room, calls = asyncio.Semaphore(MAX_OPEN_REQUESTS), list[asyncio.Task[Completion]]()

        async def run(request: GenerateRequest) -> Completion:
            response = await self._call(methodcaller("Generate", request, timeout=timeout))
            room.release()
            return Completion.join(Completion.split(response))

        try:
            async with asyncio.TaskGroup() as tasks:
                for request in requests:
                    await room.acquire()
                    calls.append(tasks.create_task(run(request)))
                    # This lets the request be sent before the next one is built.
                    await asyncio.sleep(0)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [call.result() for call in calls]

    async def _on_thread(self, call: Callable[[Client], T]) -> T:
        """Runs a call of the blocking client on a thread.

        This serves the rare calls, and uploads, which read files and may download or convert them.
        """
        # A thread cannot be cancelled, but closing its channel ends its call.
        addresses, credentials = self._servers.failover_order(), self._servers.credentials
        with Client(addresses, tenant=self._tenant, credentials=credentials) as client:
            return await asyncio.to_thread(call, client)

    async def _call(self, call: Callable[["ExecutorAsyncStub"], Awaitable[T]]) -> T:
        """Makes a call on the current scheduler, and fails over to the others if it is lost."""
        *others, last = self._servers.failover_order()
        for address in others:
            try:
                with octavo_errors():
                    return await call(self._stubs[address])
            except OctavoError as error:
                if not self._servers.fail_over_if_lost(address, error):
                    raise
        with octavo_errors():
            return await call(self._stubs[last])

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
