"""Serves the dashboard's files. They hold no secret, so they need no key."""

import asyncio
import hashlib
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import PurePosixPath

from aiohttp import web
from attrs import frozen

from poold.domain.checks import shown
from poold.domain.errors import Code, PoolError
from poold.net.server.api import Api
from poold.wire.access.roles import Permission

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # With Trusted Types and no policy, the browser itself refuses to turn any string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-cache",
}


@frozen
class _File:
    body: bytes
    content_type: str
    etag: str


def add_dashboard(api: Api) -> None:
    files: dict[str, _File] = {}

    async def serve(request: web.Request) -> web.Response:
        if not files:
            files.update(await asyncio.to_thread(_read_files, resources.files("poold.dashboard") / "static"))
        name = request.match_info.get("name", "index.html")
        if (file := files.get(name)) is None:
            raise PoolError(Code.NOT_FOUND, f"The dashboard has no file {shown(name)}.")
        headers = _HEADERS | {"ETag": file.etag}
        if request.headers.get("If-None-Match") == file.etag:
            return web.Response(status=304, headers=headers)
        return web.Response(body=file.body, content_type=file.content_type, charset="utf-8", headers=headers)

    # The ollama program begins with HEAD.
    for method in ("GET", "HEAD"):
        api.add(method, "/", serve, Permission.NONE, routine=True)
    api.add("GET", "/dashboard/{name:.+}", serve, Permission.NONE, routine=True)


def _read_files(folder: Traversable, prefix: str = "") -> dict[str, _File]:
    """Reads all files at once, so that an upgrade on disk cannot mix two versions. The package may be in a zip file."""
    files: dict[str, _File] = {}
    for entry in folder.iterdir():
        if entry.is_dir():
            files |= _read_files(entry, f"{prefix}{entry.name}/")
        elif content_type := _TYPES.get(PurePosixPath(entry.name).suffix):
            body = entry.read_bytes()
            files[prefix + entry.name] = _File(body, content_type, f'"{hashlib.sha256(body).hexdigest()[:16]}"')
    return files
