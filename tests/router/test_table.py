"""The router's copy of the routes, when its own code fails."""

import asyncio

import pytest

from poold.manager.cluster.routing import RouteFeed
from poold.router.table import RouteFollower, RouteTable
from poold.store.files import StateFiles
from poold.telemetry.events import EventFeed
from poold.util.tasks import cancel
from poold.wire.routes import Route
from tests.support.waiting import until


class Manager:
    def __init__(self, answer):
        self._answer = answer

    async def call(self, _, query):
        return await self._answer(query)


@pytest.mark.parametrize("failing", ["call", "listener"])
async def test_an_exception_is_logged_and_no_update_is_lost(tmp_path, caplog, failing):
    feed, failures, heard = RouteFeed(EventFeed()), [RuntimeError("a bug")], set()

    def fail_once(where):
        if where == failing and failures:
            raise failures.pop()

    async def answer(query):
        fail_once("call")
        return await feed.since(query)

    feed.set_route("a", Route(alias="a"))
    follower = RouteFollower(table := RouteTable(), Manager(answer), StateFiles(), tmp_path / "routes.json")
    table.listeners += [lambda _: fail_once("listener"), heard.update]
    following = asyncio.create_task(follower.follow())
    await until(lambda: "a" in heard)
    feed.set_route("b", Route(alias="b"))
    await until(lambda: "b" in table.routes)
    await cancel(following)

    assert "RouteFollower.follow failed" in caplog.text and "a bug" in caplog.text


async def test_routes_that_cannot_be_saved_are_logged_and_saved_later(tmp_path, caplog):
    feed, path, files = RouteFeed(EventFeed()), tmp_path / "routes.json", StateFiles()
    feed.set_route("a", Route(alias="a"))
    path.mkdir()
    follower = RouteFollower(RouteTable(), Manager(feed.since), files, path)
    saving = asyncio.create_task(follower.keep_saved())
    await follower.sync()
    await until(lambda: "The routes cannot be saved" in caplog.text)
    path.rmdir()
    await until(path.is_file)
    await cancel(saving)

    restarted = RouteFollower(RouteTable(), None, files, path)
    await restarted.load()
    await files.close()
    assert list(restarted.table.routes) == ["a"]
