"""Runs several gateway processes, which all accept connections from one listening socket."""

import asyncio
import logging
import socket
from collections.abc import Mapping
from typing import Any

from octavo.gateway.commons import Commons, CommonsAccess
from octavo_api.runtime.backoff import Backoff
from octavo_api.runtime.link import Link, start_child
from octavo_api.runtime.process import StartupError, announce_ready, drain_on_sigterm
from octavo_api.settings.core import GatewaySettings

_RESTART_SECONDS = (0.1, 5.0)
# This is long enough for a process to send its open requests their errors.
_STOP_SECONDS = 3.0

logger = logging.getLogger(__name__)


class _Access(CommonsAccess):
    def __init__(self, commons: Commons, is_ready: asyncio.Event) -> None:
        super().__init__(commons)
        self._is_ready = is_ready

    def note_ready(self) -> None:
        self._is_ready.set()


class GatewayProcesses:
    """The parent, which serves no HTTP itself. It replaces a process that ends."""

    def __init__(
        self, values: Mapping[str, Any], settings: GatewaySettings, bound: socket.socket
    ) -> None:
        self._values = {**values, "listening": bound.fileno()}
        self._bound = bound
        self._commons = Commons(settings)
        self._are_ready = [asyncio.Event() for _ in range(settings.gateway_processes or 1)]
        self._links: set[Link] = set()
        self._is_draining = False

    async def run(self, url: str) -> None:
        drain_on_sigterm(self._drain)
        try:
            async with asyncio.TaskGroup() as tasks:
                for is_ready in self._are_ready:
                    tasks.create_task(self._keep_running(is_ready))
                await asyncio.gather(*(it.wait() for it in self._are_ready))
                announce_ready(url)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _drain(self) -> None:
        self._is_draining = True
        for link in self._links:
            link.notify("drain")
        await asyncio.gather(*(link.is_closed.wait() for link in self._links))

    async def _keep_running(self, is_ready: asyncio.Event) -> None:
        backoff = Backoff(*_RESTART_SECONDS)
        while not self._is_draining:
            status = await self._run_process(is_ready)
            if not self._is_draining:
                if not is_ready.is_set():
                    raise StartupError(f"a gateway process ended with status {status}")
                logger.warning("a gateway process ended with status %d; replacing it", status)
                await asyncio.sleep(backoff.next_pause())

    async def _run_process(self, is_ready: asyncio.Event) -> int:
        child, end = start_child("octavo.gateway", self._values, [self._bound.fileno()])
        link = Link(access := _Access(self._commons, is_ready))
        self._links.add(link)
        try:
            await link.connect(end)
            await link.is_closed.wait()
        finally:
            link.notify("stop")
            await link.closes_within(_STOP_SECONDS)
            child.kill()
            self._links.remove(link)
            access.leave_all()
        return await asyncio.to_thread(child.wait)
