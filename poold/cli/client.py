"""Finds the pool from flags, the environment or the config file, and calls its admin operations."""

import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus

import aiohttp
from attrs import evolve, frozen
from yarl import URL

from poold.cli.exits import Exit, Failed
from poold.cli.logins import stored_logins
from poold.config.loading import config_from, find_config, full_url, read_toml
from poold.config.schema import Config, Role, RouterConfig
from poold.domain.access import KEY_VARIABLE
from poold.domain.errors import Code, PoolError, StartupError
from poold.net.client.peers import ConnectionRefused, RemotePeer
from poold.net.server.guard import is_wildcard
from poold.net.tls import client_tls
from poold.wire import operations as ops
from poold.wire.messages import EventQuery, PoolView
from poold.wire.operations import Operation, Peer, ReplyT, RequestT

_WHY_DENIED = ("has expired", "has the role client")
_CONNECTION_KEYS = {
    "node": ("state_dir", "host", "advertise_host"),
    "router": ("host", "port", "admin_key", "api_keys"),
    "manager": ("host", "port"),
    "worker": ("stop_timeout_s",),
    "cluster": ("managers", "token"),
    "tls": ("cert", "key", "ca"),
}


@frozen(kw_only=True)
class PoolAddress:
    url: str | None = None
    admin_key: str | None = None
    config_path: str | None = None


def connection_config(path: str | None) -> Config:
    """Reads only the keys that say where poold listens, so that a mistake elsewhere in the file blocks no command."""
    file = find_config(path, os.environ)
    tables = read_toml(file) if file else {}
    kept = {
        name: {key: table[key] for key in keys if key in table}
        for name, keys in _CONNECTION_KEYS.items()
        if isinstance(table := tables.get(name), dict)
    }
    return config_from(kept, file, os.environ)


def own_url(config: Config, role: Role) -> str:
    host, port = config.address_of(role)
    if config.tls.cert and config.node.advertise_host:
        host = config.node.advertise_host  # The name on its certificate.
    elif is_wildcard(host):
        host = "127.0.0.1"
    return str(URL.build(scheme=config.tls.scheme, host=host, port=port))


class Pool:
    """The router's admin routes or, on a host that runs no router, the managers' own."""

    def __init__(self, url: str, router: Peer, managers: Peer | None, config: Config | None = None) -> None:
        self.url = url
        self.config = config or Config()
        self._router = router
        self._managers = managers

    async def call(self, operation: Operation[RequestT, ReplyT], request: RequestT) -> ReplyT:
        try:
            return await self._router.call(operation, request)
        except ConnectionRefused as no_router:
            message = no_router.message
        if self._managers and operation in ops.ADMIN:
            try:
                return await self._managers.call(operation, request)
            except ConnectionRefused:
                pass
        advice = "Is poold running? To reach another, give --url or --config."
        raise ConnectionRefused(Code.MANAGER_UNAVAILABLE, f"{message} {advice}")

    async def overview(self) -> PoolView:
        """Unlike the list operations, this has the workers' current statistics."""
        return await self.call(ops.GET_OVERVIEW, EventQuery(limit=1))


@asynccontextmanager
async def connect(target: PoolAddress) -> AsyncIterator[Pool]:
    config = _config_for(target)
    if not (target.url or find_config(target.config_path, os.environ)):
        target = evolve(target, url=next(reversed(stored_logins()), None))
    own_key = os.environ.get(KEY_VARIABLE, "").strip()
    key = target.admin_key or config.router.admin_key or (own_key if own_key.isascii() else None)
    for secret in filter(None, [key, config.token]):
        if not (secret.isascii() and secret.isprintable()):
            raise Failed("The admin key must be ASCII text on one line.", Exit.BAD_INPUT)
    if target.url:
        # A proxy may serve the pool under a path.
        found = re.fullmatch(r"((?:\w+://)?[^/]*)((?:/[\w.~%+-]+)*?)(?:/v1)?/*", target.url.strip(), re.ASCII)
        origin, prefix = found.groups() if found else (target.url, "")
        url = full_url(origin, config.tls.scheme, RouterConfig().port, "--url") + prefix
    else:
        url = own_url(config, Role.ROUTER)
    key = key or stored_logins().get(url)
    tls = client_tls(config.tls, config.origin)
    async with AsyncExitStack() as stack:

        async def session(secret: str | None, needed: str) -> aiohttp.ClientSession:
            made = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls or True, force_close=True),
                headers={"Authorization": f"Bearer {secret}"} if secret else None,
                raise_for_status=_explaining_denial(bool(secret), needed),
            )
            return await stack.enter_async_context(made)

        as_admin = await session(
            key,
            "its admin key, or a key with a role: --admin-key, POOLD_ADMIN_KEY, or --config with its file. "
            "With sign-in, run `poold login`",
        )
        managers = None
        if not (target.url or config.has_joined):
            as_peer = await session(config.cluster.token or key, "the cluster token in POOLD_CLUSTER_TOKEN")
            urls = config.cluster.managers or [own_url(config, Role.MANAGER)]
            managers = RemotePeer(as_peer, urls, "manager", Code.MANAGER_UNAVAILABLE)
        yield Pool(url, RemotePeer(as_admin, [url], "router", Code.MANAGER_UNAVAILABLE, "/admin"), managers, config)


def _config_for(target: PoolAddress) -> Config:
    try:
        return connection_config(target.config_path)
    except StartupError as error:
        if target.url and not target.config_path:
            return Config()
        raise StartupError(f"{error} To do without the file, give --url.") from None


def _explaining_denial(had_key: bool, needed: str) -> Callable[[aiohttp.ClientResponse], Awaitable[None]]:
    async def check(response: aiohttp.ClientResponse) -> None:
        if response.status == HTTPStatus.UNAUTHORIZED:
            said = await response.read()
            why = next((f", which {each}" for each in _WHY_DENIED if each.encode() in said), "")
            problem = f"refused the key{why}" if had_key else "needs a key"
            raise Failed(f"The poold at {response.url.origin()} {problem}. Give {needed}.", Exit.DENIED)

    return check


def is_outage(error: PoolError) -> bool:
    return error.code is Code.MANAGER_UNAVAILABLE
