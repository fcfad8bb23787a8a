"""Reports each HTTP request: in metrics, and if they are on, in a span and a log line."""

import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable

from aiohttp import web
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)

from octavo_api.runtime.buckets import LATENCY_BUCKETS
from octavo_api.runtime.logs import log_event
from octavo_api.runtime.process_metrics import ServiceCollector
from octavo_api.runtime.tracing import start_span
from octavo_api.v1.usage_pb2 import RateLimits

_MAX_ID_CHARS = 128
_MAX_REMEMBERED_FIELDS = 4096

logger = logging.getLogger(__name__)


class RequestRecord:
    """What is reported about one HTTP request. Its handler fills it in."""

    def __init__(self, request: web.Request, is_probe: bool) -> None:
        """A probe, or a request for an unknown path, gets no span and no log line."""
        resource = request.match_info.route.resource
        # Metrics use the route's pattern, because a client could vary the path without limit.
        self.route = resource.canonical if resource else "unknown"
        given = request.headers.get("X-Request-Id", "")
        is_usable = given.isascii() and given.isprintable() and 0 < len(given) <= _MAX_ID_CHARS
        self.id = given if is_usable else f"req-{secrets.token_hex(12)}"
        self.start_time = time.time()
        # As in nginx, 499 means that the client left before the end.
        self.status = 499
        self.facts: dict[str, str | int] = {"http_request_id": self.id}
        self.ignored_fields: list[str] = []
        # The scheduler fills this in as it admits or refuses the request.
        self.rate_limits = RateLimits()
        self.is_probe = is_probe
        parent = request.headers.get("traceparent", "")
        name = f"{request.method} {self.route}"
        self.span = None if self.is_probe else start_span(name, parent, self.start_time)
        # With no span of its own, the gateway passes on its client's.
        self.traceparent = parent if parent.isascii() and len(parent) <= _MAX_ID_CHARS else ""
        if self.span:
            self.traceparent = self.span.traceparent


RECORD = web.RequestKey("record", RequestRecord)


class HttpMetrics(ABC):
    @abstractmethod
    def count(self, route: str, status: int, seconds: float) -> None:
        """Counts a request that has ended."""

    @abstractmethod
    async def text(self, is_scheduler_up: bool) -> str:
        """Returns the gateway's metrics in Prometheus's format."""


class LocalMetrics(HttpMetrics):
    def __init__(self, count_open: Callable[[], float]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        ServiceCollector("octavo_gateway", registry=registry)
        self._requests = Counter(
            "octavo_http_requests", "Requests that ended.", ["route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "octavo_http_request_seconds",
            "From a request's headers to the end of its answer.",
            ["route"],
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self._is_up = Gauge("octavo_scheduler_up", "1 if it gave its metrics.", registry=registry)
        in_progress = Gauge("octavo_http_open_requests", "In progress.", registry=registry)
        in_progress.set_function(count_open)

    def count(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    async def text(self, is_scheduler_up: bool) -> str:
        self._is_up.set(is_scheduler_up)
        return generate_latest(self._registry).decode()


class Telemetry:
    def __init__(self, metrics: HttpMetrics, logs_requests: bool) -> None:
        self.metrics = metrics
        self._logs_requests = logs_requests
        self._logged_fields: OrderedDict[tuple[str, str], None] = OrderedDict()

    def log_ignored_fields(self, tenant: str, names: list[str]) -> None:
        """Logs each name once for each tenant, while it is among the newest few thousand."""
        logged = self._logged_fields
        if new := [name for name in names if (tenant, name) not in logged]:
            log_event(logger, "ignoring request fields", {"tenant": tenant, "names": new})
            logged.update(((tenant, name), None) for name in new)
            while len(logged) > _MAX_REMEMBERED_FIELDS:
                logged.popitem(last=False)

    def log_refused_fields(self, record: RequestRecord, tenant: str, names: list[str]) -> None:
        fields = {"tenant": tenant, "names": names, "http_request_id": record.id}
        log_event(logger, "refused request fields", fields)

    def report(self, record: RequestRecord) -> None:
        now, span = time.time(), record.span
        self.metrics.count(record.route, record.status, now - record.start_time)
        if span:
            attributes = {f"octavo.{name}": value for name, value in record.facts.items()}
            attributes |= {"http.route": record.route, "http.response.status_code": record.status}
            span.end(now, attributes, str(record.status) if record.status >= 500 else "")
        if self._logs_requests and not record.is_probe:
            fields = {
                **record.facts,
                "route": record.route,
                "status": record.status,
                "total_ms": round(1000 * (now - record.start_time), 1),
                "trace_id": span and span.trace_id,
            }
            log_event(logger, "request ended", fields)
