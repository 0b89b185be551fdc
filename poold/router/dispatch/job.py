"""Dispatch's private state for one request, from which the outcome is made."""

from collections.abc import Callable

from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Source
from poold.domain.wire.routes import Target
from poold.router.admission.body import with_members
from poold.router.dispatch.request import InferenceRequest, Outcome, ReplyWriter
from poold.router.streams.filter import StreamFilter
from poold.router.usage import usage_in

_ASK_FOR_USAGE = b',"stream_options":{"include_usage":true}}'


class DispatchJob:
    """It is the `Sink` of each attempt."""

    # The defaults are class attributes, so that a request pays only for those that it changes.
    model: str | None = None
    """The name that is being served, after splits and fallbacks."""
    alias = ""
    """The model that serves that name. The two differ for a LoRA adapter."""
    target: Target | None = None
    on_waiting: Callable[["DispatchJob", bool], None] | None = None
    withdrawals = 0
    queue_s = 0.0
    wake_s = 0.0
    _queued_at: Target | None = None

    def __init__(self, request: InferenceRequest, writer: ReplyWriter) -> None:
        self.request = request
        self.writer = writer
        self.stream = StreamFilter(writer.write)
        self.write = self.stream.write

    def body_for(self, model: str) -> bytes:
        """A stream reports its usage only when asked. So poold asks, and hides the answer if the client did not."""
        body = self.request.body
        data, options = body.for_model(model), body.fields.stream_options
        if not self.request.streams_text or not isinstance(options, dict | None):
            return data
        if options and options.get("include_usage"):
            return data
        self.stream.hides_usage = True
        if options is None and data.endswith(b"}") and b'"stream_options"' not in data:
            return data[:-1] + _ASK_FOR_USAGE
        # continuous_usage_stats had no effect without include_usage, so it is dropped.
        kept = {name: value for name, value in (options or {}).items() if name != "continuous_usage_stats"}
        return with_members(data, stream_options=kept | {"include_usage": True})

    def queued(self) -> None:
        self._queued_at = self.target
        if self.on_waiting:
            self.on_waiting(self, True)

    def admitted(self, queue_s: float, wake_s: float) -> None:
        self._queued_at = None
        self.queue_s += queue_s
        self.wake_s += wake_s
        if self.on_waiting:
            self.on_waiting(self, False)

    def attach(self, source: Source) -> None:
        self.writer.attach(source)

    def outcome(self, answer: Answer | None, error: PoolError | None) -> Outcome:
        stream = self.stream
        if answer and answer.body is not None:
            stream.first_byte_at, stream.usage = answer.first_byte_at, usage_in(answer.body)
        cut_short = self.writer.ended_by is not None or (answer is None and (error is None or stream.writes > 0))
        prompt, completion = self.tokens(cut_short=cut_short)
        return Outcome(
            answer, error, self.model, self.target, prompt, completion, self.queue_s, self.wake_s, stream.first_byte_at
        )

    def tokens(self, *, cut_short: bool) -> tuple[int, int]:
        """Prompt and completion tokens. They are estimated if the engine did work and reported no usage."""
        usage, writes = self.stream.usage, self.stream.writes
        if not cut_short:
            return usage or ((self.request.guessed_prompt_tokens, writes) if writes else (0, 0))
        if not writes and self.target in (None, self._queued_at):
            return 0, 0
        # A client must not get around its limit by hanging up.
        prompt, completion = usage or (self.request.guessed_prompt_tokens, 0)
        return prompt, completion or writes
