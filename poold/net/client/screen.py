"""Stands between a remote service and the relay, and turns its quiet ways of failing into plain ones.

A reply with the status 200 is held back until it has shown that it is no error. So an error inside it is treated
as if it had been the status, and another model can still answer.
"""

import asyncio
import re
from typing import Any

from poold.domain.errors import Code, PoolError
from poold.domain.inference import Source, UpstreamFailed
from poold.net.client.upstream import Exchange, Upstream
from poold.protocols import sse
from poold.protocols.decoding import count_in, object_in
from poold.util.cancel_scope import CancelScope

_MOST_HELD = 256 * 1024
_OPENING_EVENTS = ("ping", "keepalive", "message_start", "response.created", "response.queued", "response.in_progress")
_STATUS_BY_WORDS = (
    (429, "rate.?limit|quota|exhausted|too.?many|throttl"),
    (401, "authenticat|api.?key|permission|billing"),
    (400, "invalid|context.?length|content.?(filter|policy)|not.?found|too.?large"),
)


class Silent(PoolError):
    def __init__(self, seconds: float) -> None:
        super().__init__(
            Code.REQUEST_TIMEOUT, f"It sent nothing for {seconds:.3g} s. See hang_timeout_s.", in_doubt=True
        )


class _Refused(Exception):
    """Ends the exchange at an error event, since the service may keep the stream open."""


class ReplyScreen:
    """For one call. To the relay it is the `Destination` and the `Source`, and to the connection the `Exchange`."""

    is_peer = False

    def __init__(self, upstream: Upstream, silence_s: float, *, looks_inside: bool, expects_json: bool) -> None:
        self.name, self.host_header = upstream.name, upstream.host_header
        self._upstream = upstream
        self._silence_s, self._looks_inside, self._expects_json = silence_s, looks_inside, expects_json
        self._loop = asyncio.get_running_loop()
        self._scope: CancelScope[PoolError] = CancelScope()
        self._heard_at, self._is_paused = self._loop.time(), False
        self._held: bytearray | None = None
        self._framer: sse.Framer | None = None

    async def send(self, exchange: Exchange) -> None:
        self._relay = exchange
        self._timer = self._loop.call_later(self._silence_s, self._check_silence)
        try:
            with self._scope:
                await self._upstream.send(self)
            if self._held is not None:
                self._judge_whole(bytes(self._held))
        except _Refused:
            pass
        finally:
            self._timer.cancel()
            # The relay refers to this object, and the cycle would keep the request's body in memory.
            del self._relay

    def write_to(self, transport: asyncio.Transport) -> None:
        self._relay.write_to(transport)

    def on_head(self, status: int, headers: dict[bytes, bytes], source: Source) -> None:
        self._heard_at, self._headers, self._source = self._loop.time(), headers, source
        kind = headers.get(b"content-type", b"")
        is_stream = kind.startswith(sse.CONTENT_TYPE)
        if status == 200 and self._looks_inside and (is_stream or b"json" in kind or self._expects_json):
            self._held, self._framer = bytearray(), sse.Framer() if is_stream else None
        else:
            self._relay.on_head(status, headers, self)

    def on_data(self, data: bytes) -> None:
        self._heard_at = self._loop.time()
        if self._held is None:
            self._relay.on_data(data)
            return
        self._held += data
        if any(map(self._has_content, self._framer.feed(data) if self._framer else ())) or len(self._held) > _MOST_HELD:
            self._pass_on(200, bytes(self._held))

    def pause(self) -> None:
        self._is_paused = True
        self._source.pause()

    def resume(self) -> None:
        self._is_paused, self._heard_at = False, self._loop.time()
        self._source.resume()

    def _has_content(self, event: bytes) -> bool:
        data = sse.data_of(event).strip()
        self._refuse_if_error(data or event)
        return bool(data) and data != b"[DONE]" and not _only_opens(object_in(data))

    def _judge_whole(self, body: bytes) -> None:
        if self._framer:
            if not self._has_content(self._framer.rest()):
                raise UpstreamFailed("Its stream ended before the answer had begun.")
        elif not body.lstrip().startswith((b"{", b"[")):
            raise UpstreamFailed(f"Its reply is not JSON: {body[:100].decode(errors='replace')!r}.")
        elif b'"error"' in body:
            self._refuse_if_error(body)
        self._pass_on(200, body)

    def _refuse_if_error(self, data: bytes) -> None:
        # Google wraps an error in a list.
        value = object_in(data.strip().removeprefix(b"[").removesuffix(b"]"))
        if error := _error_in(value):
            self._headers = self._headers | {b"content-type": b"application/json"}
            reply = value if value.get("error") is error else {"error": error}
            self._pass_on(_status_of(error), sse.data_of(sse.event_of(reply)).strip())
            raise _Refused

    def _pass_on(self, status: int, data: bytes) -> None:
        self._held = None
        self._relay.on_head(status, self._headers, self)
        self._relay.on_data(data)

    def _check_silence(self) -> None:
        left_s = self._silence_s if self._is_paused else self._heard_at + self._silence_s - self._loop.time()
        if left_s > 0:
            self._timer = self._loop.call_later(left_s, self._check_silence)
        else:
            self._scope.cancel(Silent(self._silence_s))


def _error_in(reply: dict[str, Any]) -> Any:
    match reply:
        case {"error": error} if error:
            return error
        case {"response": {"error": error}} | {"choices": [{"error": error}, *_]}:
            return error
        case {"type": "error"} | {"object": "error"}:
            return reply
    return None


def _status_of(error: Any) -> int:
    signs = [error.get(name) for name in ("code", "status", "type")] if isinstance(error, dict) else []
    numbers = (number for number in map(count_in, signs) if number and 400 <= number < 600)
    named = (status for status, words in _STATUS_BY_WORDS if re.search(words, str(signs), re.IGNORECASE))
    return next(numbers, None) or next(named, 502)


def _only_opens(event: dict[str, Any]) -> bool:
    """Services send such events before they know whether they can answer."""
    match event:
        case {"choices": [{"delta": dict(delta)} as choice]} if not choice.get("finish_reason"):
            return not any(value for name, value in delta.items() if name != "role")
        case {"choices": []}:
            return not event.get("usage")
    return event.get("type") in _OPENING_EVENTS
