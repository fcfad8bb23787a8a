"""The blocking client."""

from collections.abc import Generator, Iterable, Iterator
from typing import Self, Unpack

import grpc

from octavo.adapter_files import AdapterSource, Piece, open_adapter, upload_messages
from octavo.completion import Completion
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


class Client:
    """Safe to share between threads. A failed call raises OctavoError."""

    def __init__(self, server: str = DEFAULT_SERVER, *, tenant: str = "") -> None:
        self._channel = grpc.insecure_channel(server, channel_options())
        self._stub = ExecutorStub(self._channel)
        self._tenant = tenant

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Completion:
        request = build_request(prompt, options, self._tenant)
        with octavo_errors():
            if needs_stream(request):
                call = self._stub.GenerateStream(request, timeout=timeout)
                try:
                    return Completion.join([p for r in call for p in Completion.split(r)])
                finally:
                    call.cancel()
            return Completion.join(Completion.split(self._stub.Generate(request, timeout=timeout)))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """The request starts at the first `next`. Closing the generator cancels it."""
        request = build_request(prompt, options, self._tenant)
        call = self._stub.GenerateStream(request, timeout=timeout)
        try:
            with octavo_errors():
                for response in call:
                    yield from Completion.split(response)
        finally:
            call.cancel()

    def cancel(self, request_id: str, *, tenant: str | None = None) -> bool:
        owner = self._tenant if tenant is None else tenant
        with octavo_errors():
            return self._stub.Cancel(
                pb.CancelRequest(tenant=owner, request_id=request_id)
            ).cancelled

    def tokenize(self, prompt: Prompt) -> list[int]:
        with octavo_errors():
            return self._stub.Tokenize(pb.TokenizeRequest(prompt=build_prompt(prompt))).token_ids[:]

    def model_info(self) -> pb.GetModelInfoResponse:
        with octavo_errors():
            return self._stub.GetModelInfo(pb.GetModelInfoRequest())

    def status(self) -> pb.GetStatusResponse:
        with octavo_errors():
            return self._stub.GetStatus(pb.GetStatusRequest())

    def stats(self, after_iteration: int = 0) -> list[stats_pb2.IterationStats]:
        """The later steps that the server remembers, with this tenant's requests."""
        steps: list[stats_pb2.IterationStats] = []
        while True:
            after = steps[-1].iteration if steps else after_iteration
            request = stats_pb2.GetStatsRequest(after_iteration=after, tenant=self._tenant)
            with octavo_errors():
                page = self._stub.GetStats(request)
            steps += page.iterations
            if not page.has_more:
                return steps

    def kv_events(self) -> Generator[kv_pb2.KvEventBatch, None, None]:
        """A snapshot of each worker's cache, and then every change, until it is closed."""
        call = self._stub.WatchKvEvents(kv_pb2.WatchKvEventsRequest())
        try:
            with octavo_errors():
                yield from call
        finally:
            call.cancel()

    def unpin(self, pin_id: int, *, tenant: str | None = None) -> bool:
        owner = self._tenant if tenant is None else tenant
        request = kv_pb2.UnpinBlocksRequest(tenant=owner, pin_id=pin_id)
        with octavo_errors():
            return self._stub.UnpinBlocks(request).unpinned

    def reset_prefix_cache(self) -> None:
        with octavo_errors():
            self._stub.ResetPrefixCache(kv_pb2.ResetPrefixCacheRequest())

    def add_adapter(self, name: str | int, source: AdapterSource) -> adapter_pb2.AdapterInfo:
        """Uploads a PEFT or TensorRT-LLM folder, or an adapter on the hub."""
        failures: list[Exception] = []

        def messages(pieces: Iterable[Piece]) -> Iterator[adapter_pb2.AddAdapterRequest]:
            try:
                yield from upload_messages(str(name), pieces)
            except Exception as error:
                # gRPC ends the call, and would report only that its iterator failed.
                failures.append(error)
                raise

        with open_adapter(source) as pieces, octavo_errors():
            try:
                return self._stub.AddAdapter(messages(pieces)).adapter
            except grpc.RpcError:
                if failures:
                    raise failures[0] from None
                raise

    def list_adapters(self) -> list[adapter_pb2.AdapterInfo]:
        adapters: list[adapter_pb2.AdapterInfo] = []
        while True:
            request = adapter_pb2.ListAdaptersRequest(after=adapters[-1].name if adapters else "")
            with octavo_errors():
                page = self._stub.ListAdapters(request)
            adapters += page.adapters
            if not page.has_more:
                return adapters

    def remove_adapter(self, name: str | int) -> None:
        with octavo_errors():
            self._stub.RemoveAdapter(adapter_pb2.RemoveAdapterRequest(name=str(name)))

    def reset_adapter_device_cache(self) -> int:
        """Drops the adapters that nothing runs on from the devices, and returns how many."""
        request = adapter_pb2.ResetAdapterDeviceCacheRequest()
        with octavo_errors():
            return self._stub.ResetAdapterDeviceCache(request).num_dropped

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
