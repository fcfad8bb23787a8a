"""The gateway's client of a scheduler. After a failure it reconnects, or finds another."""

import asyncio
import json
import logging
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeVar

import grpc

from octavo.client.transport.errors import octavo_errors
from octavo.client.transport.failover import FailoverTransport
from octavo.client.transport.servers import Servers
from octavo.gateway.backend.served_model import ServedModel
from octavo.gateway.backend.spreading import Member, SchedulerSet
from octavo.gateway.errors import ApiError
from octavo_api.errors import OctavoError
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.backoff import Backoff
from octavo_api.settings.core import GatewaySettings
from octavo_api.v1 import adapter_pb2, kv_pb2, request_pb2
from octavo_api.v1 import executor_pb2 as pb
from octavo_api.wire.conversation import version_question

if TYPE_CHECKING:
    from octavo_api.v1.executor_pb2_grpc import ExecutorAsyncStub

_RETRY_SECONDS = (0.05, 0.2)
_PROBE_SECONDS = 10
_CALL_SECONDS = 120

T = TypeVar("T")

logger = logging.getLogger(__name__)


class Backend(NamedTuple):
    """The served model, and the transports that carry requests to it."""

    model: ServedModel
    transport: FailoverTransport
    # A scheduler reads each call in order, so batches and large requests use a separate one, where
    # they cannot delay small requests.
    bulk_transport: FailoverTransport


class SchedulerClient:
    """Makes the gateway's calls to a scheduler. A call that fails raises OctavoError."""

    def __init__(self, server: str, settings: GatewaySettings, credentials: Credentials) -> None:
        self.was_connected = asyncio.Event()
        self._servers = Servers(server, credentials, settings.resume_seconds)
        self._settings = settings
        self._transport = FailoverTransport(self._servers)
        self._bulk_transport = FailoverTransport(self._servers)
        self._others = SchedulerSet(self._servers)
        self._backend: Backend | None = None
        self._problem = "connecting"

    def backend(self) -> Backend:
        """Returns the current backend, or raises a 503 if no scheduler is connected."""
        if not self._backend:
            raise ApiError(503, f"the scheduler is not ready: {self._problem}")
        if members := self._members():
            # Without the random tie-break, an idle gateway would use only one scheduler.
            least_busy = min(members, key=lambda it: it.transport.num_open + random.random())
            return self._backend._replace(transport=least_busy.transport)
        return self._backend

    async def run(self) -> NoReturn:
        """Keeps a scheduler connected until it is cancelled."""
        backoff = Backoff(*_RETRY_SECONDS)
        is_spread = self._settings.spread_requests
        searching = asyncio.create_task(self._others.run()) if is_spread else None
        try:
            while True:
                await self._follow()
                await asyncio.sleep(backoff.next_pause())
        finally:
            if searching:
                searching.cancel()
            self._backend = None
            stopping = OctavoError(grpc.StatusCode.UNAVAILABLE, "the gateway is stopping")
            parts = (self._transport, self._bulk_transport, self._others)
            await asyncio.gather(*(part.close(stopping) for part in parts))

    async def status(self) -> pb.GetStatusResponse:
        return await self.call(lambda s: s.GetStatus(pb.GetStatusRequest(), timeout=_PROBE_SECONDS))

    async def metrics(self, names: Iterable[str] = ()) -> str:
        request = pb.GetMetricsRequest(names=names)
        return (await self.call(lambda s: s.GetMetrics(request, timeout=_PROBE_SECONDS))).text

    async def tokenize(
        self, prompt: request_pb2.Prompt, tenant: str, adapter: str = "", pieces: bool = False
    ) -> pb.TokenizeResponse:
        request = pb.TokenizeRequest(
            prompt=prompt, tenant=tenant, adapter=adapter, return_pieces=pieces
        )
        return await self.call(lambda s: s.Tokenize(request, timeout=_CALL_SECONDS))

    async def tokenize_words(
        self, words: Sequence[str], tenant: str, adapter: str = "", digest: str = ""
    ) -> Sequence[request_pb2.TokenIds]:
        request = pb.TokenizeRequest(
            words=words, tenant=tenant, adapter=adapter, adapter_digest=digest
        )
        return (await self.call(lambda s: s.Tokenize(request, timeout=_CALL_SECONDS))).words

    async def detokenize(self, request: pb.DetokenizeRequest) -> str:
        return (await self.call(lambda s: s.Detokenize(request, timeout=_CALL_SECONDS))).text

    async def unpin(self, pin_id: int, tenant: str) -> bool:
        request = kv_pb2.UnpinBlocksRequest(tenant=tenant, pin_id=pin_id)
        for _, connection, _ in self._members():
            with suppress(OctavoError), connection.held(), octavo_errors():
                if (await connection.stub.UnpinBlocks(request, timeout=_PROBE_SECONDS)).unpinned:
                    return True
        return (await self.call(lambda s: s.UnpinBlocks(request, timeout=_CALL_SECONDS))).unpinned

    async def adapter_info(self, adapter: str, digest: str, tenant: str) -> pb.GetModelInfoResponse:
        """Describes the model with the chat template that the adapter's chats are rendered with."""
        request = pb.GetModelInfoRequest(adapter=adapter, adapter_digest=digest, tenant=tenant)
        return await self.call(lambda s: s.GetModelInfo(request, timeout=_CALL_SECONDS))

    async def adapter_version(self, request: request_pb2.GenerateRequest) -> str:
        """Returns the digest of the version that the request's adapter would give it now."""
        if not (question := version_question(request)):
            return request.lora.digest
        return (await self.call(lambda s: s.ResolveAdapter(question, timeout=_CALL_SECONDS))).digest

    async def adapter_names(self, only: str = "", tenant: str | None = None) -> list[str]:
        """Returns the names of the adapters that can be served, or just `only` if it is one."""
        request = adapter_pb2.ListAdaptersRequest(
            name=only, tenant=tenant or "", is_for_tenant=tenant is not None
        )
        return [
            adapter.name for adapter in await self.list_adapters(request) if not adapter.problem
        ]

    async def list_adapters(
        self, request: adapter_pb2.ListAdaptersRequest, enough: int | None = None
    ) -> list[adapter_pb2.AdapterInfo]:
        """Joins the pages of a list, until it ends or has `enough` adapters."""
        found: list[adapter_pb2.AdapterInfo] = []
        while True:
            page = await self.call(lambda s: s.ListAdapters(request, timeout=_CALL_SECONDS))
            found += page.adapters
            if not page.has_more or (enough and len(found) >= enough):
                return found
            request.after = found[-1].name

    async def call(self, call: Callable[["ExecutorAsyncStub"], Awaitable[T]]) -> T:
        """Makes any call. If its scheduler is lost, it is made again on another."""
        # Retry even with one address, which may be a load balancer with other schedulers behind it.
        num_left = max(len(self._servers.addresses) - 1, 2 * bool(self._servers.resume_seconds))
        while True:
            connection = self._transport.connection()
            try:
                with connection.held(), octavo_errors():
                    return await call(connection.stub)
            except OctavoError as error:
                if error.code != grpc.StatusCode.UNAVAILABLE or not num_left:
                    raise
                num_left -= 1
                connection.retire()

    def _members(self) -> list[Member]:
        """Lists the schedulers that requests are spread over. It is empty if they are not."""
        backend = self._backend
        return list(self._others.members(backend.model.info.root_hash)) if backend else []

    async def _follow(self) -> None:
        """Connects, reads the model's description, and waits until the connection is lost.

        The description is read each time, because the next scheduler may serve another model.
        """
        connection = self._transport.connection()
        try:
            with connection.held(), octavo_errors():
                model = await self._describe(connection.stub)
            self._backend = Backend(model, self._transport, self._bulk_transport)
            self.was_connected.set()
            logger.info("connected to scheduler %s", connection.address)
            await connection.is_retired.wait()
            self._report(connection.address, "the connection was lost")
        except OctavoError as error:
            is_away = error.reason == pb.ERROR_REASON_UNREACHABLE
            self._report(connection.address, "it is not listening" if is_away else error.message)
            connection.retire()
        # If requests can resume, new ones are still accepted, and wait for a scheduler too.
        if not self._servers.resume_seconds:
            self._backend = None

    async def _describe(self, stub: "ExecutorAsyncStub") -> ServedModel:
        info = await stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=_CALL_SECONDS)
        if self._backend and self._backend.model.info == info:
            return self._backend.model
        call = stub.GetVocabulary(pb.GetVocabularyRequest(), timeout=_CALL_SECONDS)
        model = ServedModel(info, [page async for page in call], self._settings)
        defaults = model.defaults
        for problem in defaults.problems:
            logger.warning("in the model's generation_config.json, %s; it is not used", problem)
        sampling = json.dumps(defaults.sampling) if defaults.sampling else "OpenAI's"
        logger.info("sampling defaults: %s (see --generation-config)", sampling)
        if defaults.template_variables:
            logger.info("default template variables: %s", json.dumps(defaults.template_variables))
        return model

    def _report(self, address: str, problem: str) -> None:
        if problem != self._problem:
            logger.info("waiting for scheduler %s: %s", address, problem)
        self._problem = problem
