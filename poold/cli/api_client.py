"""Calls a router's `/v1` routes as a client would: with the user's own key, or else with the operator's."""

import os
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

import aiohttp

from poold.cli.client import PoolAddress, connect
from poold.cli.exits import Exit, Failed
from poold.cli.logins import stored_logins
from poold.domain import codec
from poold.domain.access import KEY_VARIABLE
from poold.domain.errors import Code, PoolError
from poold.net.tls import client_tls

T = TypeVar("T")

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=90)


class ApiClient:
    def __init__(self, url: str, key: str | None, session: aiohttp.ClientSession) -> None:
        self.url = url
        self._key = key
        self._session = session

    def with_key(self, key: str | None) -> "ApiClient":
        return ApiClient(self.url, key, self._session)

    def open(self, method: str, path: str, **options: Any) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self.open_route(method, f"/v1{path}", **options)

    @asynccontextmanager
    async def open_route(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            async with self._session.request(
                method, self.url + path, headers=headers, allow_redirects=False, **options
            ) as reply:
                if reply.status == 401:
                    problem = "refused the key" if self._key else "needs a key"
                    raise Failed(
                        f"The poold at {self.url} {problem}. Set {KEY_VARIABLE} to yours, or run `poold login`.",
                        Exit.DENIED,
                    )
                if reply.status != 200 and not (reply.status == 302 and path.startswith("/auth/")):
                    is_json = reply.content_type == "application/json"
                    said = codec.parse_json(await reply.read()) if is_json else f"status {reply.status}"
                    raise PoolError.from_json(said, Code.MANAGER_UNAVAILABLE)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            message = f"The router at {self.url} cannot be reached: {str(error) or 'no answer in time'}."
            raise PoolError(Code.MANAGER_UNAVAILABLE, message) from None

    async def call(self, method: str, path: str, reply_type: type[T], **options: Any) -> T:
        async with self.open(method, path, **options) as reply:
            return codec.from_json(await reply.read(), reply_type)

    async def needs_key(self) -> bool:
        try:
            async with self.with_key(None).open("GET", "/models"):
                return False
        except Failed:
            return True


@asynccontextmanager
async def connect_as_client(target: PoolAddress) -> AsyncIterator[ApiClient]:
    async with connect(target) as pool:
        url, config = pool.url, pool.config
    keys = (
        os.environ.get(KEY_VARIABLE, "").strip(),
        target.admin_key,
        config.router.admin_key,
        *config.router.api_keys,
        stored_logins().get(url),
    )
    key = next(filter(None, keys), None)
    if key and not (key.isascii() and key.isprintable()):
        raise Failed(f"{KEY_VARIABLE} must be ASCII text on one line.", Exit.BAD_INPUT)
    connector = aiohttp.TCPConnector(ssl=client_tls(config.tls, config.origin) or True, force_close=True)
    async with aiohttp.ClientSession(
        connector=connector, timeout=_TIMEOUT, cookie_jar=aiohttp.DummyCookieJar()
    ) as session:
        yield ApiClient(url, key, session)
