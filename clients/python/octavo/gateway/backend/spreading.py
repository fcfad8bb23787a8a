"""Spreads a gateway's requests over all of its schedulers, even those behind one address."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from typing import NamedTuple, NoReturn

from octavo.client.transport.errors import octavo_errors
from octavo.client.transport.failover import Connection, FailoverTransport
from octavo.client.transport.servers import Servers
from octavo_api.errors import OctavoError
from octavo_api.runtime.backoff import Backoff
from octavo_api.v1 import executor_pb2 as pb

_SEARCH_SECONDS = (0.05, 2.0)
_PROBE_SECONDS = 5

logger = logging.getLogger(__name__)


class Member(NamedTuple):
    transport: FailoverTransport
    connection: Connection
    root_hash: bytes  # This tells the scheduler's model from others.


class SchedulerSet:
    """Keeps a transport to each scheduler that it finds.

    A load balancer picks a scheduler for each new connection. So this opens one now and then, asks
    for the scheduler's name, and keeps the connection if the name is new.
    """

    def __init__(self, servers: Servers) -> None:
        self._servers = servers
        self._members: dict[str, Member] = {}
        # These have lost their schedulers, and are kept until their requests have ended elsewhere.
        self._former: list[FailoverTransport] = []

    def members(self, root_hash: bytes) -> Iterator[Member]:
        """Yields the schedulers of that model which take requests."""
        for member in self._members.values():
            if member.root_hash == root_hash and not member.connection.is_retired.is_set():
                yield member

    async def run(self) -> NoReturn:
        backoff, addresses = Backoff(*_SEARCH_SECONDS), cycle(self._servers.addresses)
        while True:
            await self._drop_lost()
            if await self._search(next(addresses)):
                backoff = Backoff(*_SEARCH_SECONDS)
            await asyncio.sleep(backoff.next_pause())

    async def close(self, error: OctavoError) -> None:
        transports = [*self._former, *(it.transport for it in self._members.values())]
        await asyncio.gather(*(transport.close(error) for transport in transports))

    async def _search(self, address: str) -> bool:
        """Opens a connection, and says whether it led to another scheduler."""
        servers = Servers(
            self._servers.addresses, self._servers.credentials, self._servers.resume_seconds
        )
        servers.current = address
        self._former.append(transport := FailoverTransport(servers))
        connection = transport.connection()
        with suppress(OctavoError), connection.held(), octavo_errors():
            stub = connection.stub
            name = (await stub.GetStatus(pb.GetStatusRequest(), timeout=_PROBE_SECONDS)).name
            if name not in self._members:
                info = await stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=_PROBE_SECONDS)
                self._members[name] = Member(transport, connection, info.root_hash)
                self._former.remove(transport)
                logger.info("sending requests to scheduler %s", name)
                return True
        return False

    async def _drop_lost(self) -> None:
        for name, member in list(self._members.items()):
            if member.connection.is_retired.is_set():
                self._former.append(self._members.pop(name).transport)
        for transport in [it for it in self._former if not it.num_open]:
            self._former.remove(transport)
            await transport.close()
