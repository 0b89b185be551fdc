"""A session's cookie. A browser sends it unasked, so it counts only for the pool's own pages."""

from aiohttp import web

from poold.config.schema import RouterConfig
from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.net.server.guard import foreign_origin, is_from_another_site

SESSION_COOKIE = "poold_session"


def session_in(request: web.BaseRequest, config: RouterConfig) -> str:
    """The session's secret, or "". Raises `PoolError` if another site may have caused the request."""
    if not (secret := request.cookies.get(SESSION_COOKIE, "")):
        return ""
    if origin := foreign_origin(request, [config.public_origin]):
        raise PoolError(Code.FORBIDDEN, f"Pages from {shown(origin)} may not use a session's cookie. Send a key.")
    if "Origin" not in request.headers and (request.method not in ("GET", "HEAD") or is_from_another_site(request)):
        raise PoolError(Code.FORBIDDEN, "With a session's cookie, this request needs the pool's own Origin.")
    return secret
