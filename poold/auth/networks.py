"""Where a request comes from, and the key that serves the keyless clients of a network."""

import socket
from collections.abc import Iterable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from aiohttp import web

from poold.config.schema import Config
from poold.domain.access import KeyView
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.net.server.guard import foreign_origin, is_from_another_site

_FORWARDING_HEADERS = ("X-Forwarded-For", "Forwarded", "X-Real-IP", "X-Forwarded-Host", "X-Forwarded-Proto", "Via")
# Nobody can register a name under these, so no page on the internet has one.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


@lru_cache(maxsize=4096)
def _parsed(text: str) -> IPv4Address | IPv6Address | None:
    """Some proxies add the client's port, and a listener on "::" sees IPv4 clients as IPv6 addresses."""
    try:
        host = text[1:].partition("]")[0] if text[:1] == "[" else text.split(":")[0] if text.count(":") == 1 else text
        address = ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class Proxies:
    """The proxies that may name the client in X-Forwarded-For."""

    def __init__(self, trusted: Iterable[str]) -> None:
        self._networks = [ip_network(each, strict=False) for each in trusted]

    def trusts(self, text: str | None) -> bool:
        address = _parsed(text or "")
        return address is not None and any(address in network for network in self._networks)

    def client_of(self, request: web.BaseRequest) -> str | None:
        """The list is read from its end, since the client itself may have written its beginning."""
        if not self._networks or not self.trusts(request.remote):
            return request.remote
        for hop in reversed(",".join(request.headers.getall("X-Forwarded-For", ())).split(",")):
            if not self.trusts(hop := hop.strip()[:64]):
                return str(address) if (address := _parsed(hop)) else request.remote
        return request.remote


class NetworkKeys:
    def __init__(self, keys: Iterable[KeyView]) -> None:
        listed = ((ip_network(each, strict=False), key) for key in keys for each in key.networks)
        self._narrowest_first = sorted(listed, key=lambda entry: -entry[0].prefixlen)

    def key_for(self, request: web.BaseRequest, proxies: Proxies, config: Config) -> KeyView | None:
        """Raises `PoolError` if the address would do, but need not be that of whoever wrote the request."""
        client = proxies.client_of(request)
        if not self._narrowest_first or (address := _parsed(client or "")) is None:
            return None
        key = next((key for network, key in self._narrowest_first if address in network), None)
        if key and (doubt := _doubt_about(request, client, proxies, config)):
            raise PoolError(Code.INVALID_API_KEY, f"An API key is needed, since {doubt}.")
        return key


def _doubt_about(request: web.BaseRequest, client: str | None, proxies: Proxies, config: Config) -> str | None:
    headers, router = request.headers, config.router
    if proxies.trusts(client):
        return "the proxy has named no client in X-Forwarded-For"
    if not proxies.trusts(request.remote) and any(name in headers for name in _FORWARDING_HEADERS):
        return "the request has come through a proxy that is not in trusted_proxies under [router]"
    if not _is_own_name(host := headers.get("Host", ""), config):
        return f"the pool was asked as {shown(host)}, which is not the host of public_url under [router]"
    if origin := foreign_origin(request, (*router.cors_origins, router.public_origin)):
        return f"pages from {shown(origin)} are not named in cors_origins under [router]"
    if "Origin" not in headers and is_from_another_site(request):
        return "a page of another site has made the request"
    return None


def _is_own_name(asked: str, config: Config) -> bool:
    """Blocks DNS rebinding, by which a page points its own name at the pool."""
    name = asked.partition(":")[0].lower().removesuffix(".")
    if _parsed(asked[:64]) or "." not in name or name.endswith(_PRIVATE_SUFFIXES):
        return True
    node, public = config.node, urlsplit(config.router.public_url or "").hostname
    own = (public, node.advertise_host, node.host, config.router.host, socket.gethostname())
    return name in (each.lower() for each in own if each)
