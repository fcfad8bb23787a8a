"""The blocking client."""

import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import islice
from operator import methodcaller
from typing import Any, Self, TypeVar, Unpack, overload

import grpc

from octavo.audio.decoding import Audio
from octavo.client import scoring
from octavo.client.adapter_files import AdapterSource, open_upload
from octavo.client.completion import Completion, Logits
from octavo.client.embedding import Inputs, embedding_requests, embeddings_of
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
from octavo.client.transcription import SpeechOptions, Transcript, Transcription
from octavo.client.transport.errors import octavo_errors
from octavo.client.transport.servers import RetryState, Servers
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials, open_channel
from octavo_api.v1 import adapter_pb2, kv_pb2, stats_pb2, usage_pb2
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.executor_pb2_grpc import ExecutorStub
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.wire.conversation import version_question
from octavo_api.wire.usage import DEFAULT_GROUPS, Time, usage_query

T = TypeVar("T")

# One call of `generate`, `embed` or `transcribe` keeps at most this many requests open at once.
MAX_OPEN_REQUESTS = 128


class Client:
    """A blocking client of a scheduler's gRPC API.

    Threads may share one. A call that fails raises OctavoError.
    """

    def __init__(
        self,
        server: str | Sequence[str] = DEFAULT_SERVER,
        *,
        tenant: str = "",
        credentials: Credentials | None = None,
        resume_seconds: float | None = None,
    ) -> None:
        """Prepares to call `server`: one address, or several in a list or separated by commas.

        Requests belong to `tenant` unless they name another. `credentials` default to those in the
        environment. A request that loses its scheduler tries to resume on another for
        `resume_seconds`, which defaults to 30 with several addresses and to 0 with one.
        """
        self._servers = servers = Servers(server, credentials, resume_seconds)
        self._channels = {it: open_channel(it, servers.credentials) for it in servers.addresses}
        self._stubs = {it: ExecutorStub(channel) for it, channel in self._channels.items()}
        self._tenant = tenant

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompt: Prompt | None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion: ...

    @overload
    def generate(
        self, prompt: Sequence[Prompt], *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Completion]: ...

    def generate(
        self, prompt: Any, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion | list[Completion]:
        """Returns the completion of a prompt, or a list of them for a list of prompts.

        A prompt is text, token ids or chat messages. `timeout` is in seconds, and applies to each
        prompt separately.
        """
        if is_many(prompt):
            requests = build_requests(prompt, options, self._tenant)
            if needs_streaming(requests[0]):
                return [self.generate(it, timeout=timeout, **options) for it in prompt]
            return self._generate_all(requests, timeout)
        request = build_request(prompt, options, self._tenant)
        # Only a streamed request can resume from the tokens that a lost scheduler had sent.
        if needs_streaming(request) or self._servers.resume_seconds:
            options["in_bulk"] = True
            return Completion.join(list(self.stream(prompt, timeout=timeout, **options)))
        response = self._call(lambda stub: stub.Generate(request, timeout=timeout))
        return Completion.join(Completion.split(response))

    def stream(
        self, prompt: Prompt | None, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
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
                    for response in call:
                        retries.note(response)
                        has_ended = response.HasField("usage")
                        yield from Completion.split(response)
                return
            except OctavoError as error:
                if has_ended:
                    return
                servers.fail_over_if_lost(address, error)
                time.sleep(retries.pause_after(error))
            finally:
                call.cancel()

    def embed(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Logits:
        """Returns a prompt's embedding, or a matrix with a row for each of a list of prompts.

        Short prompts travel in batches. `timeout` is in seconds, and applies to each batch.
        """
        requests = embedding_requests(inputs, options, self._tenant)
        if options.get("adapter") is not None:
            requests = list(requests)
            if len(requests) > 1:
                self._pin_version(requests, timeout)
        return embeddings_of(inputs, self._generate_all(requests, timeout))

    @overload
    def classify(  # type: ignore[overload-overlap]
        self,
        inputs: scoring.Input,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> Classification: ...

    @overload
    def classify(
        self,
        inputs: Sequence[scoring.Input],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> list[Classification]: ...

    def classify(
        self, inputs: Any, *, timeout: float | None = None, **options: Unpack[ScoringOptions]
    ) -> Classification | list[Classification]:
        """Returns an input's score for each label, or a list of those for a list of inputs.

        An input is text, token ids, chat messages, or a tuple of two texts.
        """
        request = scoring.classify_request(inputs, options, self._tenant)
        response = self._call(methodcaller("Classify", request, timeout=timeout))
        return scoring.classifications_of(inputs, response)

    def score(
        self,
        pairs: Sequence[Sequence[str]],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoringOptions],
    ) -> list[float]:
        """Returns a cross-encoder's or a reranker's score for each pair of texts."""
        request = scoring.score_request(pairs, options, self._tenant)
        return list((self._call(methodcaller("Score", request, timeout=timeout))).scores)

    def rerank(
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
        response = self._call(methodcaller("Rerank", request, timeout=timeout))
        return [RankedDocument(it.index, it.score) for it in response.results]

    def transcribe(
        self, audio: Audio, *, timeout: float | None = None, **options: Unpack[SpeechOptions]
    ) -> Transcript:
        """Returns the transcript of an audio file, which is given as a path or as bytes.

        `timeout` is in seconds, and applies to each 30-second window of audio separately.
        """
        job = Transcription(self.model_info(), options, self._tenant)
        job.read(audio, self.tokenize(job.previous_text) if job.previous_text else ())
        self._pin_version(job.requests, timeout)
        if detection := job.detection():
            job.set_language(self._generate_all([detection], timeout)[0].token_ids)
        while job.requests:
            job.take(self._generate_all(job.requests, timeout))
        return job.result()

    def connection(self) -> tuple[str, Credentials]:
        """Returns the address of the scheduler in use, and the credentials for it."""
        return self._servers.current, self._servers.credentials

    def cancel(self, request_id: str, *, tenant: str | None = None) -> bool:
        """Cancels the tenant's open request with this id, and returns whether there was one."""
        owner = self._tenant if tenant is None else tenant
        request = pb.CancelRequest(tenant=owner, request_id=request_id)
        return self._ask_each(lambda stub: stub.Cancel(request).cancelled)

    def tokenize(self, prompt: Prompt, *, adapter: str | int | None = None) -> list[int]:
        """Returns a prompt's token ids. With `adapter`, a chat uses that adapter's template."""
        request = pb.TokenizeRequest(
            prompt=build_prompt(prompt),
            adapter="" if adapter is None else str(adapter),
            tenant=self._tenant,
        )
        return (self._call(lambda stub: stub.Tokenize(request))).token_ids[:]

    def tokenize_words(self, words: Sequence[str]) -> list[list[int]]:
        """Returns the `bad_words` that ban these words, at the start of a text or after a space."""
        request = pb.TokenizeRequest(words=words, tenant=self._tenant)
        return [word.ids[:] for word in self._call(lambda stub: stub.Tokenize(request)).words]

    def detokenize(self, token_ids: Sequence[int], *, adapter: str | int | None = None) -> str:
        """Returns the text of token ids, with its special tokens."""
        name = "" if adapter is None else str(adapter)
        request = pb.DetokenizeRequest(token_ids=token_ids, tenant=self._tenant, adapter=name)
        return self._call(lambda stub: stub.Detokenize(request)).text

    def model_info(self, *, adapter: str | int | None = None) -> pb.GetModelInfoResponse:
        """Describes the served model. With `adapter`, the chat template is that adapter's."""
        request = pb.GetModelInfoRequest(
            adapter="" if adapter is None else str(adapter), tenant=self._tenant
        )
        return self._call(lambda stub: stub.GetModelInfo(request))

    def status(self) -> pb.GetStatusResponse:
        """Returns the scheduler's current load, workers and peers."""
        return self._call(lambda stub: stub.GetStatus(pb.GetStatusRequest()))

    def usage(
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
        return list(self._call(lambda stub: stub.GetUsage(query)).rows)

    def stats(self, after_iteration: int = 0) -> list[stats_pb2.IterationStats]:
        """Returns the stats of the steps after `after_iteration` that the server still has.

        They describe the requests of this client's tenant only.
        """
        steps: list[stats_pb2.IterationStats] = []
        while True:
            after = steps[-1].iteration if steps else after_iteration
            request = stats_pb2.GetStatsRequest(after_iteration=after, tenant=self._tenant)
            page = self._call(methodcaller("GetStats", request))
            steps += page.iterations
            if not page.has_more:
                return steps

    def kv_events(self) -> Generator[kv_pb2.KvEventBatch, None, None]:
        """Yields a snapshot of each worker's KV cache and then every change, until closed."""
        call = self._stubs[self._servers.current].WatchKvEvents(kv_pb2.WatchKvEventsRequest())
        try:
            with octavo_errors():
                yield from call
        finally:
            call.cancel()

    def unpin(self, pin_id: int, *, tenant: str | None = None) -> bool:
        """Releases the KV blocks that a request pinned, and returns whether the pin still held."""
        owner = self._tenant if tenant is None else tenant
        request = kv_pb2.UnpinBlocksRequest(tenant=owner, pin_id=pin_id)
        return self._ask_each(lambda stub: stub.UnpinBlocks(request).unpinned)

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache, for all tenants."""
        self._call(lambda stub: stub.ResetPrefixCache(kv_pb2.ResetPrefixCacheRequest()))

    def add_adapter(
        self,
        name: str | int,
        source: AdapterSource,
        tenants: Iterable[str] = (),
        *,
        public: bool = False,
        sender: str | None = None,
        canary_percent: float | None = None,
    ) -> adapter_pb2.AdapterInfo:
        """Uploads a PEFT or TensorRT-LLM folder, or an adapter on the hub.

        `tenants` or `public` replace the name's owners, which otherwise stay. With `sender`, the
        files are registered as if a request of that tenant had carried them. With
        `canary_percent`, the current version stays, and this one gets that share of conversations.
        """
        failures: list[Exception] = []

        def messages() -> Iterator[adapter_pb2.AddAdapterRequest]:
            try:
                yield from upload
            except Exception as error:
                # gRPC ends the call, and would report only that its iterator failed.
                failures.append(error)
                raise

        if len(self._stubs) > 1:
            # An upload cannot be retried, so first fail over to a scheduler that answers.
            self.model_info()
        opening = open_upload(str(name), source, tenants, public, sender, canary_percent)
        with opening as upload, octavo_errors():
            try:
                return self._stubs[self._servers.current].AddAdapter(messages()).adapter
            except grpc.RpcError:
                if failures:
                    raise failures[0] from None
                raise

    def list_adapters(self) -> list[adapter_pb2.AdapterInfo]:
        """Returns the registered adapters, and where each is cached."""
        adapters: list[adapter_pb2.AdapterInfo] = []
        while True:
            request = adapter_pb2.ListAdaptersRequest(after=adapters[-1].name if adapters else "")
            page = self._call(methodcaller("ListAdapters", request))
            adapters += page.adapters
            if not page.has_more:
                return adapters

    def get_adapter(self, name: str | int) -> adapter_pb2.AdapterInfo:
        """Describes one adapter, with its history in `versions`."""
        request = adapter_pb2.ListAdaptersRequest(name=str(name), with_versions=True)
        if request.name and (found := self._call(methodcaller("ListAdapters", request)).adapters):
            info: adapter_pb2.AdapterInfo = found[0]
            return info
        raise OctavoError(
            grpc.StatusCode.NOT_FOUND, f"no adapter is named {request.name!r}", "name"
        )

    def rollback_adapter(
        self, name: str | int, *, to: str | None = None
    ) -> adapter_pb2.AdapterInfo:
        """Ends the adapter's split, or else goes one version back, or to the digest `to`."""
        return self._update_adapter(name, rollback={"digest": _digest(to)})

    def split_adapter(
        self, name: str | int, percent: float, *, to: str | None = None
    ) -> adapter_pb2.AdapterInfo:
        """Gives a percentage of the conversations to the canary, or to the version `to`."""
        return self._update_adapter(name, split={"digest": _digest(to), "percent": percent})

    def promote_adapter(self, name: str | int) -> adapter_pb2.AdapterInfo:
        """Makes the adapter's canary its current version."""
        return self._update_adapter(name, promote={})

    def remove_adapter(self, name: str | int) -> None:
        """Unregisters an adapter and its history. Requests that are using it finish."""
        self._call(
            lambda stub: stub.RemoveAdapter(adapter_pb2.RemoveAdapterRequest(name=str(name)))
        )

    def reset_adapter_device_cache(self) -> int:
        """Evicts the idle adapters from device memory, and returns how many there were."""
        request = adapter_pb2.ResetAdapterDeviceCacheRequest()
        return self._call(lambda stub: stub.ResetAdapterDeviceCache(request)).num_dropped

    def _update_adapter(self, name: str | int, **change: Any) -> adapter_pb2.AdapterInfo:
        change_id = uuid.uuid4().hex
        request = adapter_pb2.UpdateAdapterRequest(name=str(name), change_id=change_id, **change)
        return self._call(lambda stub: stub.UpdateAdapter(request)).adapter

    def _pin_version(self, requests: list[GenerateRequest], timeout: float | None) -> None:
        """Keeps a split or an upload from dividing one result between an adapter's versions."""
        if question := version_question(requests[0]):
            answer = self._call(methodcaller("ResolveAdapter", question, timeout=timeout))
            for request in requests:
                request.lora.digest = answer.digest

    def _generate_all(
        self, requests: Iterable[GenerateRequest], timeout: float | None
    ) -> list[Completion]:
        """Runs the requests concurrently. The first failure cancels the rest."""
        results: list[Completion] = []
        unsent, unanswered = iter(requests), deque[GenerateRequest]()

        def run(stub: ExecutorStub) -> None:
            # After a failover, the requests that were open are sent again.
            calls = deque(stub.Generate.future(it, timeout=timeout) for it in unanswered)
            try:
                while True:
                    for request in islice(unsent, MAX_OPEN_REQUESTS - len(calls)):
                        unanswered.append(request)
                        calls.append(stub.Generate.future(request, timeout=timeout))
                    if not calls:
                        return
                    results.append(Completion.join(Completion.split(calls[0].result())))
                    calls.popleft()
                    unanswered.popleft()
            finally:
                for call in calls:
                    call.cancel()

        self._call(run)
        return results

    def _call(self, call: Callable[[ExecutorStub], T]) -> T:
        """Makes a call on the current scheduler, and fails over to the others if it is lost."""
        *others, last = self._servers.failover_order()
        for address in others:
            try:
                with octavo_errors():
                    return call(self._stubs[address])
            except OctavoError as error:
                if not self._servers.fail_over_if_lost(address, error):
                    raise
        with octavo_errors():
            return call(self._stubs[last])

    def _ask_each(self, call: Callable[[ExecutorStub], bool]) -> bool:
        """Returns whether `call` is true on any scheduler. It raises only if all are lost."""
        failures = []
        for address in self._servers.failover_order():
            try:
                with octavo_errors():
                    if call(self._stubs[address]):
                        return True
            except OctavoError as error:
                if not self._servers.fail_over_if_lost(address, error):
                    raise
                failures.append(error)
        if len(failures) == len(self._stubs):
            raise failures[0]
        return False

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _digest(to: str | None) -> str:
    """An empty digest, as from an unset variable, must not be taken for no digest at all."""
    if to == "":
        raise OctavoError.invalid("to", "must not be empty")
    return to or ""
