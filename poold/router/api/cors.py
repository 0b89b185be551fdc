"""Lets pages from the listed origins use the inference routes. The admin routes are never opened to them."""

from collections.abc import Callable, Collection

from aiohttp import web

from poold.domain.errors import Code, PoolError
from poold.net.server.api import Api
from poold.wire.access.roles import Permission

_EXPOSED = ", ".join(
    [
        "X-Request-Id",
        "X-Poold-Worker",
        "X-Poold-Instance",
        "Retry-After",
        *(f"x-ratelimit-{what}-{unit}" for what in ("limit", "remaining", "reset") for unit in ("requests", "tokens")),
    ]
)


def cors_headers(request: web.BaseRequest, origins: Collection[str]) -> dict[str, str]:
    origin = request.headers.get("Origin")
    if origin is None or (origin not in origins and "*" not in origins):
        return {"Vary": "Origin"} if origins else {}
    allowed = origin if origin in origins else "*"
    return {
        "Access-Control-Allow-Origin": allowed,
        "Access-Control-Expose-Headers": _EXPOSED,
        "Vary": "Origin",
    }


class Cors:
    def __init__(self, origins: Callable[[], Collection[str]], prefixes: tuple[str, ...]) -> None:
        """`prefixes` begin the paths that pages may use."""
        self._origins = origins
        self._prefixes = prefixes

    def allows(self, request: web.BaseRequest) -> bool:
        return "Access-Control-Allow-Origin" in cors_headers(request, self._origins())

    def add_preflight(self, api: Api, path: str) -> None:
        api.add("OPTIONS", path, self.preflight, Permission.NONE, routine=True)

    async def preflight(self, request: web.Request, methods: str = "GET, POST, DELETE") -> web.Response:
        if not self.allows(request):
            raise PoolError(Code.FORBIDDEN, "This origin is not in cors_origins under [router].")
        asked = request.headers.get("Access-Control-Request-Headers", "")
        headers = {
            "Access-Control-Allow-Methods": methods,
            "Access-Control-Allow-Headers": asked if asked.isascii() else "",
            "Access-Control-Max-Age": "600",
        }
        return web.Response(status=204, headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if request.path.startswith(self._prefixes):
            response.headers.update(cors_headers(request, self._origins()))
