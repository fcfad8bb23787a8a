"""Starts a gateway process."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from octavo.gateway.application import Gateway
from octavo.gateway.backend.defaults import RequestDefaults
from octavo.gateway.backend.response_store import open_response_store
from octavo.gateway.backend.scheduler_client import SchedulerClient
from octavo.gateway.commons import SharedStore
from octavo.gateway.http.origins import OriginPolicy
from octavo.gateway.processes import GatewayProcesses
from octavo.openai_api.session import allow_more_files
from octavo_api.auth import tls
from octavo_api.auth.authenticator import Authenticator
from octavo_api.http.hosts import HostPolicy
from octavo_api.http.listener import HttpListener, bind, url_of
from octavo_api.rpc.channels import Credentials
from octavo_api.runtime.link import Link, parent_end
from octavo_api.runtime.process import announce_ready, drain_on_sigterm, settle_heap
from octavo_api.settings.access import KeySettings
from octavo_api.settings.core import (
    DEFAULT_HTTP_PORT,
    GatewaySettings,
    HostSettings,
    RequestLogSettings,
    select,
)
from octavo_api.settings.fleet import RedisSettings

# A replacement process waits this long for its scheduler before it takes connections from the
# others, whose requests it could only refuse.
_CONNECT_SECONDS = 2.0

logger = logging.getLogger(__name__)


async def serve(values: Mapping[str, Any]) -> None:
    """Runs a lone gateway, the parent of several gateway processes, or one of those."""
    if "link" in values:
        return await _Child(values).run()
    # A parent builds a server too, so that bad settings are refused once, before it starts others.
    server = _Server(values, None)
    settings, host = server.settings, server.host
    server.authenticator.warn_if_exposed(host)
    port = DEFAULT_HTTP_PORT if settings.http_port is None else settings.http_port
    bound = bind(host, port, "--http-port")
    logger.info("listening on %s", url := url_of(bound, host, server.tls))
    if (settings.gateway_processes or 1) > 1:
        return await GatewayProcesses(values, settings, bound).run(url)
    return await server.run(bound, partial(announce_ready, url))


class _Server:
    """The parts of a process that serves HTTP."""

    def __init__(self, values: Mapping[str, Any], parent: Link | None) -> None:
        self.settings = settings = select(GatewaySettings, values)
        self.host = host = settings.http_host or select(HostSettings, values).host
        # This refuses bad defaults now, and not once the model has loaded.
        RequestDefaults.of(settings)
        allow_more_files()
        self.authenticator = authenticator = Authenticator({**values, "host": host})
        authenticator.check_http_host(host)
        self.tls = tls.http_server(authenticator.settings)
        self._scheduler = SchedulerClient(
            values["server"], settings, Credentials.of_service(values)
        )
        hosts = HostPolicy(host, select(KeySettings, values).allowed_host)
        origins = OriginPolicy(settings, hosts, authenticator.has_keys)
        logs_requests = select(RequestLogSettings, values).log_requests
        responses = open_response_store(settings, select(RedisSettings, values))
        if parent and settings.response_store == "memory":
            responses = SharedStore(settings, parent)
        gateway = Gateway(
            self._scheduler, responses, settings, authenticator, origins, logs_requests, parent
        )
        self.drain = partial(gateway.drain, select(HostSettings, values).drain_seconds)
        self._listener = HttpListener(gateway.app, settings.http_stall_seconds)

    async def run(
        self, bound: socket.socket, on_ready: Callable[[], None], connect_seconds: float = 0.0
    ) -> None:
        """Accepts connections once a scheduler is connected, or after `connect_seconds`."""
        drain_on_sigterm(self.drain)

        async def start() -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._scheduler.was_connected.wait(), connect_seconds)
            await self._listener.accept(bound, self.tls)
            await self._scheduler.was_connected.wait()
            on_ready()

        try:
            await asyncio.gather(self._scheduler.run(), self.authenticator.follow_keys(), start())
        finally:
            await self._listener.close()


class _Child:
    """One of several gateway processes. Its parent calls `drain` and `stop`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._link = Link(self)
        self._server = _Server(values, self._link)

    async def run(self) -> None:
        bound = socket.socket(fileno=self._values["listening"])
        bound.set_inheritable(False)
        self._serving = asyncio.create_task(self._server.run(bound, self._ready, _CONNECT_SECONDS))
        await self._link.connect(parent_end(self._values))
        orphaned = asyncio.create_task(self._link.is_closed.wait())
        orphaned.add_done_callback(lambda _: self.stop())
        await self._serving

    async def drain(self) -> None:
        await self._server.drain()
        self.stop()

    def stop(self) -> None:
        self._serving.cancel()

    def _ready(self) -> None:
        settle_heap()
        self._link.notify("note_ready")
