"""The browser's side of a sign-in. The manager talks to the provider, so a router never decides who somebody is."""

import hmac
import re
import secrets
from collections.abc import Callable
from urllib.parse import quote, unquote

from aiohttp import web
from yarl import URL

from poold.auth.sessions import SESSION_COOKIE, session_in
from poold.config.schema import RouterConfig
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError, invalid
from poold.net.server.api import Api, json_reply
from poold.net.server.guard import presented_key
from poold.net.server.route_cache import Handler
from poold.router.table import RouteTable
from poold.wire import operations as ops
from poold.wire.access import people as p
from poold.wire.access.roles import Permission
from poold.wire.operations import Peer

_ATTEMPT_S = 600
_OWN_PAGE = re.compile(r"/?(#[\w./%:@+-]{0,300})?", re.ASCII)


class SignInRoutes:
    def __init__(self, config: Callable[[], RouterConfig], table: RouteTable, manager: Peer) -> None:
        self._config = config
        self._table = table
        self._manager = manager

    def add_to(self, api: Api) -> None:
        api.add("GET", "/auth", self._offer, Permission.NONE, routine=True)
        api.add("GET", "/auth/login", _readable(self._login), Permission.NONE)
        api.add("GET", "/auth/callback", _readable(self._callback), Permission.NONE)
        api.add("POST", "/auth/logout", self._logout, Permission.NONE)

    async def _offer(self, _: web.Request) -> web.Response:
        return json_reply(p.SignInOffer(self._table.policy.people_rules is not None))

    async def _login(self, request: web.Request) -> web.Response:
        home, query = self._home(), request.query
        if not _OWN_PAGE.fullmatch(page := query.get("next", "")):
            raise invalid(f"next must be a page of the dashboard, such as '#chat', not {shown(page)}.", "next")
        if (port := query.get("port")) is not None and not _is_port(port):
            raise invalid(f"port must be from 1024 to 65535, not {shown(port)}.", "port")
        if not port and request.url.host != home.host and "moved" not in query:
            # The provider sends the browser to public_url, which would not get a cookie of this host.
            return _redirect((home / "auth/login").with_query(next=page, moved=1))
        attempt = self._attempt(secrets.token_hex(32), port)
        reply = _redirect((await self._manager.call(ops.BEGIN_SIGN_IN, attempt)).url)
        self._set_cookie(reply, _cookie_for(attempt.state), f"{attempt.seed}.{quote(page, safe='')}", _ATTEMPT_S)
        return reply

    async def _callback(self, request: web.Request) -> web.Response:
        state = request.query.get("state", "")
        port = port if _is_port(port := state.partition(".")[2]) else None
        seed, _, page = request.cookies.get(_cookie_for(state), "").partition(".")
        if port and not seed:
            # `poold login` holds the cookie, and comes here itself with this answer.
            return _redirect(URL.build(scheme="http", host="127.0.0.1", port=int(port), query=request.query))
        attempt = self._attempt(seed, port)
        if not (seed.isascii() and seed and state.isascii() and hmac.compare_digest(attempt.state, state)):
            message = "This sign-in was not begun in this browser, or more than ten minutes ago. Sign in again."
            raise PoolError(Code.FORBIDDEN, message)
        if not (code := request.query.get("code")):
            said = request.query.get("error_description") or request.query.get("error", "no code")
            raise PoolError(Code.FORBIDDEN, f"The provider has refused the sign-in: {shown(said)}.")
        session = await self._manager.call(ops.FINISH_SIGN_IN, p.ProviderAnswer(attempt=attempt, code=code))
        reply = _redirect(self._home().with_fragment(unquote(unquote(page)).partition("#")[2] or None))
        self._set_cookie(reply, _cookie_for(state), "", 0)
        self._set_cookie(reply, SESSION_COOKIE, session.secret, p.SESSION_S)
        return reply

    async def _logout(self, request: web.Request) -> web.Response:
        secret = presented_key(request) or session_in(request, self._config())
        reply = json_reply(await self._manager.call(ops.SIGN_OUT, p.SessionSecret(secret)))
        self._set_cookie(reply, SESSION_COOKIE, "", 0)
        return reply

    def _attempt(self, seed: str, port: str | None) -> p.Attempt:
        return p.Attempt(redirect_uri=str(self._home() / "auth/callback"), seed=seed, port=int(port) if port else None)

    def _home(self) -> URL:
        if not (url := self._config().public_url):
            raise PoolError(
                Code.NOT_FOUND, "This router has no sign-in. It needs public_url under [router], and [oidc]."
            )
        return URL(url.rstrip("/") + "/")

    def _set_cookie(self, reply: web.Response, name: str, value: str, age_s: int) -> None:
        home = URL(self._config().public_url or "/")
        # With "Strict", the browser would not send it on the way back from the provider.
        reply.set_cookie(
            name, value, max_age=age_s, path=home.raw_path, secure=home.scheme == "https", httponly=True, samesite="Lax"
        )


def _cookie_for(state: str) -> str:
    """Each attempt has its own, so that two tabs can sign in at once."""
    return f"poold_login_{state[:8]}"


def _is_port(text: str) -> bool:
    return re.fullmatch("[0-9]{4,5}", text) is not None and 1024 <= int(text) <= 65535


def _redirect(to: URL | str) -> web.Response:
    return web.Response(status=302, headers={"Location": str(to), "Cache-Control": "no-store"})


def _readable(handler: Handler) -> Handler:
    """A person sees these errors as a whole page, so a browser gets them as plain text."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except PoolError as error:
            if "text/html" not in request.headers.get("Accept", ""):
                raise
            return web.Response(text=error.message, status=error.status, headers={"X-Content-Type-Options": "nosniff"})

    return handle
