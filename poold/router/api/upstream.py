"""Reads the model and the path from `/upstream/{alias}/PATH`."""

from urllib.parse import quote, unquote

from aiohttp import web

from poold.domain.access import KeySpec
from poold.domain.checks import MAX_NAME_LENGTH, shown
from poold.domain.errors import Code, PoolError
from poold.domain.inference import RequestLine
from poold.domain.paths import is_listed
from poold.router.stages.authorize import authorize
from poold.router.stages.resolve import no_such_model
from poold.router.table import RouteTable

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_IN_A_PATH = "/:@!$&'()*+,="


def resolve_upstream(request: web.BaseRequest, table: RouteTable, key: KeySpec) -> tuple[str, RequestLine]:
    """The server gets the path as it was checked, encoded anew, and never in the client's spelling."""
    if request.method not in _METHODS:
        raise PoolError(Code.METHOD_NOT_ALLOWED, f"/upstream takes {', '.join(_METHODS)}.")
    parts = request.rel_url.raw_path.split("/")[2:]
    # A name may hold slashes, so the longest one that exists is meant.
    names = [unquote("/".join(parts[:count])) for count in range(1, min(len(parts), MAX_NAME_LENGTH // 2) + 1)]
    count = max((count for count, name in enumerate(names, 1) if table.route_for(name)), default=1)
    name, path = names[count - 1], "/" + unquote("/".join(parts[count:]))
    # The pipeline checks this too, but the errors below would already tell which models exist.
    authorize(table, key, name)
    if (route := table.route_for(name)) is None:
        raise no_such_model(name)
    if not is_listed(path, route.paths):
        raise PoolError(Code.NOT_FOUND, f"{shown(path)} is not among the paths that the spec of {route.alias!r} lists.")
    query = quote(
        request.raw_path.partition("?")[2].partition("#")[0], safe=f"{_IN_A_PATH}%?;[]", errors="surrogateescape"
    )
    return name, RequestLine(request.method, quote(path, safe=_IN_A_PATH) + (query and f"?{query}"))
