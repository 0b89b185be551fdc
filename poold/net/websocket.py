"""WebSockets, as poold accepts them from clients and opens them to workers and engines."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import WSCloseCode, WSMsgType, web
from yarl import URL

from poold.domain.errors import Code, PoolError, shortage
from poold.domain.inference import Message, NotDelivered, SocketClosed, UpstreamFailed
from poold.util.errors import is_shortage
from poold.util.units import MIB

LARGEST_MESSAGE = 16 * MIB
"""As in vLLM's own server."""
PROTOCOL_HEADER = "Sec-WebSocket-Protocol"
CLOSE_TIMEOUT_S = 2
_LONGEST_REASON = 123


class WebSocket:
    """A `MessageSocket`. aiohttp stops reading while its messages are not taken, and `send` waits for the peer."""

    def __init__(
        self, name: str, inner: web.WebSocketResponse | aiohttp.ClientWebSocketResponse, stall_timeout_s: float | None
    ) -> None:
        self.protocol = inner.ws_protocol if isinstance(inner, web.WebSocketResponse) else inner.protocol
        self._name = name
        self._inner = inner
        self._stall_timeout_s = stall_timeout_s

    async def receive(self) -> Message:
        try:
            message = await self._inner.receive()
        except asyncio.CancelledError:
            # aiohttp takes this for a break. Its close would then not wait, and a worker could miss the code.
            self._inner._close_code = None
            raise
        data: Any = message.data
        if message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            return data  # type: ignore[no-any-return]
        if message.type is WSMsgType.CLOSE:
            raise SocketClosed(data or WSCloseCode.OK, message.extra or "")
        if isinstance(data, aiohttp.WebSocketError):
            raise SocketClosed(data.code, f"A message of {self._name} was refused: {data}")
        raise SocketClosed(WSCloseCode.INTERNAL_ERROR, f"The connection to {self._name} broke.")

    async def send(self, message: Message) -> None:
        try:
            async with asyncio.timeout(self._stall_timeout_s):
                # A peer that has gone may have sent its last messages, and `receive` reports its end after those.
                with suppress(ConnectionError):
                    inner = self._inner
                    await (inner.send_str(message) if isinstance(message, str) else inner.send_bytes(message))
        except TimeoutError:
            raise SocketClosed(WSCloseCode.POLICY_VIOLATION, f"Nothing more is read by {self._name}.") from None

    async def close(self, ending: SocketClosed) -> None:
        reason = ending.reason.encode()[:_LONGEST_REASON].decode(errors="ignore").encode()
        with suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_TIMEOUT_S):
                await self._inner.close(code=ending.code, message=reason)


async def connect(
    name: str,
    session: aiohttp.ClientSession,
    url: str,
    header_lines: bytes,
    *,
    stall_timeout_s: float | None = None,
    heartbeat_s: float | None = None,
) -> WebSocket:
    """Raises `PoolError`, or `WSServerHandshakeError` for a server that answers in another way."""
    lines = (line.decode(errors="replace").partition(":") for line in header_lines.splitlines())
    headers = {field: value.strip() for field, _, value in lines}
    protocols = offered_in(headers)
    headers.pop(PROTOCOL_HEADER, None)
    if session.closed:
        raise NotDelivered(f"The connection to {name} has been closed.")
    try:
        inner = await session.ws_connect(
            URL(url, encoded=True),
            headers=headers,
            protocols=protocols,
            autoclose=False,
            heartbeat=heartbeat_s,
            max_msg_size=LARGEST_MESSAGE,
        )
    except aiohttp.WSServerHandshakeError:
        raise
    except (aiohttp.ClientError, TimeoutError) as error:
        if is_shortage(error):
            raise shortage(error) from None
        if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
            raise NotDelivered(f"Cannot connect to {name}.") from None
        raise UpstreamFailed(f"The connection to {name} broke before it was upgraded.") from None
    return WebSocket(name, inner, stall_timeout_s)


async def refuse_redirects(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """A middleware, since `ws_connect` would follow one to a path that the model does not list, or to another host."""
    response = await send(request)
    if "Upgrade" in request.headers and 300 <= response.status < 400:
        response.close()
        raise aiohttp.WSServerHandshakeError(response.request_info, (), status=response.status)
    return response


def offered_in(headers: Mapping[str, str]) -> list[str]:
    """The subprotocols that a request offers."""
    return [each.strip() for each in headers.get(PROTOCOL_HEADER, "").split(",") if each.strip()]


def offer_header(offers: Sequence[str]) -> bytes:
    return f"{PROTOCOL_HEADER}: {', '.join(offers)}\r\n".encode(errors="replace") if offers else b""


def ending_for(error: PoolError) -> SocketClosed:
    """A client may connect again after any of these but a violation."""
    if error.status in (429, 503) and error.code is not Code.INSUFFICIENT_QUOTA:
        return SocketClosed(WSCloseCode.TRY_AGAIN_LATER, error.message)
    return SocketClosed(
        WSCloseCode.POLICY_VIOLATION if error.status < 500 else WSCloseCode.INTERNAL_ERROR, error.message
    )
