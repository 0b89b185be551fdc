"""Reads a client's request: its body, and the headers that are relayed."""

import asyncio
import io
import random
import re
import time

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from multidict import istr

from poold.domain.admission import Ticket
from poold.domain.endpoints import UPSTREAM, Endpoint
from poold.domain.errors import Code, PoolError, invalid
from poold.util.fairness import make_way
from poold.util.units import MIB

# An `istr` is looked up without being put in lower case each time.
_PASSED_ON = tuple(map(istr, ("traceparent", "tracestate", "anthropic-version", "anthropic-beta")))
_PASSED_UPSTREAM = (
    "Content-Type",
    "Accept",
    "Accept-Language",
    "Range",
    "If-Range",
    "If-None-Match",
    "If-Modified-Since",
)
_BROKEN_BODY = (web.RequestPayloadError, HttpProcessingError)
_SMALL_BODY = 64 * 1024
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


async def read_body(
    request: web.BaseRequest, limit_mb: float, stall_timeout_s: float, ticket: Ticket | None = None
) -> bytes:
    """A body is counted on `ticket` by its declared length, and piece by piece as far as it grows beyond that."""
    content = request.content
    if content.is_eof():
        return arrived_body(request, limit_mb, ticket)
    counted = _count(request.content_length or 0, 0, limit_mb, ticket)
    try:
        # Unlike a list of pieces, this buffer becomes the result without a copy.
        with io.BytesIO() as buffer:
            while not content.at_eof():
                async with asyncio.timeout(stall_timeout_s):
                    piece = await content.readany()
                counted = _count(buffer.tell() + len(piece), counted, limit_mb, ticket)
                buffer.write(piece)
                # A compressed body always has its next piece ready, and would keep the event loop to itself.
                await (make_way() if buffer.tell() > MIB else asyncio.sleep(0))
            return buffer.getvalue()
    except TimeoutError:
        raise invalid(f"The body stopped arriving for {stall_timeout_s:g} s.") from None
    except _BROKEN_BODY as error:
        raise _unreadable(error) from None


def arrived_body(request: web.BaseRequest, limit_mb: float, ticket: Ticket | None) -> bytes:
    """Like `read_body`, for a body that has arrived whole."""
    try:
        data = request.content.read_nowait()
    except _BROKEN_BODY as error:
        raise _unreadable(error) from None
    _count(len(data), 0, limit_mb, ticket)
    return data


def _count(size: int, counted: int, limit_mb: float, ticket: Ticket | None) -> int:
    """The body has at least `size` bytes. Return how many are now counted on the ticket."""
    if size > limit_mb * MIB:
        raise PoolError(Code.REQUEST_TOO_LARGE, f"The body is larger than this route's limit of {limit_mb:g} MB.")
    if ticket is None or size <= counted:
        return counted
    ticket.take(size - counted)
    return size


def _unreadable(error: Exception) -> PoolError:
    return invalid(f"The body cannot be read: {' '.join(str(error).split())}")


def discard_body(request: web.BaseRequest) -> bool:
    """Have the rest of a refused body dropped as it arrives, and not parsed or inflated.

    Return whether that was done, after which the connection cannot be used again.
    """
    is_small = (request.content_length or MIB) < _SMALL_BODY and "Content-Encoding" not in request.headers
    if request.content.is_eof() or is_small:
        return False
    request.protocol.close()
    return True


def given_request_id(request: web.BaseRequest) -> str | None:
    given = request.headers.get("X-Request-Id")
    # The first test is much the quicker, and passes the ids that a router makes.
    is_valid = given and ((len(given) == 24 and given.isascii() and given.isalnum()) or _REQUEST_ID.fullmatch(given))
    return given if is_valid else None


def request_id(request: web.BaseRequest) -> str:
    """A new id begins with the time, so that the manager's index of past requests grows only at its end."""
    return given_request_id(request) or (time.time_ns() >> 20 << 52 | random.getrandbits(52)).to_bytes(12).hex()


def engine_headers(request: web.BaseRequest, endpoint: Endpoint, identifier: str) -> bytes:
    """Only listed headers are relayed, so that neither a key nor a forged priority reaches an engine."""
    headers = request.headers
    if endpoint is UPSTREAM:
        given = [f"{name}: {headers[name]}\r\n" for name in (*_PASSED_ON, *_PASSED_UPSTREAM) if name in headers]
        return "".join([f"X-Request-Id: {identifier}\r\n", *given]).encode(errors="surrogateescape")
    # `curl -d` labels JSON as a form, which the engine would refuse.
    content_type = headers.get("Content-Type", "") if endpoint.multipart else "application/json"
    lines = f"Content-Type: {content_type}\r\nX-Request-Id: {identifier}\r\n"
    for name in filter(headers.__contains__, _PASSED_ON):
        lines += f"{name}: {headers[name]}\r\n"
    return lines.encode(errors="surrogateescape")
