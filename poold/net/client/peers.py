"""Clients for roles in other processes. They have the same interfaces as the roles in this process."""

import ssl
import time
from collections.abc import Sequence
from functools import lru_cache
from string import Formatter
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
import msgspec
from yarl import URL

from poold.domain import codec
from poold.domain.errors import Code, PoolError, shortage
from poold.domain.inference import Answer, Call, NotDelivered, Sink
from poold.net.client.relay import relay
from poold.net.client.upstream import CONNECT_TIMEOUT_S, Upstream
from poold.net.headers import (
    BACKGROUND_HEADER,
    CALLER_HEADER,
    CREDENTIAL_HEADER,
    KEY_HEADER,
    LINE_HEADER,
    METERED_HEADER,
    PATIENCE_HEADER,
    PRIORITY_HEADER,
    REFUSAL_HEADER,
    WORKER_HEADER,
)
from poold.net.identity import HostIdentity
from poold.net.websocket import connect
from poold.util.errors import is_shortage
from poold.wire.access.roles import CALLER, CREDENTIAL, POOLD
from poold.wire.operations import Operation, ReplyT, RequestT

# A frozen host keeps its connections open.
_SOCKET_HEARTBEAT_S = 60
IN_DOUBT = "The change may have been made."
"""Ends the message of an error that is `in_doubt`."""


class ConnectionRefused(PoolError):
    """The peer's host is up, and nothing listens on the port."""


class Network:
    """The HTTP session, token and TLS settings with which this daemon calls others."""

    def __init__(self, token: str | None, tls: ssl.SSLContext | None, identity: HostIdentity | None = None) -> None:
        """With an `identity`, no worker gets the token, since it may be that of a joined host."""
        self.identity = identity
        self.token, self.tls = (None, identity.to_workers) if identity else (token, tls)
        self.session = _session(self.token, self.tls)
        """For calls to workers, at their `secured` URLs."""
        self._to_managers = _session(token, identity.to_managers if identity and identity.has_joined else tls)

    def secured(self, url: str) -> str:
        return url.replace("http://", "https://", 1) if self.identity else url

    def managers(self, urls: Sequence[str], prefix: str = "") -> "RemotePeer":
        urls = [self.secured(url) for url in urls] if self.identity and self.identity.has_joined else urls
        return RemotePeer(self._to_managers, urls, "manager", Code.MANAGER_UNAVAILABLE, prefix)

    def worker(self, url: str, worker_id: str = "") -> "RemotePeer":
        """With `worker_id`, another worker at that address refuses the calls, if the pool has its own CA."""
        return RemotePeer(self.session, [self.secured(url)], "worker", Code.WORKER_UNAVAILABLE, worker_id=worker_id)

    async def close(self) -> None:
        await self.session.close()
        await self._to_managers.close()


def _session(token: str | None, tls: ssl.SSLContext | None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=tls or True),
        headers={"Authorization": f"Bearer {token}"} if token else None,
        cookie_jar=aiohttp.DummyCookieJar(),
    )


class RemotePeer:
    """Calls whichever of `urls` answers, beginning with the one that last did."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        urls: Sequence[str],
        role: str,
        down: Code,
        prefix: str = "",
        worker_id: str = "",
    ) -> None:
        self._session = session
        self._urls = list(urls)
        self._role = role
        self._down = down
        self._prefix = prefix
        self._worker_id = worker_id

    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        repeatable = operation.internal or operation.method == "GET"
        failures, refused = [], False
        for url in list(self._urls):
            try:
                return await self._call_at(url, operation, request)
            except PoolError as error:
                if error.code is not self._down:
                    raise
                failures.append(error.message)
                delivered = error.in_doubt
            except (aiohttp.ClientError, TimeoutError) as error:
                if is_shortage(error):
                    raise shortage(error, self._down) from None
                failures.append(f"The {self._role} at {url} cannot be reached: {_cause(error)}.")
                refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
                delivered = not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            self._urls.sort(key=lambda each: each == url)
            if delivered and not repeatable:
                raise PoolError(self._down, f"{failures[-1].removesuffix(IN_DOUBT).strip()} {IN_DOUBT}", in_doubt=True)
        raise (ConnectionRefused if refused else PoolError)(self._down, _summary(failures))

    async def _call_at(self, url: str, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        path, fields = _split(operation, request)
        target = URL(url + self._prefix + path, encoded=True)
        as_query = operation.method == "GET"
        headers = {} if as_query else {"Content-Type": "application/json"}
        if (caller := CALLER.get()) is not POOLD and (caller.host or not operation.is_for_daemons):
            headers[CALLER_HEADER] = quote(codec.to_json(caller))
        if self._worker_id:
            headers[WORKER_HEADER] = quote(self._worker_id)
        if self._role == "manager" and (credential := CREDENTIAL.get()):
            headers[CREDENTIAL_HEADER] = quote(credential)
        async with self._session.request(
            operation.method,
            target.with_query(_as_query(fields)) if as_query else target,
            data=None if as_query else msgspec.json.encode(fields),
            headers=headers,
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


def _summary(failures: Sequence[str]) -> str:
    """Joins the failures in a fixed order and without repeats, so that one outage always gives the same message."""
    distinct = sorted(set(failures))
    return " ".join(each for each in distinct if not any(each in other for other in distinct if other != each))


def _split(operation: Operation[RequestT, Any], request: RequestT) -> tuple[str, dict[str, Any]]:
    """The request's URL path, and the fields that are not part of that path."""
    fields = codec.write_briefly(request)
    in_path = [name for _, name, _, _ in Formatter().parse(operation.path) if name]
    path = operation.path.format_map({name: quote(fields.pop(name), safe="") for name in in_path})
    return path, fields[operation.body] if operation.body else fields


def _as_query(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: str(value).lower() if isinstance(value, bool) else value for name, value in fields.items()}


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted ({error.certificate_error}); check ca under [tls], or join again"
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
        address = URL(url := network.secured(url))
        tls = (network.tls or ssl.create_default_context()) if address.scheme == "https" else None
        self._upstream = Upstream(f"worker {worker_id}", address.raw_host or "", address.port or 80, tls)
        self._authorization = f"Authorization: Bearer {network.token}\r\n" if network.token else ""
        self._url = url
        self._network = network

    async def infer(self, instance: str, call: Call, sink: Sink) -> Answer:
        if call.endpoint.upgrades:
            return await self._open_socket(instance, call, sink)
        return await relay_to_worker(self._upstream, instance, call, sink, self._authorization)

    async def _open_socket(self, instance: str, call: Call, sink: Sink) -> Answer:
        name, began = self._upstream.name, time.monotonic()
        url = self._url + _proxy_path(instance).decode() + call.endpoint.path
        headers = call.headers + _call_headers(call, self._authorization)
        # The worker says nothing while the call waits, and an opening can always be withdrawn.
        sink.queued()
        try:
            timeout, connector = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S), self._network.session.connector
            async with aiohttp.ClientSession(connector=connector, connector_owner=False, timeout=timeout) as session:
                sink.upgraded(await connect(name, session, url, headers, heartbeat_s=_SOCKET_HEARTBEAT_S))
        except aiohttp.WSServerHandshakeError as error:
            if refusal := error.headers and error.headers.get(REFUSAL_HEADER):
                raise PoolError.from_json(
                    codec.parse_json(unquote(refusal).encode()), Code.WORKER_UNAVAILABLE
                ) from None
            if error.status in (404, 405):
                raise PoolError(Code.NOT_FOUND, f"The {name} is too old for WebSockets. Upgrade it.") from None
            raise NotDelivered(f"The {name} refused a WebSocket with {error.status}.") from None
        sink.admitted(time.monotonic() - began, 0)
        return Answer(101, b"", None, time.monotonic())

    def close(self) -> None:
        self._upstream.close()


async def relay_to_worker(upstream: Upstream, instance: str, call: Call, sink: Sink, authorization: str = "") -> Answer:
    line = b"POST %b%b" % (_proxy_path(instance), call.endpoint.path.encode())
    return await relay(upstream, call, sink, headers=_call_headers(call, authorization), line=line)


def _call_headers(call: Call, authorization: str) -> bytes:
    headers = (
        f"{authorization}{KEY_HEADER}: {call.key}\r\n"
        f"{PRIORITY_HEADER}: {call.priority}\r\n{PATIENCE_HEADER}: {call.patience_s:.3f}\r\n"
    )
    if call.metered:
        headers += f"{METERED_HEADER}: 1\r\n"
    if call.quiet_s is not None:
        headers += f"{BACKGROUND_HEADER}: {call.quiet_s}\r\n"
    if call.line:
        headers += f"{LINE_HEADER}: {call.line.method} {call.line.target}\r\n"
    return headers.encode()


@lru_cache(maxsize=4096)
def _proxy_path(instance: str) -> bytes:
    return b"/proxy/" + quote(instance, safe="").encode()
