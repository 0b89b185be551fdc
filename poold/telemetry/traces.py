"""OpenTelemetry spans for inference requests. This module is imported only where traces are configured.

POST /v1/chat/completions                   the router
  POST /proxy/{alias}/v1/chat/completions   the worker, if it is on another host
    queue                                   only if the request had to wait
      wake                                  the part of that for which the instance was not awake
    upstream                                the engine, whose own spans come below it
"""

import asyncio
import re
import time
from collections.abc import Mapping
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

import poold
from poold.config.telemetry import TracingConfig
from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Backend, Call, Sink, SinkWrapper
from poold.protocols.registry import ENDPOINTS

_EXPORT_TIMEOUT_S = 3
_INFERENCE_PATHS = frozenset(endpoint.path for endpoint in ENDPOINTS)
_CONTEXT_LINES = re.compile(rb"^trace(?:parent|state): [^\r\n]*\r\n", re.MULTILINE)
_ATTRIBUTES = {
    "request_id": "poold.request_id",
    "model": "gen_ai.request.model",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "status": "http.response.status_code",
    "error": "error.type",
    "key": "poold.key",
    "worker": "poold.worker",
    "instance": "poold.instance",
    "queue_s": "poold.queue_s",
    "ttft_s": "poold.ttft_s",
}


class Tracing:
    def __init__(self, config: TracingConfig, node_id: str) -> None:
        service = {"service.name": "poold", "service.version": poold.__version__, "service.instance.id": node_id}
        self._provider = TracerProvider(
            ParentBased(TraceIdRatioBased(config.sample_ratio)), Resource.create(service), shutdown_on_exit=False
        )
        exporter = OTLPSpanExporter(config.traces_url, headers=config.headers, timeout=_EXPORT_TIMEOUT_S)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("poold")

    def watch(self, app: web.Application) -> None:
        """Give each inference request to this listener a span."""

        @web.middleware
        async def in_a_span(request: web.Request, handler: Handler) -> web.StreamResponse:
            resource = request.match_info.route.resource
            route = resource.canonical if resource else ""
            if request.method != "POST" or route.removeprefix("/proxy/{alias}") not in _INFERENCE_PATHS:
                return await handler(request)
            parent = TraceContextTextMapPropagator().extract(request.headers)
            attributes = {"http.request.method": "POST", "http.route": route}
            with self._tracer.start_as_current_span(f"POST {route}", parent, SpanKind.SERVER, attributes) as span:
                # The relay passes these headers on, so the next hop becomes this span's child.
                headers = request.headers.copy()
                headers.popall("tracestate", None)
                headers.update(_context_of(span))
                return await handler(request.clone(headers=headers))

        app.middlewares.append(in_a_span)

    def describe(self, entry: Mapping[str, Any]) -> str | None:
        """Put a call's audit entry on its span, and return the id of the trace if that is kept."""
        span = trace.get_current_span()
        if not span.is_recording():
            return None
        span.set_attributes({name: entry[key] for key, name in _ATTRIBUTES.items() if entry.get(key) is not None})
        if entry["status"] >= 500:
            span.set_status(StatusCode.ERROR)
        return trace.format_trace_id(span.get_span_context().trace_id)

    def around(self, backend: Backend) -> Backend:
        return _TracedBackend(backend, self._tracer)

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)


class _TracedBackend:
    def __init__(self, backend: Backend, tracer: Tracer) -> None:
        self._backend = backend
        self._tracer = tracer

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        if not trace.get_current_span().is_recording():
            return await self._backend.infer(instance, call, sink)
        # The call is changed in place, since a copy would keep its body from being dropped.
        headers = call.headers
        visit = _TracingSink(self._tracer, instance, call, sink)
        try:
            answer = await self._backend.infer(instance, call, visit)
            visit.span.set_attribute("http.response.status_code", answer.status)
            return answer
        except PoolError as error:
            # Only the code, since an engine's message may quote the prompt.
            visit.span.set_attribute("error.type", error.code.value)
            visit.span.set_status(StatusCode.ERROR)
            raise
        finally:
            call.headers = headers
            visit.span.end()


class _TracingSink(SinkWrapper):
    """A sink that follows a call from a worker's queue to its engine. `span` is where the call is now."""

    def __init__(self, tracer: Tracer, instance: str, call: Call, sink: Sink) -> None:
        super().__init__(sink)
        self._call = call
        self._tracer = tracer
        self._parent = trace.set_span_in_context(trace.get_current_span())
        self._attributes = {"poold.instance": instance}
        self._queued_at = 0
        self._go_upstream()

    def queued(self) -> None:
        # The request was queued, so the upstream span is dropped. A span that is never ended is never exported.
        self._queued_at = time.time_ns()
        self.span = self._tracer.start_span(
            "queue", self._parent, attributes=self._attributes, start_time=self._queued_at
        )
        self._inner.queued()

    def admitted(self, queue_s: float, wake_s: float) -> None:
        if wake_s:
            within = trace.set_span_in_context(self.span)
            wake = self._tracer.start_span("wake", within, attributes=self._attributes, start_time=self._queued_at)
            wake.end(min(self._queued_at + int(wake_s * 1e9), time.time_ns()))
        self.span.end()
        self._go_upstream()
        self._inner.admitted(queue_s, wake_s)

    def _go_upstream(self) -> None:
        self.span = self._tracer.start_span("upstream", self._parent, SpanKind.CLIENT, self._attributes)
        lines = "".join(f"{name}: {value}\r\n" for name, value in _context_of(self.span).items())
        self._call.headers = _CONTEXT_LINES.sub(b"", self._call.headers) + lines.encode()


def _context_of(span: Span) -> dict[str, str]:
    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(span))
    return headers
