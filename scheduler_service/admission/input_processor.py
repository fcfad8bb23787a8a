"""The input processor, which checks, admits and tokenises requests, and tracks the open ones."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import grpc

from octavo_api.auth.key_files import TenantRules
from octavo_api.errors import OctavoError
from octavo_api.runtime.quota import TenantQuota
from octavo_api.sampling_defaults import apply_sampling_defaults
from octavo_api.settings.core import SchedulerSettings
from octavo_api.v1 import adapter_pb2, executor_pb2, response_pb2, usage_pb2
from octavo_api.v1 import request_pb2 as pb
from octavo_api.wire.conversation import conversation_key, prompt_key
from octavo_api.wire.open_bytes import open_bytes
from scheduler_service.adapter import Adapter
from scheduler_service.admission import tokenizing, validation
from scheduler_service.admission.encoder_rules import make_encodings
from scheduler_service.admission.engine_request import EngineRequest, make_engine_request
from scheduler_service.admission.pooling_rules import check_head
from scheduler_service.admission.preprocessing_pool import PreprocessingPool
from scheduler_service.admission.prompt_reader import read_on_thread
from scheduler_service.admission.prompts import (
    Prompts,
    is_tokenized,
    read_prompts,
)
from scheduler_service.batching.fairness import Share
from scheduler_service.model.public_prefixes import PublicPrefixes
from scheduler_service.model.served_model import RequestLimits, ServedModel
from scheduler_service.model.tokenizer import EncodeOptions
from scheduler_service.output.beam_search import beam_width
from scheduler_service.output.callbacks import LogitsCallbacks
from scheduler_service.output.forwarded import ClientStream
from scheduler_service.output.logits import Backlog
from scheduler_service.output.request_state import RequestState
from scheduler_service.peft.store.library import AdapterLibrary, Manager
from scheduler_service.peft.store.owners import Ownership

logger = logging.getLogger(__name__)


class Backend(Protocol):
    """The workers that run requests. Each method raises UNAVAILABLE while none is live."""

    public_prefixes: PublicPrefixes

    def model(self) -> ServedModel: ...

    def limits(self) -> RequestLimits: ...

    def submit(self, state: RequestState, engine_request: EngineRequest) -> None: ...

    async def read_elsewhere(
        self, request: pb.GenerateRequest, adapter: Adapter | None, limits: RequestLimits
    ) -> Prompts | None:
        """Has an engine process tokenise the prompts, or returns None if this process must."""


class Observer(Protocol):
    def refused(self, request: pb.GenerateRequest, error: OctavoError) -> None: ...

    def opened(self, state: RequestState) -> None: ...

    def closed(self, state: RequestState) -> None: ...


class Meter(Protocol):
    """Applies rate limits and records usage."""

    def admit(self, request: pb.GenerateRequest) -> usage_pb2.RateLimits | None: ...

    def opened(self, state: RequestState) -> None: ...

    def started(self, state: RequestState, adapter: str, num_input_tokens: int) -> None: ...

    def closed(self, state: RequestState) -> None: ...


@dataclass(slots=True)
class _Entry:
    name: tuple[str, str]  # The tenant and the request id.
    num_bytes: int
    adapter: Adapter | None = None  # It is held until the request is closed.
    adapter_name: str = ""  # This is its name in the store, whatever the request called it.
    rate_limits: usage_pb2.RateLimits | None = None
    timer: asyncio.TimerHandle | None = None


class InputProcessor:
    def __init__(
        self,
        backend: Backend,
        library: AdapterLibrary,
        settings: SchedulerSettings,
        observer: Observer,
        meter: Meter,
        rules_of: Callable[[str], TenantRules],
    ) -> None:
        # Requests for an adapter wait for this, which is set once --adapter-dir is registered.
        self.adapters_known = asyncio.Event()
        self.is_draining = False
        self._library = library
        self._backend = backend
        self._observer = observer
        self._meter = meter
        self._rules_of = rules_of
        self.settings = settings
        self._entries: dict[RequestState, _Entry] = {}
        self._by_name: dict[tuple[str, str], RequestState] = {}
        self._open_requests = TenantQuota(settings.max_open_requests)
        self._open_bytes = TenantQuota(settings.max_open_bytes)
        self._backlog = Backlog(settings.max_unread_logits_bytes)
        self._preprocessing = PreprocessingPool()

    @property
    def num_open(self) -> int:
        return self._open_requests.total

    def max_open_requests(self, tenant: str) -> int:
        """Returns the most requests that the tenant could have open."""
        return self._rules_of(tenant).max_open_requests or self.settings.max_open_requests

    def open(
        self,
        request: pb.GenerateRequest,
        on_output: Callable[[], None],
        stream: ClientStream | None = None,
        tag: int = 0,
    ) -> RequestState:
        """Starts a request, or raises OctavoError. The caller must pass the result to `close`.

        A request on a multiplexed stream comes with that stream and its tag.
        """
        try:
            model = self._backend.model()
            entry = self._admit(request, model)
        except OctavoError as error:
            self._observer.refused(request, error)
            raise
        backlog = self._backlog.of_tenant(request.tenant)
        callbacks = None
        if request.logits_callback:
            call_later = asyncio.get_running_loop().call_later
            callbacks = LogitsCallbacks(self.settings.max_callback_seconds, call_later)
        state = RequestState(request, model, on_output, backlog, callbacks)
        state.rate_limits, state.stream, state.tag = entry.rate_limits, stream, tag
        self._entries[state] = entry
        self._observer.opened(state)
        self._meter.opened(state)
        if request.request_id:
            self._by_name[entry.name] = state
        if request.HasField("allotted_time_ms"):
            entry.timer = asyncio.get_running_loop().call_later(
                request.allotted_time_ms / 1000,
                state.finish,
                response_pb2.FINISH_REASON_TIMED_OUT,
            )

        if is_tokenized(request) and not request.HasField("lora"):
            self._submit(
                state, request, lambda: read_prompts(request, model, self._backend.limits())
            )
        else:
            job = asyncio.create_task(self._prepare(state, request, entry, model))
            job.add_done_callback(lambda _: self._submit(state, request, job.result))
            state.on_end = job.cancel
        return state

    def close(self, state: RequestState) -> None:
        """Stops the request if it still runs, and releases all that it counted against."""
        state.close()
        self._observer.closed(state)
        self._meter.closed(state)
        entry = self._entries.pop(state)
        if entry.timer:
            entry.timer.cancel()
        if self._by_name.get(entry.name) is state:
            del self._by_name[entry.name]
        self._unreserve(entry.name[0], entry.num_bytes)
        if entry.adapter:
            self._library.release(entry.adapter)

    def cancel(self, tenant: str, request_id: str) -> bool:
        state = self._by_name.get((tenant, request_id))
        if state is None or state.has_ended:
            return False
        state.finish(response_pb2.FINISH_REASON_CANCELLED)
        return True

    async def tokenize(
        self, request: executor_pb2.TokenizeRequest
    ) -> executor_pb2.TokenizeResponse:
        model, prompt = self._backend.model(), request.prompt
        if not request.words:
            validation.check_prompt(prompt, model, self._backend.limits().max_model_len)
        num_bytes = request.ByteSize() if request.words else prompt.ByteSize()
        self._reserve(request.tenant, num_bytes)
        try:
            async with self.holding_adapter(
                request.adapter, request.tenant, lambda: prompt_key(prompt), request.adapter_digest
            ) as adapter:
                return await self._preprocessing.run(
                    request.tenant,
                    num_bytes,
                    lambda cancelled: tokenizing.tokenize(
                        request, model.for_adapter(adapter), adapter, cancelled
                    ),
                )
        finally:
            self._unreserve(request.tenant, num_bytes)

    async def detokenize(
        self, request: executor_pb2.DetokenizeRequest
    ) -> executor_pb2.DetokenizeResponse:
        model, num_bytes = self._backend.model(), request.ByteSize()
        self._reserve(request.tenant, num_bytes)
        try:
            async with self.holding_adapter(request.adapter, request.tenant) as adapter:
                return await self._preprocessing.run(
                    request.tenant,
                    num_bytes,
                    lambda _: tokenizing.detokenize(request, model.for_adapter(adapter)),
                )
        finally:
            self._unreserve(request.tenant, num_bytes)

    async def model_for(
        self, adapter: Adapter | None, tenant: str, model: ServedModel
    ) -> ServedModel:
        """Returns the model with the adapter's vocabulary and end tokens."""
        if adapter and adapter.generation.added_tokens:
            return await self._preprocessing.run(tenant, 0, lambda _: model.for_adapter(adapter))
        return model.for_adapter(adapter)

    async def call_format(self, adapter: Adapter | None, tenant: str) -> str:
        """Names the format of tool calls. The first time, that runs the chat template."""
        tokenizer = self._backend.model().tokenizer
        assert tokenizer
        if (name := tokenizer.chat.known_call_format(adapter)) is not None:
            return name
        return await self._preprocessing.run(
            tenant, 0, lambda _: tokenizer.chat.call_format(adapter)
        )

    @asynccontextmanager
    async def holding_adapter(
        self,
        name: str,
        tenant: str,
        conversation: Callable[[], bytes] | None = None,
        digest: str = "",
    ) -> AsyncIterator[Adapter | None]:
        """Gives the named adapter if the tenant may use it, or None if the name is empty."""
        if not name:
            yield None
            return
        await self.adapters_known.wait()
        adapter = await self._library.acquire(name, tenant, digest, conversation)
        try:
            yield adapter
        finally:
            self._library.release(adapter)

    def _admit(self, request: pb.GenerateRequest, model: ServedModel) -> _Entry:
        if self.is_draining:
            raise OctavoError(grpc.StatusCode.UNAVAILABLE, "the scheduler is shutting down")
        # An adapter's vocabulary is not known yet, so `_prepare` checks the ids again.
        widest = model.with_every_id if request.HasField("lora") else model
        validation.check_request(request, widest, self._backend.limits())
        if not request.HasField("lora"):
            check_head(request, model, None)
        num_sequences = max(beam_width(request.sampling), request.sampling.num_sequences)
        entry = _Entry((request.tenant, request.request_id), open_bytes(request, num_sequences))
        num_others = self._open_requests.held_by(request.tenant)
        if request.HasField("resume"):
            # The client may have noticed a broken connection before this end has.
            num_others -= self.cancel(*entry.name)
        elif entry.name in self._by_name:
            message = f"request_id: the tenant has an open request {request.request_id!r}"
            raise OctavoError(grpc.StatusCode.ALREADY_EXISTS, message, "request_id")
        limit = self._rules_of(request.tenant).max_open_requests
        # A relayed request was counted where it came in.
        if limit and num_others >= limit and not request.is_relayed:
            message = f"the tenant is at its max_open_requests of {limit}. Try again later."
            raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._reserve(request.tenant, entry.num_bytes)
        try:
            entry.rate_limits = self._meter.admit(request)
        except OctavoError:
            self._unreserve(request.tenant, entry.num_bytes)
            raise
        return entry

    async def _prepare(
        self, state: RequestState, request: pb.GenerateRequest, entry: _Entry, model: ServedModel
    ) -> Prompts:
        base_model = model
        if request.HasField("lora"):
            lora = request.lora
            name = str(lora.task_id) if lora.HasField("task_id") else lora.name
            await self.adapters_known.wait()
            resumed = request.resume.origin.adapter_digest
            digest = resumed or lora.digest or request.context_phase_params.adapter_digest
            # Adding a resumed request's files again could undo a later registration.
            if lora.files and not digest:
                ownership = Ownership(sender=request.tenant)
                manager = Manager(f"a request of the tenant {request.tenant!r:.300}")
                entry.adapter, info = await self._library.add(
                    name, _each_file(lora), ownership, manager
                )
                entry.adapter_name = info.name
            else:
                entry.adapter = await self._library.acquire(
                    name,
                    request.tenant,
                    digest,
                    lambda: conversation_key(request),
                    is_new_request=not (resumed or request.is_relayed),
                    on_found=partial(setattr, entry, "adapter_name"),
                )
            model = state.model = await self.model_for(entry.adapter, request.tenant, model)
            apply_sampling_defaults(
                request, entry.adapter.generation.sampling_defaults, lora.defaulted_keys
            )
            validation.check_request(request, model, self._backend.limits())
            check_head(request, model, entry.adapter)
        limits = self._backend.limits()
        if is_tokenized(request):
            return read_prompts(request, model, limits, EncodeOptions(entry.adapter))
        adapter, pool = entry.adapter, self._preprocessing
        prompts = await self._backend.read_elsewhere(request, adapter, limits)
        return prompts or await read_on_thread(pool, request, adapter, base_model, limits)

    def _submit(
        self,
        state: RequestState,
        request: pb.GenerateRequest,
        get_prompts: Callable[[], Prompts],
    ) -> None:
        if state.has_ended:
            return
        try:
            model, limits = state.model, self._backend.limits()
            token_ids, encoder_ids, media, later_prompts = get_prompts()
            encodings = make_encodings(request, encoder_ids, model, limits) if model.encoder else []
            prompts = [token_ids, *later_prompts]
            max_len = validation.check_tokens(request, token_ids, model, limits)
            adapter, has_reuse = self._entries[state].adapter, self.settings.block_reuse
            num_public = min(map(self._backend.public_prefixes.num_public_tokens, prompts))
            engine_request = make_engine_request(
                request, token_ids, max_len, adapter, model, has_reuse, num_public, encodings, media
            )
            engine_request.first.later_prompts = later_prompts
            engine_request.first.share = Share(
                request.tenant, self._rules_of(request.tenant).weight
            )
            num_input = sum(encoding.num_tokens for encoding in encodings)
            if not model.encoder or model.encoder.has_decoder:
                num_input += sum(map(len, prompts))
            self._backend.submit(state, engine_request)
            self._meter.started(state, self._entries[state].adapter_name, num_input)
        except OctavoError as error:
            state.fail(error)
        except Exception as error:  # The client must get an answer whatever has gone wrong.
            logger.exception("could not start a request")
            state.fail(OctavoError(grpc.StatusCode.INTERNAL, f"could not start: {error}"))

    def _reserve(self, tenant: str, num_bytes: int) -> None:
        if num_bytes > (limit := self.settings.max_open_bytes):
            message = f"the request has {num_bytes} bytes, and max_open_bytes is {limit}"
            raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "prompt")
        for name, quota, amount in (
            ("max_open_requests", self._open_requests, 1),
            ("max_open_bytes", self._open_bytes, num_bytes),
        ):
            if not quota.has_room(tenant, amount):
                problem = f"{name} is {quota.limit}, and the tenant has its share"
                message = f"the server is full: {problem}. Try again later."
                raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
        self._open_requests.add(tenant, 1)
        self._open_bytes.add(tenant, num_bytes)

    def _unreserve(self, tenant: str, num_bytes: int) -> None:
        self._open_requests.add(tenant, -1)
        self._open_bytes.add(tenant, -num_bytes)


async def _each_file(lora: adapter_pb2.LoraConfig) -> AsyncIterator[adapter_pb2.AdapterFile]:
    for file in lora.files:
        yield file
