"""A stand-in worker in front of a living engine, which breaks streams off at a chosen event."""

import json
from collections import deque

import aiohttp
from aiohttp import web

from tests.support.waiting import free_port, until

DEATH = {"error": {"message": "EngineCore encountered an issue.", "type": "InternalServerError", "code": 500}}
ABORT = {"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]}
ENDINGS = {
    "closed": None,
    "mid-event": b'data: {"choices":[{"del',
    "error event": b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(DEATH).encode(),
    "abort": b"data: %b\n\ndata: [DONE]\n\n" % json.dumps(ABORT).encode(),
}


class Cutter:
    """Joins the pool of `head` with one instance of `model`. Use it with `async with`."""

    def __init__(self, head, model, engine_port, engine_socket=None):
        self.cuts = deque()
        """For each coming stream: the number of events to let through, and a key of ENDINGS."""
        self.generations = []
        self._head = head
        self.model = model
        self._engine = f"http://127.0.0.1:{engine_port or 80}"
        self._socket = engine_socket
        self._port = free_port()
        instance = {"id": "cut", "model": model, "status": "RUNNING", "sleep_level": 0}
        self._report = {
            "worker_id": "cutter",
            "worker_url": f"http://127.0.0.1:{self._port}",
            "instances": {model: instance},
        }

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/info", self._info)
        app.router.add_get("/health", self._health)
        app.router.add_post("/proxy/cut/{path:.+}", self._proxy)
        self._session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(self._socket) if self._socket else None)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
        assert (await self._head.post("/workers/register", self._report, role="manager")).status == 200

        async def routed():
            return (await self._head.get(f"/v1/models/{self.model}")).status == 200

        await until(routed)
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await self._session.close()

    async def _info(self, _):
        return web.json_response(self._report)

    async def _health(self, _):
        return web.json_response({"worker_id": "cutter", "gpu_info": [], "instances_count": 1})

    async def _proxy(self, request):
        body = await request.json()
        async with self._session.post(f"{self._engine}/{request.match_info['path']}", json=body) as upstream:
            if upstream.content_type != "text/event-stream":
                return web.json_response(await upstream.json(), status=upstream.status)
            self.generations.append(body)
            left, ending = self.cuts.popleft() if self.cuts else (-1, None)
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            while left and (event := await upstream.content.readuntil(b"\n\n")):
                await response.write(event)
                left -= 1
        if ending and ENDINGS[ending]:
            await response.write(ENDINGS[ending])
        if ending == "closed":
            request.transport.close()
        return response


def outcome(stream):
    """All that a client can tell of a stream, but for how its text is divided into events."""
    choices = [choice for event in stream.events for choice in event.get("choices", ())]
    return {
        "text": stream.text,
        "errors": stream.errors,
        "done": stream.done,
        "ids": len({(event.get("id"), event.get("created"), event.get("object")) for event in stream.events}),
        "roles": sum("role" in choice.get("delta", ()) for choice in choices),
        "finishes": [choice["finish_reason"] for choice in choices if choice["finish_reason"]],
        "usage": [event["usage"] for event in stream.events if event.get("usage")],
    }


async def check_every_cut(head, cutter, endings=("closed",), **request):
    whole = await (await head.stream(cutter.model, **request)).rest()
    # The router asks for a usage event where the client has not.
    events = len(whole.events) + ("stream_options" not in request)
    for ending in endings:
        for cut in range(events + 1):
            cutter.cuts.append((cut, ending))
            resumed = await (await head.stream(cutter.model, **request)).rest()
            assert not cutter.cuts
            assert outcome(resumed) == outcome(whole), f"{ending} after {cut} events"
    return whole
