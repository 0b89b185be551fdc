"""A role in another process, behind the same interfaces as one in this."""

import ssl
from collections.abc import Sequence
from functools import lru_cache
from string import Formatter
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from poold.domain import codec
from poold.domain.errors import Code, PoolError
from poold.domain.inference import Answer, Call, Sink
from poold.domain.operations import Operation, Reply, Request
from poold.net.relay import relay
from poold.net.upstream import CONNECT_TIMEOUT_S, Upstream

KEY_HEADER = "X-Poold-Key"
PRIORITY_HEADER = "X-Poold-Priority"
PATIENCE_HEADER = "X-Poold-Patience"

IN_DOUBT = "The change may have been made."
"""Ends the message of a failure after which a call must not be made again unasked."""


class Refused(PoolError):
    """The peer's host is up, and nothing listens on the port."""


class Network:
    """What this daemon needs in order to call others."""

    def __init__(self, token: str | None, tls: ssl.SSLContext | None) -> None:
        self.token = token
        self.tls = tls
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
            headers={"Authorization": f"Bearer {token}"} if token else None,
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    def managers(self, urls: Sequence[str], prefix: str = "") -> "RemotePeer":
        return RemotePeer(self.session, urls, "manager", Code.MANAGER_UNAVAILABLE, prefix)

    def worker(self, url: str) -> "RemotePeer":
        return RemotePeer(self.session, [url], "worker", Code.WORKER_UNAVAILABLE)

    async def close(self) -> None:
        await self.session.close()


class RemotePeer:
    """Calls whichever of `urls` answers, beginning with the one that last did."""

    def __init__(
        self, session: aiohttp.ClientSession, urls: Sequence[str], role: str, down: Code, prefix: str = ""
    ) -> None:
        self._session = session
        self._urls = list(urls)
        self._role = role
        self._down = down
        self._prefix = prefix

    async def call(self, operation: Operation[Request, Reply], request: Request) -> Reply:
        repeatable = operation.internal or operation.method == "GET"
        troubles, refused = [], False
        for url in list(self._urls):
            try:
                return await self._call_at(url, operation, request)
            except PoolError as error:
                if error.code is not self._down:
                    raise
                troubles.append(error.message)
                delivered = IN_DOUBT in error.message
            except (aiohttp.ClientError, TimeoutError) as error:
                troubles.append(f"The {self._role} at {url} cannot be reached: {_cause(error)}.")
                refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
                delivered = not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            self._urls.sort(key=lambda each: each == url)
            if delivered and not repeatable:
                raise PoolError(self._down, f"{troubles[-1].removesuffix(IN_DOUBT).strip()} {IN_DOUBT}")
        raise (Refused if refused else PoolError)(self._down, _summary(troubles))

    async def _call_at(self, url: str, operation: Operation[Request, Reply], request: Request) -> Reply:
        path, fields = _split(operation, request)
        target = URL(url + self._prefix + path, encoded=True)
        as_query = operation.method == "GET"
        async with self._session.request(
            operation.method,
            target.with_query(fields) if as_query else target,
            data=None if as_query else msgspec.json.encode(fields),
            headers=None if as_query else {"Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(total=operation.timeout_s, sock_connect=CONNECT_TIMEOUT_S),
            allow_redirects=False,
        ) as response:
            body = await response.read()
        if response.status == 401:
            fix = "Give every host the same token under [cluster], or in POOLD_CLUSTER_TOKEN"
            raise PoolError(self._down, f"The {self._role} at {url} refused the token. {fix}.")
        try:
            reply = codec.parse_json(body)
            if response.status < 300:
                return codec.read(reply, operation.reply)
        except PoolError as error:
            message = f"{url} does not answer like a poold {self._role} (status {response.status}). {error}"
            raise PoolError(self._down, message) from None
        raise PoolError.from_json(reply, self._down)


def _summary(troubles: Sequence[str]) -> str:
    """The same words for the same outage, whichever peer was asked first and whatever it passed on from others."""
    distinct = sorted(set(troubles))
    return " ".join(each for each in distinct if not any(each in other for other in distinct if other != each))


def _split(operation: Operation[Request, Any], request: Request) -> tuple[str, dict[str, Any]]:
    """The request as a path, and the fields that are left."""
    fields = codec.write_briefly(request)
    in_path = [name for _, name, _, _ in Formatter().parse(operation.path) if name]
    path = operation.path.format_map({name: quote(fields.pop(name), safe="") for name in in_path})
    return path, fields[operation.body] if operation.body else fields


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted ({error.certificate_error}); check ca under [tls]"
    if isinstance(error, aiohttp.ClientSSLError):
        return "it does not speak HTTPS"
    if isinstance(error, aiohttp.ServerDisconnectedError):
        return "it closed the connection, as it does when it stops, or when it expects https://"
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "connection refused" if refused else error.os_error.strerror or str(error.os_error)
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


class RemoteBackend:
    """A worker on another host, reached through its /proxy route."""

    def __init__(self, worker_id: str, url: str, network: Network) -> None:
        address = URL(url)
        tls = (network.tls or ssl.create_default_context()) if address.scheme == "https" else None
        self._upstream = Upstream(f"worker {worker_id}", address.raw_host or "", address.port or 80, tls)
        self._authorization = f"Authorization: Bearer {network.token}\r\n" if network.token else ""

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        headers = (
            f"{self._authorization}{KEY_HEADER}: {call.key}\r\n"
            f"{PRIORITY_HEADER}: {call.priority}\r\n{PATIENCE_HEADER}: {call.patience_s:.3f}\r\n"
        )
        return await relay(self._upstream, call, sink, _proxy_path(instance), headers.encode())

    def close(self) -> None:
        self._upstream.close()


@lru_cache(maxsize=4096)
def _proxy_path(instance: str) -> bytes:
    return b"/proxy/" + quote(instance, safe="").encode()
