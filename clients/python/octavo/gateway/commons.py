"""What a gateway's processes share: the limit on requests, the metrics and stored responses.

Their parent keeps all three. Each process reaches them over its link, through a stand-in for the
part that a lone gateway has itself.
"""

from contextlib import ExitStack
from itertools import count
from typing import Any, cast

from octavo.gateway.backend.response_store import MemoryStore, ResponseStore, StoredResponse
from octavo.gateway.errors import ApiError
from octavo.gateway.http.admission import RequestLimiter
from octavo.gateway.http.telemetry import HttpMetrics, LocalMetrics
from octavo_api.runtime.link import Link
from octavo_api.settings.core import GatewaySettings


class Commons:
    def __init__(self, settings: GatewaySettings) -> None:
        self.limiter = RequestLimiter(settings)
        self.metrics = LocalMetrics(lambda: self.limiter.num_open)
        self.responses = MemoryStore(settings)


class CommonsAccess:
    """The parent's end of one process's link."""

    def __init__(self, commons: Commons) -> None:
        self._commons = commons
        self._places: dict[int, ExitStack] = {}

    def enter(self, number: int, tenant: str, runs_model: bool) -> ApiError | None:
        """Counts a request as open until `leave`, or returns its refusal."""
        self._places[number] = place = ExitStack()
        try:
            place.enter_context(self._commons.limiter.admit(tenant, runs_model))
        except ApiError as refusal:
            return refusal
        return None

    def leave(self, number: int) -> None:
        self._places.pop(number).close()

    def leave_all(self) -> None:
        for number in list(self._places):
            self.leave(number)

    def on_metrics(self, method: str, *arguments: object) -> Any:
        return getattr(self._commons.metrics, method)(*arguments)

    def on_responses(self, method: str, *arguments: object) -> Any:
        return getattr(self._commons.responses, method)(*arguments)


class SharedLimiter(RequestLimiter):
    """The limit on open requests' bytes protects one process's memory, and so is not shared."""

    def __init__(self, settings: GatewaySettings, parent: Link) -> None:
        super().__init__(settings)
        self._parent = parent
        self._numbers = count()

    async def confirm(self, tenant: str, runs_model: bool, resources: ExitStack) -> None:
        resources.callback(self._parent.notify, "leave", number := next(self._numbers))
        if refusal := await self._parent.call("enter", number, tenant, runs_model):
            raise refusal


class SharedMetrics(HttpMetrics):
    def __init__(self, parent: Link) -> None:
        self._parent = parent

    def count(self, route: str, status: int, seconds: float) -> None:
        self._parent.notify("on_metrics", "count", route, status, seconds)

    async def text(self, is_scheduler_up: bool) -> str:
        return str(await self._parent.call("on_metrics", "text", is_scheduler_up))


class SharedStore(ResponseStore):
    def __init__(self, settings: GatewaySettings, parent: Link) -> None:
        super().__init__(settings)
        self._parent = parent

    async def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        return cast(StoredResponse | None, await self._ask("get", tenant, response_id))

    async def put(
        self, tenant: str, response_id: str, response: StoredResponse, if_running: bool = False
    ) -> bool:
        return bool(await self._ask("put", tenant, response_id, response, if_running))

    async def renew(self, tenant: str, response_id: str, running_until: float) -> bool:
        return bool(await self._ask("renew", tenant, response_id, running_until))

    async def delete(self, tenant: str, response_id: str) -> bool:
        return bool(await self._ask("delete", tenant, response_id))

    async def _ask(self, method: str, *arguments: object) -> Any:
        return await self._parent.call("on_responses", method, *arguments)
