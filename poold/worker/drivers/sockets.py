"""Opens a WebSocket to an engine."""

import time

import aiohttp

from poold.domain.endpoints import REALTIME
from poold.domain.errors import invalid
from poold.domain.inference import Answer, Call, Sink, UpstreamFailed
from poold.net.websocket import connect
from poold.util.tasks import within


async def open_socket(
    alias: str, session: aiohttp.ClientSession, url: str, call: Call, sink: Sink, hang_timeout_s: float
) -> Answer:
    assert call.line
    name, path = f"the engine of {alias!r}", call.line.target.partition("?")[0]
    try:
        opening = connect(name, session, url + call.line.target, call.headers, stall_timeout_s=hang_timeout_s)
        sink.upgraded(await within(opening, hang_timeout_s))
    except TimeoutError:
        raise UpstreamFailed(f"The engine of {alias!r} did not answer {path} within hang_timeout_s.") from None
    except aiohttp.WSServerHandshakeError as refusal:
        message = f"{alias!r} serves no WebSocket at {path}: its engine answered {refusal.status}."
        raise invalid(message, "model" if call.endpoint is REALTIME else None) from None
    return Answer(101, b"", None, time.monotonic())
