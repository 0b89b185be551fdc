"""Dispatch's private state for one request, from which the outcome is made."""

import time
from collections.abc import Callable

from poold.domain.endpoints import RESPONSES, Dialect
from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Call, Source
from poold.domain.presets import merged
from poold.domain.quotas import Price
from poold.domain.splits import Split
from poold.domain.wire.routes import Route, Target
from poold.router.admission.body import with_members
from poold.router.dispatch.balancer import WITHDRAWALS_AT_MOST
from poold.router.dispatch.context import limits_in, overflow_in
from poold.router.dispatch.request import InferenceRequest, Outcome, ReplyWriter
from poold.router.streams.filter import StreamFilter
from poold.router.usage import usage_in

_ASK_FOR_USAGE = b',"stream_options":{"include_usage":true}}'
_USAGE_BYTES = 4096


class DispatchJob:
    """It is the `Sink` of each attempt."""

    # The defaults are class attributes, so that a request pays only for those that it changes.
    model: str | None = None
    """The name that is being served, after splits and fallbacks."""
    alias = ""
    """The model that serves that name. The two differ for a LoRA adapter."""
    target: Target | None = None
    on_waiting: Callable[["DispatchJob", bool], None] | None = None
    split: Split | None = None
    """The split that the client asked for."""
    price: Price | None = None
    is_metered = False
    """The key has a limit on tokens, so it is charged also for those that it does not wait for."""
    fits = False
    """The model that is being served has `fit_max_tokens` on this route."""
    rewords_overflow = False
    output_limit = 0
    """The one that was sent last, if `fits`."""
    was_admitted = False
    withdrawals = 0
    queue_s = 0.0
    wake_s = 0.0
    call: Call | None = None
    sent_at = 0.0
    """When the latest attempt began or, if it had to wait, when it got its slot."""
    passed_through = False
    """A reply that was too large to hold has begun to go to the writer."""
    _queued_at: Target | None = None
    _tail = b""

    def __init__(self, request: InferenceRequest, writer: ReplyWriter) -> None:
        self.request = request
        self.writer = writer
        self.stream = StreamFilter(writer.write)
        self.write, self.write_token = self.stream.write, self.stream.write_token

    @property
    def has_begun(self) -> bool:
        """The client has a part of the reply."""
        return self.stream.writes > 0 or self.passed_through

    @property
    def is_queued(self) -> bool:
        return self._queued_at is not None and self._queued_at is self.target

    @property
    def has_slot(self) -> bool:
        return self.target not in (None, self._queued_at)

    @property
    def has_body(self) -> bool:
        return self.writer.ticket is None or not self.writer.ticket.dropped

    def call_for(self, model: str, route: Route | None = None, ceiling: int | None = None) -> Call:
        """`ceiling` is the highest output limit, if it is not the model's context."""
        request, writer, key = self.request, self.writer, self.request.key
        if route:
            self.price, fit = route.price, route.fit_max_tokens
            self.fits = request.endpoint.generates and (
                request.endpoint.dialect is Dialect.ANTHROPIC if fit is None else fit
            )
            # Codex sends no output limit, but it too must recognise a prompt that is too long.
            self.rewords_overflow = self.fits or (fit is None and request.endpoint is RESPONSES)
            self.output_limit = 0
        self.call = call = Call(
            request.endpoint, self.body_for(model, route, ceiling), request.headers, key.name, key.priority
        )
        call.ticket, call.body_sink, call.metered = writer.ticket, writer.body_sink and self, self.is_metered
        call.line, call.trusts_end = request.line, route is not None and not route.marks_stream_ends
        return call

    def refit(self, answer: Answer, route: Route) -> Answer | Call:
        """The answer for the client, or the call to make instead if a lower output limit would fit."""
        overflow = overflow_in(answer) if self.rewords_overflow else None
        if overflow is None or (overflow.blames_output and not self.fits):
            return answer
        if self.model and self.has_body and (limit := overflow.lowered(self.output_limit)) > 0:
            return self.call_for(self.model, route, limit)
        return overflow.for_agents(answer, self.request.endpoint.dialect)

    def begin_attempt(self, target: Target, alias: str) -> None:
        self.target, self.alias, self._queued_at, self.sent_at = target, alias, None, time.monotonic()
        self.writer.set_target(target)

    def drop_body(self) -> None:
        self.request.body.drop()
        self.withdrawals = WITHDRAWALS_AT_MOST
        if self.call:
            self.call.drop_body()
            self.call = None

    def body_for(self, model: str, route: Route | None = None, ceiling: int | None = None) -> bytes:
        """A stream reports its usage only when asked. So poold asks, and hides the answer if the client did not."""
        body = self.request.body
        split, options = self.split, body.fields.stream_options
        defaults, overrides = (route.defaults, route.overrides) if route else ({}, {})
        if split and (split.defaults or split.overrides):
            defaults, overrides = merged(defaults, split.defaults), merged(overrides, split.overrides)
        if self.fits and route:
            limits, ceiling = limits_in(body.fields, defaults, overrides), ceiling or route.profile.max_model_len
            lowered = {name: ceiling for name, limit in limits.items() if ceiling and limit > ceiling}
            overrides, self.output_limit = overrides | lowered, max((limits | lowered).values(), default=0)
        model = (route and route.served_name) or model
        data = body.with_presets(model, defaults, overrides) if defaults or overrides else body.for_model(model)
        if not self.request.streams_text or not isinstance(options, dict | None):
            return data
        if options and options.get("include_usage"):
            return data
        self.stream.hides_usage = True
        if options is None and data.endswith(b"}") and b'"stream_options"' not in data:
            return b"".join((memoryview(data)[:-1], _ASK_FOR_USAGE))
        # continuous_usage_stats had no effect without include_usage, so it is dropped.
        kept = {name: value for name, value in (options or {}).items() if name != "continuous_usage_stats"}
        return with_members(data, stream_options=kept | {"include_usage": True})

    def queued(self) -> None:
        self._queued_at = self.target
        if self.on_waiting:
            self.on_waiting(self, True)

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self._queued_at, self.sent_at = None, time.monotonic()
        self.was_admitted = True
        self.queue_s += queue_s
        self.wake_s += wake_s
        if self.on_waiting:
            self.on_waiting(self, False)

    def attach(self, source: Source) -> None:
        self.writer.attach(source)

    def begin_body(
        self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes = b""
    ) -> None:
        assert self.writer.body_sink
        self.passed_through, self.stream.first_byte_at = True, time.monotonic()
        self.writer.body_sink.begin_body(status, content_type, length, source, headers)

    def write_body(self, data: bytes) -> None:
        assert self.writer.body_sink
        # The usage object may lie across two pieces.
        window = self._tail + data
        self.stream.usage, self._tail = usage_in(window) or self.stream.usage, window[-_USAGE_BYTES:]
        self.writer.body_sink.write_body(data)

    def was_cut_short(self, answer: Answer | None, error: PoolError | None) -> bool:
        return self.writer.ended_by is not None or (answer is None and (error is None or self.has_begun))

    def outcome(self, answer: Answer | None, error: PoolError | None) -> Outcome:
        stream = self.stream
        if answer and answer.body is not None:
            stream.first_byte_at, stream.usage = answer.first_byte_at, usage_in(answer.body)
        prompt, completion = self.tokens(cut_short=self.was_cut_short(answer, error))
        return Outcome(
            answer,
            error,
            self.model,
            self.target,
            prompt,
            completion,
            self.queue_s,
            self.wake_s,
            stream.first_byte_at,
            self.price,
            self.was_admitted,
        )

    def tokens(self, *, cut_short: bool) -> tuple[int, int]:
        """Prompt and completion tokens. They are estimated if the engine did work and reported no usage."""
        usage, events = self.stream.usage, self.stream.events or self.stream.writes
        if not cut_short:
            return usage or ((self.request.guessed_prompt_tokens, events) if events else (0, 0))
        if not events and not self.has_slot:
            return 0, 0
        # A client must not get around its limit by hanging up.
        prompt, completion = usage or (self.request.guessed_prompt_tokens, 0)
        # The first event of an Anthropic stream already counts one token.
        return prompt, completion if completion > 1 else max(completion, events)
