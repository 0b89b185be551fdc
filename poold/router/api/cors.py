"""Lets pages from the listed origins use the inference routes. The admin routes are never opened to them."""

from collections.abc import Collection

from aiohttp import web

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


def preflight_headers(request: web.BaseRequest) -> dict[str, str]:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    return {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if asked.isascii() else "",
        "Access-Control-Max-Age": "600",
    }
