"""Relays calls to someone else's OpenAI-compatible service, with poold's key for it."""

import ssl
from urllib.parse import urlsplit

import msgspec
from attrs import evolve

import poold
from poold.domain.endpoints import Dialect
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, NotDelivered, Sink, Source, UpstreamFailed
from poold.net.client.relay import relay
from poold.net.client.upstream import Upstream

# Shorter keys, such as "EMPTY", are no secrets, and masking them would garble answers.
_SHORTEST_SECRET = 8


class RemoteService:
    def __init__(self, model: str, url: str, key: str | None, tls: ssl.SSLContext | None) -> None:
        """`tls` is needed for an https URL."""
        base = urlsplit(url)
        self._name = f"The remote service of {model!r}"
        self._upstream = Upstream(base.netloc, base.hostname or "", base.port or (443 if tls else 80), tls)
        self._upstream.host_header = base.netloc.encode()
        self._upstream.is_peer = False
        self._base = base.path.rstrip("/") or "/v1"
        self._key = (key or "").encode()

    def close(self) -> None:
        self._upstream.close()

    async def relay(self, call: Call, sink: Sink) -> Answer:
        """Raises `PoolError` for every failure that is not the request's own."""
        method, path = call.line or ("POST", call.endpoint.path)
        target = self._base + path[3:] if path.startswith("/v1/") else self._base.removesuffix("/v1") + path
        masked = _Masked(call, sink, self._key if len(self._key) >= _SHORTEST_SECRET else b"")
        try:
            answer = await relay(
                self._upstream, masked.call, masked, headers=self._headers(call), line=f"{method} {target}".encode()
            )
        except (NotDelivered, UpstreamFailed) as error:
            cause = masked.mask(error.message.replace("The engine", "It", 1).encode()).decode()
            raise PoolError(Code.ENGINE_FAILED, f"{self._name} failed. {cause}") from None
        masked.flush()
        answer.body = answer.body and masked.mask(answer.body)
        if answer.body is not None:
            self._check(answer.status, answer.body, answer.retry_after_s)
        return answer

    def _headers(self, call: Call) -> bytes:
        headers = b"User-Agent: poold/%b\r\n" % poold.__version__.encode()
        if self._key:
            headers += b"Authorization: Bearer %b\r\n" % self._key
            headers += b"x-api-key: %b\r\n" % self._key if call.endpoint.dialect is Dialect.ANTHROPIC else b""
        return headers

    def _check(self, status: int, body: bytes, retry_after_s: float) -> None:
        """Passed on, these statuses would make a client doubt its own key and its own limits."""
        if status in (401, 402, 403, 407):
            # Its message is left out, since services quote a part of the key in it.
            fix = "The pool's operator must check that model's api_key and its account. Your own key is not the cause."
            raise PoolError(Code.ENGINE_FAILED, f"{self._name} refused the pool's access ({status}). {fix}")
        if status == 429:
            message = f"{self._name} is limiting the pool's requests, and says: {_message_in(body)}"
            raise PoolError(Code.WORKER_BUSY, message, retry_after_s=retry_after_s)
        if 300 <= status < 400:
            raise PoolError(
                Code.ENGINE_FAILED, f"{self._name} answered with a redirect ({status}). Correct that model's url."
            )


class _Masked:
    """A `Sink` and a `BodySink` that keep the key out of a reply, since a service may repeat what it was sent."""

    def __init__(self, call: Call, sink: Sink, secret: bytes) -> None:
        self.call = evolve(call, body_sink=call.body_sink and self, trusts_end=True)
        self.queued, self.admitted, self.attach = sink.queued, sink.admitted, sink.attach
        self._sink, self._body_sink, self._secret = sink, call.body_sink, secret
        self._held = b""

    def mask(self, data: bytes) -> bytes:
        """The length stays, since it may have been announced."""
        return data.replace(self._secret, b"*" * len(self._secret)) if self._secret else data

    def write(self, events: bytes) -> None:
        self._sink.write(self.mask(events))

    def begin_body(
        self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes = b""
    ) -> None:
        assert self._body_sink
        self._body_sink.begin_body(status, self.mask(content_type), length, source, self.mask(headers))

    def write_body(self, data: bytes) -> None:
        """An end that could be the key's beginning is held back until the next piece."""
        data = self.mask(self._held + data)
        ends = range(max(len(data) - len(self._secret) + 1, 0), len(data))
        cut = next((at for at in ends if self._secret.startswith(data[at:])), len(data))
        self._held = data[cut:]
        if self._body_sink and cut:
            self._body_sink.write_body(data[:cut])

    def flush(self) -> None:
        if self._body_sink and self._held:
            self._body_sink.write_body(self._held)


def _message_in(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:500]
    except (ValueError, RecursionError, LookupError, TypeError):
        return body[:500].decode(errors="replace")
