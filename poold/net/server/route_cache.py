"""Remembers the handlers of the relayed routes by path, so that aiohttp resolves each path only once."""

from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
HandlerFactory = Callable[[Mapping[str, str]], Handler]
"""Takes the variables of a path. The handler that it returns must not use the request's `match_info`."""

# Clients choose the paths, so both their number and their length are limited.
_MOST_PATHS = 1024
_LONGEST_PATH = 256


class RouteCache:
    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}

    def add_post(self, router: web.UrlDispatcher, path: str, factory: HandlerFactory) -> None:
        async def resolved(request: web.Request) -> web.StreamResponse:
            handler = factory(dict(request.match_info))
            if len(self._handlers) >= _MOST_PATHS:
                self._handlers.clear()
            if len(request.raw_path) <= _LONGEST_PATH:
                self._handlers[request.raw_path] = handler
            return await handler(request)

        router.add_post(path, resolved)

    def find(self, request: web.BaseRequest) -> Handler | None:
        # Only aiohttp's routing answers "Expect: 100-continue".
        is_plain = request.method == "POST" and "Expect" not in request.headers
        return self._handlers.get(request.raw_path) if is_plain else None


ROUTE_CACHE = web.AppKey("route_cache", RouteCache)
