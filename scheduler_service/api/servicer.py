"""The RPCs of octavo_api.v1.Executor.

gRPC cancels a handler when its client cancels, leaves or passes its deadline, and the
handler's `finally` stops the work. Streams write through the context for that reason: a
generator cancelled at its `yield` would be cleaned up only when it is collected.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from octavo_api.errors import OctavoError
from octavo_api.v1 import adapter_pb2, kv_pb2, pooling_pb2, stats_pb2, usage_pb2
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.request_pb2 import GenerateRequest
from octavo_api.v1.response_pb2 import GenerateResponse
from octavo_api.wire.limits import MAX_MESSAGE_BYTES
from octavo_api.wire.options import RequestFeature, active_options
from scheduler_service.admission import bounds
from scheduler_service.admission.input_processor import InputProcessor
from scheduler_service.api.multiplex import MultiplexSession
from scheduler_service.api.scoring import Scorer
from scheduler_service.api.vocabulary import VocabularyPages
from scheduler_service.api.write_throttle import WriteThrottle
from scheduler_service.cluster.fleet import Fleet
from scheduler_service.output.request_state import RequestState
from scheduler_service.peft.store.library import AdapterLibrary, Manager, Registered
from scheduler_service.peft.store.owners import Ownership
from scheduler_service.telemetry.metrics import Metrics
from scheduler_service.usage.meter import UsageMeter

_MAX_EVENT_READERS = 32
_ADAPTER_PAGE_SIZE = 500
_MAX_IDENTITY_CHARS = 300
_SENDER_STOP_SECONDS = 5

Context = grpc.aio.ServicerContext[Any, Any]


class ExecutorServicer:
    """Serves every RPC. It reads only the files that it is sent, and those in --adapter-dir."""

    def __init__(
        self,
        fleet: Fleet,
        inputs: InputProcessor,
        library: AdapterLibrary,
        metrics: Metrics,
        meter: UsageMeter,
    ) -> None:
        self._library = library
        self._fleet = fleet
        self._inputs = inputs
        self._metrics = metrics
        self._meter = meter
        self._write_throttle = WriteThrottle()
        self._vocabulary = VocabularyPages()
        self._scorer = Scorer(inputs, self._run_whole)

    async def Generate(self, request: GenerateRequest, context: Context) -> GenerateResponse:
        async with _errors_as_status(context):
            _refuse_callback(request)
            bounds.refuse_conflicts(active_options(request), RequestFeature.UNARY_CALL)
            return await self._run_whole(request)

    async def _run_whole(self, request: GenerateRequest) -> GenerateResponse:
        ended = asyncio.Event()
        state: RequestState | None = None

        def on_output() -> None:
            if state and state.has_ended:
                ended.set()

        state = self._inputs.open(request, on_output)
        try:
            if not state.has_ended:
                await ended.wait()
            if state.error:
                raise state.error
            response = GenerateResponse()
            state.take_response(response, MAX_MESSAGE_BYTES)
            if state.has_response:
                message = f"the result exceeds {MAX_MESSAGE_BYTES} bytes; use GenerateStream"
                raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message)
            return response
        finally:
            self._inputs.close(state)

    async def GenerateStream(self, request: GenerateRequest, context: Context) -> None:
        has_output, has_sent_tokens = asyncio.Event(), False
        async with _errors_as_status(context):
            _refuse_callback(request)
            state = self._inputs.open(request, has_output.set)
            try:
                while state.has_response or not state.has_ended:
                    has_output.clear()
                    if state.has_response:
                        # A first token skips the throttle, which would add to its TTFT.
                        if has_sent_tokens:
                            await self._write_throttle.wait()
                        response = GenerateResponse()
                        state.take_response(response)
                        has_sent_tokens = has_sent_tokens or bool(response.outputs)
                        await context.write(response)
                    else:
                        await has_output.wait()
                if state.error:
                    raise state.error
            finally:
                self._inputs.close(state)

    async def Multiplex(
        self, messages: AsyncIterator[pb.MultiplexRequest], context: Context
    ) -> None:
        await MultiplexSession(self._inputs).run(messages, context.write)

    async def Classify(
        self, request: pooling_pb2.ClassifyRequest, context: Context
    ) -> pooling_pb2.ClassifyResponse:
        async with _errors_as_status(context):
            return await self._scorer.classify(request)

    async def Score(
        self, request: pooling_pb2.ScoreRequest, context: Context
    ) -> pooling_pb2.ScoreResponse:
        async with _errors_as_status(context):
            return await self._scorer.score(request)

    async def Rerank(
        self, request: pooling_pb2.RerankRequest, context: Context
    ) -> pooling_pb2.RerankResponse:
        async with _errors_as_status(context):
            return await self._scorer.rerank(request)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        if not request.request_id:
            await OctavoError.invalid("request_id", "must not be empty").abort(context)
        return pb.CancelResponse(cancelled=self._inputs.cancel(request.tenant, request.request_id))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with _errors_as_status(context):
            return await self._inputs.tokenize(request)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Context
    ) -> pb.DetokenizeResponse:
        async with _errors_as_status(context):
            return await self._inputs.detokenize(request)

    async def GetVocabulary(self, request: pb.GetVocabularyRequest, context: Context) -> None:
        async with _errors_as_status(context):
            if tokenizer := self._fleet.model().tokenizer:
                for page in await self._vocabulary.of(tokenizer):
                    await context.write(page)

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with _errors_as_status(context):
            model, limits, infos = (
                self._fleet.model(),
                self._fleet.limits(),
                self._fleet.worker_infos(),
            )
            async with self._inputs.holding_adapter(
                request.adapter, request.tenant, digest=request.adapter_digest
            ) as adapter:
                added = adapter.generation.added_tokens if adapter else ()
                model = await self._inputs.model_for(adapter, request.tenant, model)
                template = model.tokenizer.chat.source(adapter) if model.tokenizer else ""
                call_format = (
                    await self._inputs.call_format(adapter, request.tenant) if template else ""
                )
            return pb.GetModelInfoResponse(
                model=model.name,
                served_names=model.served_names,
                architecture=model.architecture,
                dtype=model.dtype,
                vocab_size=model.vocab_size,
                max_model_len=limits.max_model_len,
                end_token_ids=sorted(model.end_token_ids),
                has_tokenizer=model.tokenizer is not None,
                has_chat_template=bool(template),
                lora_modules=model.lora_modules,
                model_config=min(infos, key=lambda info: info.max_model_len).model_config,
                world_config=infos[0].world_config,
                tokens_per_block=infos[0].tokens_per_block,
                max_batch_size=min(info.max_batch_size for info in infos),
                max_batch_tokens=min(info.max_batch_tokens for info in infos),
                max_prompt_tokens=limits.max_prompt_tokens,
                max_beam_width=limits.max_beam_width,
                logits_processors=model.logits_processors,
                cache_groups=infos[0].cache_groups,
                root_hash=self._fleet.root_hash(),
                chat_template=template,
                tool_call_format=call_format,
                generation_config=model.generation_config,
                added_tokens={token.id: token.content for token in added},
                added_special_ids=[token.id for token in added if token.special],
                response_template=model.tokenizer.response_template if model.tokenizer else "",
                max_open_requests=self._inputs.settings.max_open_requests,
                max_open_bytes=self._inputs.settings.max_open_bytes,
                speculation=limits.speculation,
                opening_token_ids=model.tokenizer.opening_ids if model.tokenizer else (),
                closing_token_ids=model.tokenizer.closing_ids if model.tokenizer else (),
                max_pooled_tokens=limits.max_pooled_tokens,
            )

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        await self._fleet.refresh()
        return pb.GetStatusResponse(
            num_open_requests=self._inputs.num_open,
            workers=self._fleet.status(),
            peers=self._fleet.peer_status(),
            name=self._fleet.name,
        )

    async def GetMetrics(
        self, request: pb.GetMetricsRequest, context: Context
    ) -> pb.GetMetricsResponse:
        await self._fleet.refresh()
        return pb.GetMetricsResponse(text=self._metrics.text(request.names))

    async def GetUsage(
        self, request: usage_pb2.GetUsageRequest, context: Context
    ) -> usage_pb2.GetUsageResponse:
        async with _errors_as_status(context):
            return await self._meter.query(request)

    async def GetStats(
        self, request: stats_pb2.GetStatsRequest, context: Context
    ) -> stats_pb2.GetStatsResponse:
        return await self._fleet.stats(request)

    async def WatchKvEvents(self, request: kv_pb2.WatchKvEventsRequest, context: Context) -> None:
        if len(self._fleet.events.subscriptions) >= _MAX_EVENT_READERS:
            message = f"the server has its limit of {_MAX_EVENT_READERS} readers of KV events"
            await OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message).abort(context)
        with self._fleet.events.subscribe() as subscription:
            while True:
                await context.write(await subscription.get())

    async def UnpinBlocks(
        self, request: kv_pb2.UnpinBlocksRequest, context: Context
    ) -> kv_pb2.UnpinBlocksResponse:
        return kv_pb2.UnpinBlocksResponse(unpinned=await self._fleet.unpin(request))

    async def ResetPrefixCache(
        self, request: kv_pb2.ResetPrefixCacheRequest, context: Context
    ) -> kv_pb2.ResetPrefixCacheResponse:
        async with _errors_as_status(context):
            await self._fleet.reset_prefix_caches(request)
        return kv_pb2.ResetPrefixCacheResponse()

    async def LendBlocks(
        self, request: kv_pb2.LendBlocksRequest, context: Context
    ) -> kv_pb2.LendBlocksResponse:
        if not request.is_relayed:
            await OctavoError.invalid("is_relayed", "must be set").abort(context)
        return await self._fleet.lender.lend(request)

    async def ReturnBlocks(
        self, request: kv_pb2.ReturnBlocksRequest, context: Context
    ) -> kv_pb2.ReturnBlocksResponse:
        self._fleet.lender.take_back(request.loan_id)
        return kv_pb2.ReturnBlocksResponse()

    async def AddAdapter(
        self, messages: AsyncIterator[adapter_pb2.AddAdapterRequest], context: Context
    ) -> adapter_pb2.AddAdapterResponse:
        messages = aiter(messages)
        first = await anext(messages, adapter_pb2.AddAdapterRequest())

        async def files() -> AsyncIterator[adapter_pb2.AdapterFile]:
            for file in first.files:
                yield file
            message = first
            async for message in messages:
                has_other_owners = message.tenants and set(message.tenants) != set(first.tenants)
                if has_other_owners or message.is_public > first.is_public:
                    # Ignoring later owners would open the adapter to tenants that were not asked
                    # for.
                    raise OctavoError.invalid("tenants", "must be given in the first message")
                for file in message.files:
                    yield file
            if message.has_more:
                raise OctavoError.invalid("has_more", "the upload ended before its last message")

        manager = _manager(first.manager, context)
        percent = first.canary_percent if first.HasField("canary_percent") else None
        try:
            return await self._added(
                await self._library.add(first.name, files(), _ownership(first), manager, percent)
            )
        except OctavoError as error:
            if first.has_more:
                await _let_sender_stop(messages, context)
            await error.abort(context)

    async def LoadAdapter(
        self, request: adapter_pb2.LoadAdapterRequest, context: Context
    ) -> adapter_pb2.AddAdapterResponse:
        setting, manager = self._inputs.settings.adapter_dir, _manager(request.manager, context)
        adapter_dir = Path(setting).expanduser() if setting else None
        async with _errors_as_status(context):
            return await self._added(await self._library.load(request, adapter_dir, manager))

    async def UpdateAdapter(
        self, request: adapter_pb2.UpdateAdapterRequest, context: Context
    ) -> adapter_pb2.UpdateAdapterResponse:
        manager = _manager(request.manager, context)
        async with _errors_as_status(context):
            info = await self._library.update(request, manager)
        with suppress(OctavoError):  # Another caller may have changed the name again.
            newest = info.canary_digest or info.digest
            adapter = await self._library.acquire(request.name, manager.tenant, newest)
            self._fleet.prefetch(adapter)
            self._library.release(adapter)
        await self._fleet.add_residency([info])
        return adapter_pb2.UpdateAdapterResponse(adapter=info)

    async def ResolveAdapter(
        self, request: adapter_pb2.ResolveAdapterRequest, context: Context
    ) -> adapter_pb2.ResolveAdapterResponse:
        name, tenant, key = request.name, request.tenant, request.conversation_key
        async with (
            _errors_as_status(context),
            self._inputs.holding_adapter(name, tenant, lambda: key) as adapter,
        ):
            return adapter_pb2.ResolveAdapterResponse(digest=adapter.digest if adapter else "")

    async def ListAdapters(
        self, request: adapter_pb2.ListAdaptersRequest, context: Context
    ) -> adapter_pb2.ListAdaptersResponse:
        tenant = request.tenant if request.is_for_tenant else None
        async with _errors_as_status(context):
            found = await self._library.describe(
                request.after, _ADAPTER_PAGE_SIZE + 1, request.name, tenant, request.with_versions
            )
        page, room = adapter_pb2.ListAdaptersResponse(), MAX_MESSAGE_BYTES // 2
        await self._fleet.add_residency(found)
        for info in found[:_ADAPTER_PAGE_SIZE]:
            page.adapters.append(info)
            if (room := room - info.ByteSize()) < 0:
                break
        page.has_more = len(found) > len(page.adapters)
        return page

    async def RemoveAdapter(
        self, request: adapter_pb2.RemoveAdapterRequest, context: Context
    ) -> adapter_pb2.RemoveAdapterResponse:
        async with _errors_as_status(context):
            await self._library.remove(request.name, _manager(request.manager, context))
        return adapter_pb2.RemoveAdapterResponse()

    async def ResetAdapterDeviceCache(
        self, request: adapter_pb2.ResetAdapterDeviceCacheRequest, context: Context
    ) -> adapter_pb2.ResetAdapterDeviceCacheResponse:
        async with _errors_as_status(context):
            num_dropped = await self._fleet.reset_adapter_devices(request)
        return adapter_pb2.ResetAdapterDeviceCacheResponse(num_dropped=num_dropped)

    async def _added(self, registered: Registered) -> adapter_pb2.AddAdapterResponse:
        self._fleet.prefetch(registered.adapter)
        self._library.release(registered.adapter)
        await self._fleet.add_residency([registered.info])
        return adapter_pb2.AddAdapterResponse(adapter=registered.info)


async def _let_sender_stop(messages: AsyncIterator[Any], context: Context) -> None:
    """Tells an uploader that it is refused, by sending the headers, and waits for its last write.

    grpc.aio's client loses the status of a call that ends in the middle of a write.
    """
    await context.send_initial_metadata(())
    with suppress(TimeoutError):
        async with asyncio.timeout(_SENDER_STOP_SECONDS):
            async for _ in messages:
                pass


def _manager(given: adapter_pb2.AdapterManager, context: Context) -> Manager:
    """Without API keys, a caller is known only by its address."""
    identity = given.identity or f"gRPC client {context.peer()}"
    return Manager(identity[:_MAX_IDENTITY_CHARS], given.tenant or None)


def _ownership(request: adapter_pb2.AddAdapterRequest) -> Ownership:
    if request.is_public and request.tenants:
        raise OctavoError.invalid(
            "tenants", "a public adapter has no owners; give one or the other"
        )
    is_stated = request.is_public or request.tenants
    sender = request.sender if request.HasField("sender") else None
    return Ownership(tuple(request.tenants) if is_stated else None, sender)


@asynccontextmanager
async def _errors_as_status(context: Context) -> AsyncIterator[None]:
    """Turns an OctavoError that the block raises into the call's status."""
    try:
        yield
    except OctavoError as error:
        await error.abort(context)


def _refuse_callback(request: GenerateRequest) -> None:
    if request.logits_callback:
        raise OctavoError.invalid("logits_callback", "needs a Multiplex stream to answer on")
