"""The gateway's connection to its scheduler, which it makes again after a loss."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import NamedTuple, NoReturn, TypeVar

import grpc

from octavo.gateway.errors import ApiError
from octavo.gateway.served_model import ServedModel
from octavo.multiplex_stream import MultiplexStream
from octavo.request import octavo_errors
from octavo_api.channels import Credentials, open_async_channel
from octavo_api.errors import OctavoError
from octavo_api.settings import GatewaySettings
from octavo_api.v1 import adapter_pb2, request_pb2
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.v1.executor_pb2_grpc import ExecutorStub

_RETRY_SECONDS = 0.1
_PROBE_SECONDS = 10
_CALL_SECONDS = 120

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Connection(NamedTuple):
    model: ServedModel
    stream: MultiplexStream


class Link:
    """A call that fails raises OctavoError."""

    def __init__(self, server: str, settings: GatewaySettings, credentials: Credentials) -> None:
        self.was_connected = asyncio.Event()
        self._server = server
        self._settings = settings
        self._stub = ExecutorStub(open_async_channel(server, credentials))
        self._connection: Connection | None = None
        self._problem = "connecting"

    def connection(self) -> Connection:
        if not self._connection:
            raise ApiError(503, f"the scheduler is not ready: {self._problem}")
        return self._connection

    async def run(self) -> NoReturn:
        while True:
            # Opened first: if the scheduler restarts, perhaps with another model, the stream ends.
            stream = MultiplexStream(self._stub.Multiplex())
            try:
                self._connection = Connection(await self._describe(), stream)
                self.was_connected.set()
                logger.info("connected to scheduler %s", self._server)
                await stream.has_failed.wait()
                self._report("the connection was lost")
            except OctavoError as error:
                is_away = error.message.startswith("cannot reach")
                self._report("it is not listening" if is_away else error.message)
            finally:
                self._connection = None
                stream.fail(OctavoError(grpc.StatusCode.UNAVAILABLE, "the gateway is stopping"))
                await stream.close()
            await asyncio.sleep(_RETRY_SECONDS)

    async def status(self) -> pb.GetStatusResponse:
        return await _result(self._stub.GetStatus(pb.GetStatusRequest(), timeout=_PROBE_SECONDS))

    async def metrics(self) -> str:
        call = self._stub.GetMetrics(pb.GetMetricsRequest(), timeout=_PROBE_SECONDS)
        return str((await _result(call)).text)

    async def tokenize(self, prompt: request_pb2.Prompt) -> list[int]:
        call = self._stub.Tokenize(pb.TokenizeRequest(prompt=prompt), timeout=_CALL_SECONDS)
        return list((await _result(call)).token_ids)

    async def adapter_names(self, only: str = "") -> list[str]:
        """Of those that can be served."""
        names: list[str] = []
        request = adapter_pb2.ListAdaptersRequest(name=only)
        while True:
            page = await _result(self._stub.ListAdapters(request, timeout=_CALL_SECONDS))
            names += [adapter.name for adapter in page.adapters if not adapter.problem]
            if not page.has_more:
                return names
            request.after = page.adapters[-1].name

    async def _describe(self) -> ServedModel:
        stub = self._stub
        info = await _result(stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=_CALL_SECONDS))
        with octavo_errors():
            call = stub.GetVocabulary(pb.GetVocabularyRequest(), timeout=_CALL_SECONDS)
            return ServedModel(info, [page async for page in call], self._settings)

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            logger.info("waiting for scheduler %s: %s", self._server, problem)
        self._problem = problem


async def _result(call: Awaitable[T]) -> T:
    with octavo_errors():
        return await call
