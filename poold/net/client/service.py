"""Relays calls to someone else's OpenAI-compatible service, with poold's key for it."""

import re
from urllib.parse import unquote, urlsplit

import poold
from poold.domain.errors import Code, PoolError
from poold.domain.failures import ServiceFailed
from poold.domain.inference import Answer, Call, NotDelivered, Sink, UpstreamFailed
from poold.domain.models.spec import Spec
from poold.net.client.masking import Masked, Secrets
from poold.net.client.outbound import for_service
from poold.net.client.proxy import Way
from poold.net.client.relay import relay
from poold.net.client.screen import ReplyScreen, Silent
from poold.protocols.base import message_in
from poold.protocols.registry import protocol_at

_CREDENTIAL = re.compile(r"key|token|auth|secret|sig|passw|code|cookie", re.IGNORECASE)
# A reply that is not streamed gets hang_timeout_s once more for each so many tokens that it may have.
_TOKENS_IN_A_TIMEOUT = 1000
_UNSTATED_TOKENS = 4000
_MOST_TIMEOUTS = 30


class RemoteService:
    def __init__(self, spec: Spec, key: str, way: Way) -> None:
        url = urlsplit(spec.url or "")
        self._name = f"The remote service of {spec.alias!r}"
        self._way = way
        self._base, self._query = url.path.rstrip("/") or "/v1", url.query
        self._dropped = spec.drop_params
        self._bearer = b"" if any("{key}" in value for value in spec.headers.values()) else key.encode()
        own = {"User-Agent": f"poold/{poold.__version__}"} | self._way.headers | spec.headers
        self._headers = {name.lower().encode(): f"{name}: {value}".replace("{key}", key) for name, value in own.items()}
        hidden = [(at, form) for at, value in spec.secrets().items() for form in (value, unquote(value))]
        self._all_secrets = Secrets([key, *(value for _, value in hidden)])
        # A value such as the date of an API's version may be part of a right answer.
        self._credentials = Secrets([key, *(value for at, value in hidden if _CREDENTIAL.search(at))])

    def close(self) -> None:
        self._way.upstream.close()

    async def relay(self, call: Call, sink: Sink, hang_timeout_s: float) -> Answer:
        """Raises `PoolError` for every failure that is not the request's own."""
        call.body, unheard = await for_service(call, self._dropped)
        call.headers, call.trusts_end = self._headers_for(call), True
        timeouts = 1 + (_UNSTATED_TOKENS if unheard is None else unheard) / _TOKENS_IN_A_TIMEOUT
        screen = ReplyScreen(
            self._way.upstream,
            hang_timeout_s * min(timeouts, _MOST_TIMEOUTS),
            looks_inside=not call.line,
            expects_json=not (call.endpoint.open_ended or call.endpoint.multipart),
        )
        masked = Masked(sink, self._credentials)
        try:
            answer = await relay(screen, call, masked, line=self._line_for(call))
        except (NotDelivered, UpstreamFailed, Silent) as error:
            cause = self._all_secrets.mask(error.message.replace("The engine", "It", 1).encode()).decode()
            if isinstance(error, NotDelivered):
                raise self._down(call, f"failed. {cause}") from None
            raise ServiceFailed(
                error.code, f"{self._name} failed. {cause}", is_down=isinstance(error, Silent), in_doubt=error.in_doubt
            ) from None
        masked.flush()
        if answer.body is not None:
            answer.body = (self._credentials if answer.status < 300 else self._all_secrets).mask(answer.body)
            self._check(call, answer)
        return answer

    def _line_for(self, call: Call) -> bytes:
        method, path = call.line or ("POST", call.endpoint.path)
        target = self._base + path[3:] if path.startswith("/v1/") else self._base.removesuffix("/v1") + path
        query = self._query and ("&" if "?" in target else "?") + self._query
        return f"{method} {self._way.origin}{target}{query}".encode()

    def _headers_for(self, call: Call) -> bytes:
        """The model's own headers replace the client's, and those that present the key."""
        usual = call.headers + (self._bearer and protocol_at(call.endpoint.path).key_headers(self._bearer))
        kept = [line for line in usual.splitlines() if line.partition(b":")[0].lower() not in self._headers]
        return b"".join(line + b"\r\n" for line in (*kept, *map(str.encode, self._headers.values())))

    def _check(self, call: Call, answer: Answer) -> None:
        """Passed on, these statuses would make a client doubt its own key and its own limits."""
        if (status := answer.status) in (401, 402, 403, 407):
            # Its message is left out, since services quote a part of the key in it.
            fix = "The pool's operator must check that model's api_key and its account. Your own key is not the cause."
            # Some services answer 402 or 403 to one request that costs too much, or that they find improper.
            raise self._down(call, f"refused the pool's access ({status}). {fix}", may_wait=status in (401, 407))
        if status == 429:
            message = f"{self._name} is limiting the pool's requests, and says: {message_in(answer.body or b'')[:500]}"
            raise PoolError(Code.WORKER_BUSY, message, retry_after_s=answer.retry_after_s)
        if 300 <= status < 400:
            raise self._down(call, f"answered with a redirect ({status}). Correct that model's url.")

    def _down(self, call: Call, what: str, *, may_wait: bool = True) -> ServiceFailed:
        """A batch line waits for the service, as it would for any engine that does not run."""
        code = Code.WORKER_UNAVAILABLE if may_wait and call.quiet_s is not None else Code.ENGINE_FAILED
        return ServiceFailed(code, f"{self._name} {what}", is_down=True)
