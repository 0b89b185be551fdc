"""One client's inference request, from its arrival to the last byte of its reply."""

import time
from collections.abc import Callable

from aiohttp import web

from poold.domain.access import KeySpec
from poold.domain.endpoints import CHAT, COMPLETIONS, Endpoint
from poold.domain.routes import Target
from poold.net import sse
from poold.net.reply import Reply, Traffic
from poold.router.peek import FormBody, JsonBody, with_members
from poold.router.resume import Splice
from poold.router.transcript import Transcript
from poold.router.usage import usage_in

_ASK_FOR_USAGE = b',"stream_options":{"include_usage":true}}'
_BYTES_A_TOKEN = 4
# An image's bytes say little about its tokens.
_LARGEST_GUESS = 32_768


class Exchange(Reply):
    """The sink of every attempt. An ordinary token passes through `write` unparsed."""

    # Defaults stand on the class, so that a request pays only for what it uses.
    body: JsonBody | FormBody
    key: KeySpec | None = None
    session: str | None = None
    asked: str | None = None
    """The name that the client sent."""
    model: str | None = None
    """The name that is being served, after splits and fallbacks."""
    alias = ""
    """The model that serves it, which differs for a LoRA adapter."""
    target: Target | None = None
    own_headers = b""
    """The header lines that do not depend on the instance."""
    on_waiting: Callable[["Exchange", bool], None] | None = None
    withdrawals = 0
    queue_s = 0.0
    wake_s = 0.0
    first_byte_at: float | None = None
    writes = 0
    usage: tuple[int, int] | None = None
    transcript: Transcript | None = None
    splice: Splice | None = None
    _queued_at: Target | None = None
    _hides_usage = False
    _held = b""

    def __init__(self, request: web.BaseRequest, endpoint: Endpoint, traffic: Traffic, identifier: str) -> None:
        super().__init__(request, endpoint.dialect, traffic)
        self.endpoint = endpoint
        self.id = identifier
        self.began = time.monotonic()

    @property
    def streams_text(self) -> bool:
        return self.body.fields.stream is True and (self.endpoint is CHAT or self.endpoint is COMPLETIONS)

    @property
    def guessed_prompt_tokens(self) -> int:
        return 0 if self.endpoint.multipart else min(len(self.body.data) // _BYTES_A_TOKEN, _LARGEST_GUESS)

    def tokens(self, *, cut_short: bool) -> tuple[int, int]:
        """Prompt and completion tokens. They are guessed where the engine worked but never said how much."""
        if not cut_short:
            return self.usage or ((self.guessed_prompt_tokens, self.writes) if self.writes else (0, 0))
        if not self.writes and self.target in (None, self._queued_at):
            return 0, 0
        # Hanging up must not be a way round a limit.
        prompt, completion = self.usage or (self.guessed_prompt_tokens, 0)
        return prompt, completion or self.writes

    def body_for(self, model: str) -> bytes:
        """A stream tells its usage only when asked, so poold asks, and hides the answer if the client did not."""
        data, options = self.body.for_model(model), self.body.fields.stream_options
        if not self.streams_text or not isinstance(options, dict | None) or (options and options.get("include_usage")):
            return data
        self._hides_usage = True
        if options is None and data.endswith(b"}") and b'"stream_options"' not in data:
            return data[:-1] + _ASK_FOR_USAGE
        # Without include_usage, continuous_usage_stats had no effect, and it must not begin to.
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

    def write(self, events: bytes) -> None:
        if self.splice or self._held or events.find(b'"usage"') >= 0 or events.find(b'"finish_reason":"') >= 0:
            events = b"".join(map(self._examine, sse.split(events)))
            if not events:
                return
        self._pass_on(events)

    def flush(self) -> None:
        """The attempt has ended, so no usage event will follow what is being held."""
        held, self._held = self._held, b""
        if held:
            self._pass_on(held)

    def _pass_on(self, events: bytes) -> None:
        if not self.writes:
            self.first_byte_at = time.monotonic()
        self.writes += 1
        if self.transcript:
            self.transcript.add(events)
        Reply.write(self, events)

    def _examine(self, event: bytes) -> bytes:
        if self.splice and not (event := self.splice.rewrite(event)):
            return b""
        counted = usage_in(event, self.usage)
        self.usage = counted or self.usage
        if not self._hides_usage:
            return event
        held, self._held = self._held, b""
        if counted and not (chunk := sse.payload(event)).get("choices"):
            # vLLM signs its last event, which without this one would have been the one before.
            signature = chunk.get("system_fingerprint")
            return sse.event_of(sse.payload(held) | {"system_fingerprint": signature}) if held and signature else held
        if b'"finish_reason":"' in event:
            self._held = event
            return held
        return held + event
