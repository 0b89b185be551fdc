"""A path that is served from the cache is answered as it was the first time."""

import socket

import aiohttp
import pytest
from aiohttp import web

from poold.net.server import route_cache
from poold.net.server.api import Api
from poold.net.server.listener import Listener


@pytest.fixture
def middlewares():
    return []


@pytest.fixture
async def served(middlewares):
    api, resolved = Api("worker", lambda entry: None, None), []
    api.app.middlewares.extend(middlewares)

    def handler_for(variables):
        async def echo(request):
            return web.Response(text=f"{variables['name']} {await request.text()}")

        resolved.append(variables["name"])
        return echo

    api.add_relayed("/echo/{name}", handler_for)
    sock = socket.create_server(("127.0.0.1", 0))
    listener = Listener(api.finish(), sock, None)
    await listener.start()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{sock.getsockname()[1]}") as session:
        yield session, resolved, listener
    await listener.close()


async def text_of(session, name, **options):
    async with session.post(f"/echo/{name}", data="hi", **options) as reply:
        return await reply.text()


async def test_each_path_is_resolved_once_and_keeps_its_own_variables(served):
    session, resolved, _ = served
    assert [await text_of(session, name) for name in ("a", "b%2Fc", "a", "b%2Fc")] == ["a hi", "b/c hi"] * 2
    assert resolved == ["a", "b/c"]


async def test_a_known_path_still_answers_expect_refuses_other_methods_and_closes_at_a_stop(served):
    session, _, listener = served
    await text_of(session, "a")
    assert await text_of(session, "a", expect100=True) == "a hi"
    async with session.put("/echo/a") as reply:
        await reply.read()
        assert reply.status == 405
    listener.stop_accepting()
    async with session.post("/echo/a") as reply:
        assert reply.headers["Connection"] == "close"


async def test_clients_cannot_fill_the_memory_with_paths(served, monkeypatch):
    session, resolved, _ = served
    monkeypatch.setattr(route_cache, "_MOST_PATHS", 3)
    names = ["a", "b", "c", "d", "a", "x" * 300, "x" * 300]
    for name in names:
        await text_of(session, name)
    assert resolved == names


@web.middleware
async def shouting(request, handler):
    return web.Response(text=(await handler(request)).text.upper())


@pytest.mark.parametrize("middlewares", [[shouting]])
async def test_a_middleware_sees_every_request(served):
    session, _, _ = served
    assert [await text_of(session, "a") for _ in range(2)] == ["A HI"] * 2
