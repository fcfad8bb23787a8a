"""An OpenTelemetry collector, over HTTP on the loopback."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["Content-Length"]))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans:
            facts = {item.key: item.value.string_value for item in group.resource.attributes}
            for scope in group.scope_spans:
                self.server.spans += [(facts["service.name"], span) for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.spans = []  # each with its service's name
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, **variables):
        """Services that start in this block send their spans here."""
        url = f"http://127.0.0.1:{self.server_port}"
        own = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "100"}
        return patch.dict(os.environ, own | variables)

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)
