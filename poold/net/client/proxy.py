"""The way to a remote service, which leads through the host's HTTP proxy if it has one. Nothing else uses it."""

import asyncio
import base64
import re
import ssl
from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

from poold.domain.failures import EngineFailure, Retry
from poold.net.client.upstream import Upstream, pause_socket_too

_LONGEST_HEAD = 64 * 1024
_PORTS = {"http": 80, "https": 443}


class Way(NamedTuple):
    upstream: Upstream
    origin: str
    """What stands before the path in a request's line."""
    headers: dict[str, str]


class _Proxy(NamedTuple):
    host: str
    port: int
    is_secure: bool
    headers: dict[str, str]


async def way_to(url: SplitResult) -> Way:
    """Raises `EngineFailure` if the proxy's variable cannot be used."""
    is_secure, proxy = url.scheme == "https", _proxy_for(url)
    host, port = url.hostname or "", url.port or _PORTS[url.scheme]
    tls = await asyncio.to_thread(ssl.create_default_context) if is_secure or (proxy and proxy.is_secure) else None
    if proxy is None:
        way = Way(Upstream(url.netloc, host, port, tls), "", {})
    elif tls and is_secure:
        way = Way(_Tunnel(f"{url.netloc} through {proxy.host}:{proxy.port}", host, port, tls, proxy), "", {})
    else:
        upstream = Upstream(f"the proxy {proxy.host}:{proxy.port}", proxy.host, proxy.port, tls)
        way = Way(upstream, f"http://{url.netloc}", proxy.headers)
    way.upstream.host_header, way.upstream.is_peer = url.netloc.encode(), False
    return way


def _proxy_for(url: SplitResult) -> _Proxy | None:
    settings = getproxies_environment()
    given = settings.get(url.scheme, "").strip()
    if not given or proxy_bypass(url.netloc) or _is_listed(url.hostname or "", settings.get("no", "")):
        return None
    with suppress(ValueError):
        proxy = urlsplit(given if "://" in given else f"http://{given}")
        if proxy.scheme in _PORTS and proxy.hostname:
            login = base64.b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
            headers = {"Proxy-Authorization": f"Basic {login}"} if proxy.username else {}
            return _Proxy(proxy.hostname, proxy.port or _PORTS[proxy.scheme], proxy.scheme == "https", headers)
    raise EngineFailure(
        f"{url.scheme.upper()}_PROXY on this host must be like http://proxy:3128, or begin with https://.", Retry.NEVER
    )


def _is_listed(host: str, no_proxy: str) -> bool:
    """Whether the host is an address in one of the networks, which Python's own check does not know."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False


class _Tunnel(Upstream):
    """TLS to the service itself, inside a connection that the proxy has made to it."""

    def __init__(self, name: str, host: str, port: int, tls: ssl.SSLContext, proxy: _Proxy) -> None:
        super().__init__(name, host, port, tls)
        self._proxy = proxy
        headers = "".join(f"{name}: {value}\r\n" for name, value in proxy.headers.items()).encode()
        self._request = b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (self.host_header, self.host_header, headers)

    async def _open(self, connection: asyncio.Protocol) -> None:
        assert self._tls
        host, port, is_secure, _ = self._proxy
        transport, reply = await self._loop.create_connection(
            _ReplyHead, host, port, ssl=self._tls if is_secure else None
        )
        try:
            pause_socket_too(transport)
            transport.write(self._request)
            line = (await reply.whole).partition(b"\r\n")[0].decode(errors="replace")
            if not re.match(r"HTTP/1\.\d 2\d\d", line):
                raise OSError(f"the proxy answered {line[:100]!r}" if line else "the proxy closed the connection")
            secured = await self._loop.start_tls(transport, connection, self._tls, server_hostname=self._address[0])
        except BaseException:
            transport.abort()
            raise
        assert secured
        connection.connection_made(secured)


class _ReplyHead(asyncio.Protocol):
    def __init__(self) -> None:
        self.whole: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._data = b""

    def data_received(self, data: bytes) -> None:
        self._data += data
        if b"\r\n\r\n" in self._data or len(self._data) > _LONGEST_HEAD:
            self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.whole.done():
            self.whole.set_result(self._data)
