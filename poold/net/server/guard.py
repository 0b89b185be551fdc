"""Who may use a listener."""

import hmac
import ipaddress
import socket
from collections.abc import Collection
from functools import lru_cache
from urllib.parse import unquote, unquote_to_bytes

from aiohttp import web

from poold.domain import codec
from poold.domain.access import ANONYMOUS
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.net.headers import CALLER_HEADER, CREDENTIAL_HEADER, WORKER_HEADER
from poold.net.identity import HostIdentity
from poold.wire.access.roles import CREDENTIAL, POOLD, AccessRole, Permission, Principal


def presented_key(request: web.BaseRequest) -> str:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")).strip()


def other_key(request: web.BaseRequest) -> str:
    """A client may hold a bearer token for another service beside its key for this one, and send both."""
    return request.headers.get("x-api-key", "").strip()


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::", "")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_from_another_site(request: web.BaseRequest) -> bool:
    """A browser sends no Origin when a page embeds an address or leads to it, but it still says this much."""
    return request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")


def foreign_origin(request: web.BaseRequest, trusted: Collection[str | None]) -> str | None:
    """The origin of the page that has made the request, unless that is the host which was asked, or a trusted one."""
    origin = request.headers.get("Origin")
    if origin is None or origin in trusted or origin.partition("://")[2] == request.headers.get("Host"):
        return None
    return origin or "null"


def refuse_foreign_pages(request: web.BaseRequest, host: str, origins: Collection[str] = ()) -> None:
    """Without this check, any web page in a local browser could use a poold that has no keys."""
    asked = request.headers.get("Host", "")
    if not _is_own_name(asked, host):
        message = f"A poold without keys answers only as localhost, not as {shown(asked)}. Set its keys."
        raise PoolError(Code.FORBIDDEN, message)
    if (origin := foreign_origin(request, origins)) and "*" not in origins:
        message = f"Pages from {shown(origin)} may not use a poold without keys. Set keys or cors_origins."
        raise PoolError(Code.FORBIDDEN, message)


@lru_cache(maxsize=64)
def _is_own_name(asked: str, host: str) -> bool:
    """Blocks DNS rebinding: a page can point its own host name at 127.0.0.1, but not an IP address."""
    if not is_loopback(host) or not asked or asked.startswith("["):
        return True
    name = asked.partition(":")[0].lower()
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name in ("localhost", socket.gethostname().lower()) or name.endswith(".localhost")
    return True


def _is_same(key: str, secret: bytes) -> bool:
    return hmac.compare_digest(key.encode(errors="surrogateescape"), secret)


class ClusterGate:
    """The gate of a manager or a worker. With no token set, it admits all but foreign web pages."""

    def __init__(self, token: str | None, host: str, identity: HostIdentity | None = None) -> None:
        self._identity = identity
        self._token = token.encode() if token else None
        self._host = host

    def __call__(self, request: web.BaseRequest, needs: Permission) -> Principal:
        if credential := request.headers.get(CREDENTIAL_HEADER):
            CREDENTIAL.set(unquote(credential))
        if self._identity and (certificate := request.get_extra_info("peercert")):
            if (meant := request.headers.get(WORKER_HEADER)) and unquote(meant) != self._identity.node_id:
                raise PoolError(Code.WORKER_UNAVAILABLE, f"Its address is that of the worker {self._identity.node_id}.")
            if host := self._identity.joined_host(certificate):
                return Principal(name=host, role=AccessRole.CLIENT, host=host)
        else:
            self._check_token(request)
        # Whoever has come this far may do anything, so it is safe to believe for whom it calls.
        if passed_on := request.headers.get(CALLER_HEADER):
            return codec.from_json(unquote_to_bytes(passed_on), Principal)
        if needs is Permission.CLUSTER:
            return POOLD
        name, credential = ("cluster", "the cluster token") if self._token else (ANONYMOUS, "no key")
        return Principal(name=name, role=AccessRole.ADMIN, credential=credential, address=request.remote)

    def _check_token(self, request: web.BaseRequest) -> None:
        if self._identity and (self._identity.has_joined or (is_loopback(self._host) and not _is_local(request))):
            raise PoolError(Code.INVALID_API_KEY, "This route needs the certificate of one of the pool's hosts.")
        if self._token is None:
            refuse_foreign_pages(request, self._host)
        elif not (_is_same(presented_key(request), self._token) or _is_same(other_key(request), self._token)):
            message = "This route needs the cluster token. Send it as 'Authorization: Bearer ...'."
            raise PoolError(Code.INVALID_API_KEY, message)


def _is_local(request: web.BaseRequest) -> bool:
    return is_loopback(request.remote or "") or request.remote == request.get_extra_info("sockname", [""])[0]
