"""The router's copy of the routes, when its own code fails."""

import asyncio

import pytest

from poold.domain.wire.routes import Route
from poold.manager.cluster.routing import RouteFeed
from poold.router.table import RouteTable
from poold.store.files import StateFiles
from poold.util.tasks import cancel
from tests.support.waiting import until


class Manager:
    def __init__(self, answer):
        self._answer = answer

    async def call(self, _, query):
        return await self._answer(query)


@pytest.mark.parametrize("failing", ["call", "listener"])
async def test_an_exception_is_logged_and_no_update_is_lost(tmp_path, caplog, failing):
    feed, failures, heard = RouteFeed(), [RuntimeError("a bug")], set()

    def fail_once(where):
        if where == failing and failures:
            raise failures.pop()

    async def answer(query):
        fail_once("call")
        return await feed.since(query)

    feed.set_route("a", Route(alias="a"))
    table = RouteTable(Manager(answer), StateFiles(), tmp_path / "routes.json")
    table.listeners += [lambda _: fail_once("listener"), heard.update]
    following = asyncio.create_task(table.follow())
    await until(lambda: "a" in heard)
    feed.set_route("b", Route(alias="b"))
    await until(lambda: "b" in table.routes)
    await cancel(following)

    assert "RouteTable.follow failed" in caplog.text and "a bug" in caplog.text
