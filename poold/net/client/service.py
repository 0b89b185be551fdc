"""Relays calls to someone else's OpenAI-compatible service, with poold's key for it."""

import ssl
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec.structs import replace

import poold
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, Event, NotDelivered, Sink, SinkWrapper, Source, UpstreamFailed
from poold.net.client.relay import relay
from poold.net.client.upstream import Upstream
from poold.protocols.base import message_in
from poold.protocols.registry import protocol_at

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
        masked = _Masked(sink, self._key if len(self._key) >= _SHORTEST_SECRET else b"")
        call.trusts_end = True
        try:
            answer = await relay(
                self._upstream, call, masked, headers=self._headers(call), line=f"{method} {target}".encode()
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
        return headers + protocol_at(call.endpoint.path).key_headers(self._key) if self._key else headers

    def _check(self, status: int, body: bytes, retry_after_s: float) -> None:
        """Passed on, these statuses would make a client doubt its own key and its own limits."""
        if status in (401, 402, 403, 407):
            # Its message is left out, since services quote a part of the key in it.
            fix = "The pool's operator must check that model's api_key and its account. Your own key is not the cause."
            raise PoolError(Code.ENGINE_FAILED, f"{self._name} refused the pool's access ({status}). {fix}")
        if status == 429:
            message = f"{self._name} is limiting the pool's requests, and says: {message_in(body)[:500]}"
            raise PoolError(Code.WORKER_BUSY, message, retry_after_s=retry_after_s)
        if 300 <= status < 400:
            raise PoolError(
                Code.ENGINE_FAILED, f"{self._name} answered with a redirect ({status}). Correct that model's url."
            )


class _Masked(SinkWrapper):
    """Keeps the key out of a reply, since a service may repeat what it was sent."""

    def __init__(self, sink: Sink, secret: bytes) -> None:
        super().__init__(sink)
        self._secret = secret
        self._held = b""

    def mask(self, data: bytes) -> bytes:
        """The length stays, since it may have been announced."""
        return data.replace(self._secret, b"*" * len(self._secret)) if self._secret else data

    def write(self, events: Sequence[Event]) -> None:
        self._inner.write([replace(each, data=self.mask(each.data)) for each in events])

    def begin_body(self, status: int, content_type: bytes, length: int | None, source: Source, headers: bytes) -> None:
        self._inner.begin_body(status, self.mask(content_type), length, source, self.mask(headers))

    def write_body(self, data: bytes) -> None:
        """An end that could be the key's beginning is held back until the next piece."""
        data = self.mask(self._held + data)
        ends = range(max(len(data) - len(self._secret) + 1, 0), len(data))
        cut = next((at for at in ends if self._secret.startswith(data[at:])), len(data))
        self._held = data[cut:]
        if cut:
            self._inner.write_body(data[:cut])

    def flush(self) -> None:
        if self._held:
            self._inner.write_body(self._held)
