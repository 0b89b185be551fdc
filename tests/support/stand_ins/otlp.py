"""A receiver of OTLP over HTTP, which decodes with the protocol's own definitions."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.waiting import until

CALLERS_SPAN = "00f067aa0ba902b7"


def traceparent(trace_id, *, sampled=True):
    return {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-0{sampled:d}"}


class OtlpReceiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans = []
        self.headers = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    async def trace(self, trace_id, *names):
        """The trace's spans by name, once those named have arrived."""

        def arrived():
            spans = {span.name: span for span in list(self.spans) if span.trace_id == trace_id}
            return spans.keys() >= set(names) and spans

        return await until(arrived)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.server.headers = self.headers
            self.server.spans += _spans_in(ExportTraceServiceRequest.FromString(body))
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _spans_in(export):
    return [
        SimpleNamespace(
            name=span.name,
            trace_id=span.trace_id.hex(),
            id=span.span_id.hex(),
            parent=span.parent_span_id.hex(),
            seconds=(span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
            failed=span.status.code == span.status.STATUS_CODE_ERROR,
            attributes=_values(span.attributes) | _values(source.resource.attributes),
        )
        for source in export.resource_spans
        for scope in source.scope_spans
        for span in scope.spans
    ]


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}
