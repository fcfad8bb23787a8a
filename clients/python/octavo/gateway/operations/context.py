"""What a route's handler is given."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass

from aiohttp import web

from octavo.gateway.backend.response_store import ResponseStore
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.http.admission import RequestLimiter, Ticket
from octavo.gateway.http.images import ImageFetcher
from octavo.gateway.http.telemetry import RECORD, RequestRecord, Telemetry
from octavo_api.auth.authenticator import Authenticator
from octavo_api.settings.core import GatewaySettings


@dataclass(frozen=True)
class Services:
    """The parts of the gateway that all requests share."""

    settings: GatewaySettings
    scheduler: SchedulerClient
    responses: ResponseStore
    limiter: RequestLimiter
    telemetry: Telemetry
    authenticator: Authenticator
    images: ImageFetcher


@dataclass(frozen=True)
class Call:
    """An HTTP request whose key has been checked, and which the limits have admitted."""

    request: web.Request
    services: Services
    tenant: str
    ticket: Ticket
    # This is closed when the handler returns. It holds the request's place within the limits.
    resources: ExitStack

    @property
    def record(self) -> RequestRecord:
        return self.request[RECORD]

    async def read_body(self) -> bytes:
        return await self.services.limiter.read_body(self.request, self.ticket)


Handler = Callable[[Call], Awaitable[web.StreamResponse]]
