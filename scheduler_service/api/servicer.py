"""The RPCs of octavo_api.v1.Executor.

gRPC cancels a handler when its client cancels, leaves or passes its deadline, and the
handler's `finally` stops the work. Streams write through the context for that reason: a
generator cancelled at its `yield` would be cleaned up only when it is collected.
"""

import asyncio
from collections.abc import AsyncIterator

from octavo_api.errors import OctavoError
from octavo_api.v1 import executor_pb2 as pb
from scheduler_service.api.adapter_rpcs import AdapterRpcs
from scheduler_service.api.multiplex import MultiplexSession
from scheduler_service.api.statuses import Context, statuses
from scheduler_service.fleet.fleet import Fleet
from scheduler_service.peft.library import AdapterLibrary
from scheduler_service.requests.generation import Generation
from scheduler_service.requests.intake import Intake


class ExecutorServicer(AdapterRpcs):
    def __init__(self, fleet: Fleet, intake: Intake, library: AdapterLibrary) -> None:
        self._library = library
        self._fleet = fleet
        self._intake = intake

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        ended = asyncio.Event()
        generation: Generation | None = None

        def on_news() -> None:
            if generation and generation.has_ended:
                ended.set()

        async with statuses(context):
            generation = self._intake.open(request, on_news)
            try:
                if not generation.has_ended:
                    await ended.wait()
                if generation.error:
                    raise generation.error
                return _take(generation)
            finally:
                self._intake.close(generation)

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        news = asyncio.Event()
        async with statuses(context):
            generation = self._intake.open(request, news.set)
            try:
                is_last = False
                while not is_last:
                    await news.wait()
                    news.clear()
                    is_last = generation.has_ended
                    if generation.has_response:
                        await context.write(_take(generation))
                if generation.error:
                    raise generation.error
            finally:
                self._intake.close(generation)

    async def Multiplex(
        self, messages: AsyncIterator[pb.MultiplexRequest], context: Context
    ) -> None:
        await MultiplexSession(self._intake).run(messages, context.write)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        if not request.request_id:
            await OctavoError.invalid("request_id", "must not be empty").abort(context)
        return pb.CancelResponse(cancelled=self._intake.cancel(request.tenant, request.request_id))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with statuses(context):
            return pb.TokenizeResponse(token_ids=await self._intake.tokenize(request.prompt))

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Context
    ) -> pb.GetModelInfoResponse:
        async with statuses(context):
            model = self._fleet.model()
            return pb.GetModelInfoResponse(
                model=model.name,
                served_names=model.served_names,
                architecture=model.architecture,
                dtype=model.dtype,
                vocab_size=model.vocab_size,
                max_model_len=self._fleet.max_model_len(),
                end_token_ids=sorted(model.end_token_ids),
                has_tokenizer=model.tokenizer is not None,
                has_chat_template=bool(model.tokenizer and model.tokenizer.has_chat_template),
                lora_modules=model.lora_modules,
            )

    async def GetStatus(
        self, request: pb.GetStatusRequest, context: Context
    ) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(
            num_open_requests=self._intake.num_open, workers=self._fleet.status()
        )


def _take(generation: Generation) -> pb.GenerateResponse:
    response = pb.GenerateResponse()
    generation.take_response(response)
    return response
