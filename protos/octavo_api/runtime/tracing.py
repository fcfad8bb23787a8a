"""OpenTelemetry spans, joined across processes by W3C traceparents.

The library is imported only if an endpoint is set, because it slows every start.
"""

import os
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Span as SdkSpan

Attributes = Mapping[str, str | int | float]

_FLUSH_SECONDS = 2.0

_provider: "TracerProvider | None" = None


def start_tracing(role: str, endpoint: str | None) -> None:
    """Starts exporting spans if an endpoint is set, or raises ValueError for bad settings.

    The library reads the other OTEL_ variables itself.
    """
    global _provider
    variable = _variable("ENDPOINT")
    if not (endpoint or variable):
        return
    if endpoint and urlsplit(endpoint).scheme not in ("http", "https"):
        raise ValueError(f"--otlp-endpoint must start with http:// or https://, not {endpoint!r}")

    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    name = f"{os.environ.get('OTEL_SERVICE_NAME') or 'octavo'}-{role}"
    _provider = TracerProvider(resource=Resource.create({"service.name": name}))
    _provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))


def flush_spans() -> None:
    """Sends the buffered spans, and waits only briefly for a collector that does not answer."""
    if _provider:
        thread = threading.Thread(target=_provider.force_flush, daemon=True)
        thread.start()
        thread.join(_FLUSH_SECONDS)


class Span:
    """A span that has started. Its times are in seconds since 1970."""

    def __init__(self, span: "SdkSpan") -> None:
        self._span = span
        context = span.get_span_context()
        self.trace_id = f"{context.trace_id:032x}"
        self.traceparent = f"00-{self.trace_id}-{context.span_id:016x}-{context.trace_flags:02x}"
        self.is_recorded = span.is_recording()

    def end(self, time: float, attributes: Attributes | None = None, error: str = "") -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes or {})
        if error:
            self._span.set_status(StatusCode.ERROR, error)
        self._span.end(int(1e9 * time))


def start_span(name: str, traceparent: str, time: float, *, is_call: bool = True) -> Span | None:
    """Starts a span, or returns None if tracing is off. `is_call` makes it a server span."""
    if not _provider:
        return None
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent})
    kind = SpanKind.SERVER if is_call else SpanKind.INTERNAL
    tracer = _provider.get_tracer("octavo")
    return Span(tracer.start_span(name, parent, kind, start_time=int(1e9 * time)))


def _variable(name: str) -> str | None:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}")
    return next(filter(None, map(os.environ.get, names)), None)


def _exporter(endpoint: str | None) -> Any:
    protocol = _variable("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint)
    if protocol != "http/protobuf":
        raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    if endpoint and not urlsplit(endpoint).path.strip("/"):
        endpoint = endpoint.rstrip("/") + "/v1/traces"
    return over_http.OTLPSpanExporter(endpoint)
