"""A client for etcd's JSON gateway, which moves on to the next member when one fails.

On the wire, keys and values are base64, 64-bit integers are strings, and defaults are left out.
"""

import asyncio
import base64
import json
import ssl
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import aiohttp

from poold.domain.errors import Code, PoolError
from poold.store.errors import unavailable

Json = dict[str, Any]

TIMEOUT_S = 3
RETRY_PAUSE_S = 0.2

NOT_FOUND = 5
OUT_OF_RANGE = 11
# gRPC's cancelled, unknown (as in "not a primary lessor"), deadline exceeded, internal and unavailable.
_MEMBER_FAILURES = (1, 2, 4, 13, 14)
_TOKEN_REFUSALS = ("invalid auth token", "user name is empty", "revision of auth store is old")


class EtcdError(PoolError):
    def __init__(self, message: str) -> None:
        super().__init__(Code.MANAGER_UNAVAILABLE, message)


class NoAnswer(EtcdError):
    """The member failed. The request may have taken effect, or may still do so."""


class EtcdRefusal(EtcdError):
    """etcd refused the request, and every other member would too."""

    def __init__(self, grpc_code: int, reason: str) -> None:
        super().__init__(f"etcd refused the request: {reason}.")
        self.grpc_code = grpc_code
        self.reason = reason


def encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode(item: Json, field: str) -> bytes:
    return base64.b64decode(item.get(field, ""))


def revision_of(reply: Json) -> int:
    return int(reply["header"]["revision"])


class EtcdClient:
    def __init__(
        self, endpoints: Sequence[str], tls: ssl.SSLContext | None, user: str | None, password: str | None
    ) -> None:
        # The first endpoint is the one in use.
        self._endpoints = deque(endpoints)
        self._tls = tls
        self._login = {"name": user, "password": password or ""} if user else None
        self._token: str | None = None
        self._session: aiohttp.ClientSession | None = None

    def open(self) -> None:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._tls or True),
            timeout=aiohttp.ClientTimeout(),
            # Without this, a member that is cut off from the rest stays silent instead of failing.
            headers={"Grpc-Metadata-hasleader": "true"},
        )

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def call(self, method: str, body: Json, timeout: float = TIMEOUT_S) -> Json:
        """Try each member once. The request must be idempotent."""
        failures = []
        for _ in range(len(self._endpoints)):
            try:
                return await self.call_once(method, body, timeout)
            except NoAnswer as failure:
                failures.append(failure.message)
        raise NoAnswer(" ".join(failures))

    async def call_once(self, method: str, body: Json, timeout: float = TIMEOUT_S) -> Json:
        endpoint = self._endpoints[0]
        try:
            async with asyncio.timeout(timeout):
                return await self._call_logged_in(endpoint, method, body)
        except TimeoutError:
            reason = f"no answer in {timeout:g} s"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            reason = str(error) or type(error).__name__
        except EtcdRefusal as refusal:
            if refusal.grpc_code not in _MEMBER_FAILURES:
                raise
            reason = refusal.reason
        if endpoint == self._endpoints[0]:  # Otherwise another request has moved on already.
            self._endpoints.rotate(-1)
        raise NoAnswer(f"etcd at {endpoint} is unavailable: {reason}.")

    async def wait_for_change(self, key: bytes, after: int, timeout: float) -> None:
        """Return when the key may have changed since a revision. etcd can lose events, hence the timeout."""
        watch = {"create_request": {"key": encode(key), "start_revision": after + 1}}
        with suppress(aiohttp.ClientError, OSError, ValueError, EtcdRefusal):
            async with asyncio.timeout(timeout), self._post(self._endpoints[0], "watch", watch) as response:
                unfinished = b""
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    results = [_parse(line) for line in lines]
                    if any(result.get("events") for result in results):
                        return
                    if any(result.get("canceled") for result in results):
                        break
        await asyncio.sleep(RETRY_PAUSE_S)

    async def _call_logged_in(self, endpoint: str, method: str, body: Json) -> Json:
        """Log in when etcd asks for it, which covers the first request and an expired token alike."""
        try:
            return await self._exchange(endpoint, method, body)
        except EtcdRefusal as refusal:
            if not any(words in refusal.reason for words in _TOKEN_REFUSALS):
                raise
            if not self._login:
                raise EtcdRefusal(refusal.grpc_code, "it needs a user and a password") from None
        self._token = None
        self._token = (await self._exchange(endpoint, "auth/authenticate", self._login)).get("token")
        return await self._exchange(endpoint, method, body)

    async def _exchange(self, endpoint: str, method: str, body: Json) -> Json:
        async with self._post(endpoint, method, body) as response:
            return _parse(await response.read())

    def _post(self, endpoint: str, method: str, body: Json) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        if not self._session:
            raise unavailable("The store is closed.")
        headers = {"Authorization": self._token} if self._token else {}
        return self._session.post(f"{endpoint}/v3/{method}", json=body, headers=headers, allow_redirects=False)


def _parse(message: bytes) -> Json:
    """One reply, or one message of a stream, which wraps its results and errors in one more level."""
    reply = None
    with suppress(ValueError):
        reply = json.loads(message)
    match reply:
        case {"result": dict(result)}:
            return result
        case dict(result) if "header" in result:
            return result
        case (
            {"code": int(code), "message": str(reason)}
            | {"error": {"grpc_code": int(code), "message": str(reason)}}
            | {"error": {"code": int(code), "message": str(reason)}}
        ):
            raise EtcdRefusal(code, reason.removeprefix("etcdserver: "))
    raise ValueError(f"it answered {message[:200].decode(errors='replace')!r}")
