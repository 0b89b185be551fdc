"""Reads a client's request: its body, and the headers that are relayed."""

import asyncio
import os
import re

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from poold.domain.endpoints import Endpoint
from poold.domain.errors import Code, PoolError, invalid
from poold.util.units import MIB

_PASSED_ON = ("traceparent", "tracestate", "anthropic-version", "anthropic-beta")
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


async def read_body(request: web.BaseRequest, limit_mb: float, stall_timeout_s: float) -> bytes:
    limit = limit_mb * MIB
    content = request.content
    pieces = []
    size = 0
    try:
        if content.is_eof():
            pieces.append(content.read_nowait())
            size = len(pieces[0])
        elif (request.content_length or 0) > limit:
            raise _too_large(limit_mb)
        while size <= limit and not content.at_eof():
            async with asyncio.timeout(stall_timeout_s):
                pieces.append(await content.readany())
            size += len(pieces[-1])
    except TimeoutError:
        raise invalid(f"The body stopped arriving for {stall_timeout_s:g} s.") from None
    except (web.RequestPayloadError, HttpProcessingError) as error:
        raise invalid(f"The body cannot be read: {' '.join(str(error).split())}") from None
    if size > limit:
        raise _too_large(limit_mb)
    return b"".join(pieces)


def _too_large(limit_mb: float) -> PoolError:
    return PoolError(Code.REQUEST_TOO_LARGE, f"The body is larger than this route's limit of {limit_mb:g} MB.")


def given_request_id(request: web.BaseRequest) -> str | None:
    given = request.headers.get("X-Request-Id")
    return given if given and _REQUEST_ID.fullmatch(given) else None


def request_id(request: web.BaseRequest) -> str:
    return given_request_id(request) or os.urandom(12).hex()


def engine_headers(request: web.BaseRequest, endpoint: Endpoint, identifier: str) -> bytes:
    """Only listed headers are relayed, so that neither a key nor a forged priority reaches an engine."""
    headers = request.headers
    # `curl -d` labels JSON as a form, which the engine would refuse.
    content_type = headers.get("Content-Type", "") if endpoint.multipart else "application/json"
    lines = f"Content-Type: {content_type}\r\nX-Request-Id: {identifier}\r\n"
    for name in _PASSED_ON:
        if name in headers:
            lines += f"{name}: {headers[name]}\r\n"
    return lines.encode(errors="surrogateescape")
