"""Sends each request where the router says, and again when that place is lost."""

from collections.abc import Callable

import grpc

from octavo_api.errors import OctavoError
from octavo_api.settings import SchedulerSettings
from scheduler_service.fleet.catalog import Catalog
from scheduler_service.fleet.engine import Engine
from scheduler_service.fleet.failover import Displaced, Failover
from scheduler_service.fleet.router import Router, Target
from scheduler_service.requests.generation import Generation
from scheduler_service.requests.order import Order


class Dispatcher:
    def __init__(
        self,
        catalog: Catalog,
        settings: SchedulerSettings,
        routing: str,
        unavailable: Callable[[], OctavoError],
    ) -> None:
        self.router = Router(routing)
        self.failover = Failover(self.submit, lambda: self.is_live, settings.worker_wait_seconds)
        self._catalog = catalog
        self._settings = settings
        self._unavailable = unavailable

    @property
    def is_live(self) -> bool:
        return self.router.own.is_live or self.router.remote.is_live

    def submit(self, generation: Generation, order: Order) -> None:
        adapter, capacity = order.first.adapter, self._catalog.adapter_capacity
        if adapter and adapter.num_pages > min(capacity.num_host_pages, capacity.num_device_pages):
            # A smaller worker has joined since the adapter was checked.
            message = f"lora: the adapter's {adapter.num_pages} pages do not fit every worker"
            raise OctavoError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, "lora")
        target = self._choose(order, False)
        if not isinstance(target, Engine):
            raise self._unavailable()
        target.submit(generation, order)

    def displace(self, requests: list[Displaced], reason: str) -> None:
        self.failover.take(requests, reason)

    def _choose(self, order: Order, may_relay: bool) -> Target | None:
        if target := self.router.obvious_choice(may_relay):
            return target
        first, size = order.first, self._catalog.tokens_per_block
        # The sequence keeps these hashes, so the planner need not make them.
        blocks, count = first.blocks, (first.num_prompt_tokens - 1) // size
        blocks.num_public_blocks = order.num_public_tokens // size
        blocks.extend_hashes(self._catalog.root_hash, first.token_ids, count, size)
        return self.router.choose(blocks.hashes[:count], size, blocks.adapter_digest, may_relay)
