"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Self, TypeVar, Unpack

import grpc

from octavo.adapter_files import AdapterSource
from octavo.client import Client
from octavo.completion import Completion
from octavo.multiplexer import Multiplexer
from octavo.request import (
    DEFAULT_SERVER,
    Options,
    Prompt,
    build_prompt,
    build_request,
    needs_stream,
    octavo_errors,
)
from octavo_api.transport import channel_options
from octavo_api.v1 import adapter_pb2, kv_pb2, stats_pb2
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.executor_pb2_grpc import ExecutorStub

T = TypeVar("T")


class AsyncClient:
    """Make it inside the event loop that uses it. A failed call raises OctavoError."""

    def __init__(self, server: str = DEFAULT_SERVER, *, tenant: str = "") -> None:
        self._channel = grpc.aio.insecure_channel(server, channel_options())
        self._stub = ExecutorStub(self._channel)
        self._server = server
        self._tenant = tenant

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        request = build_request(prompt, options, self._tenant)
        if needs_stream(request):
            async with aclosing(self.stream(prompt, timeout=timeout, **options)) as pieces:
                return Completion.join([piece async for piece in pieces])
        with octavo_errors():
            response = await self._stub.Generate(request, timeout=timeout)
        return Completion.join(Completion.split(response))

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        """The request starts at the first `anext`. Closing the generator cancels it."""
        request = build_request(prompt, options, self._tenant)
        call = self._stub.GenerateStream(request, timeout=timeout)
        try:
            with octavo_errors():
                async for response in call:
                    for piece in Completion.split(response):
                        yield piece
        finally:
            call.cancel()

    def multiplex(self) -> Multiplexer:
        """One stream for many requests, which costs both ends far less than a call for each."""
        return Multiplexer(self._stub.Multiplex(), self._tenant)

    async def cancel(self, request_id: str, *, tenant: str | None = None) -> bool:
        owner = self._tenant if tenant is None else tenant
        with octavo_errors():
            response = await self._stub.Cancel(
                pb.CancelRequest(tenant=owner, request_id=request_id)
            )
        return response.cancelled

    async def tokenize(self, prompt: Prompt) -> list[int]:
        with octavo_errors():
            response = await self._stub.Tokenize(pb.TokenizeRequest(prompt=build_prompt(prompt)))
        return response.token_ids[:]

    async def model_info(self) -> pb.GetModelInfoResponse:
        with octavo_errors():
            return await self._stub.GetModelInfo(pb.GetModelInfoRequest())

    async def status(self) -> pb.GetStatusResponse:
        with octavo_errors():
            return await self._stub.GetStatus(pb.GetStatusRequest())

    async def stats(self, after_iteration: int = 0) -> list[stats_pb2.IterationStats]:
        return await self._on_thread(lambda client: client.stats(after_iteration))

    async def kv_events(self) -> AsyncGenerator[kv_pb2.KvEventBatch, None]:
        call = self._stub.WatchKvEvents(kv_pb2.WatchKvEventsRequest())
        try:
            with octavo_errors():
                async for batch in call:
                    yield batch
        finally:
            call.cancel()

    async def unpin(self, pin_id: int, *, tenant: str | None = None) -> bool:
        return await self._on_thread(lambda client: client.unpin(pin_id, tenant=tenant))

    async def reset_prefix_cache(self) -> None:
        await self._on_thread(Client.reset_prefix_cache)

    async def add_adapter(self, name: str | int, source: AdapterSource) -> adapter_pb2.AdapterInfo:
        """Uploads a PEFT or TensorRT-LLM folder, or an adapter on the hub."""
        return await self._on_thread(lambda client: client.add_adapter(name, source))

    async def list_adapters(self) -> list[adapter_pb2.AdapterInfo]:
        return await self._on_thread(Client.list_adapters)

    async def remove_adapter(self, name: str | int) -> None:
        await self._on_thread(lambda client: client.remove_adapter(name))

    async def reset_adapter_device_cache(self) -> int:
        return await self._on_thread(Client.reset_adapter_device_cache)

    async def _on_thread(self, call: Callable[[Client], T]) -> T:
        """These calls are rare, and an upload reads files and may download or convert them."""
        # A thread cannot be cancelled, but closing its channel ends its call.
        with Client(self._server, tenant=self._tenant) as client:
            return await asyncio.to_thread(call, client)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
