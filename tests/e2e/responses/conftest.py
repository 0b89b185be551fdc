"""Two hosts that each have a router and a replica of `m`, for the tests that leave both running."""

import asyncio
import itertools

import pytest

from tests.support.pool import Nodes
from tests.support.waiting import until

_numbers = itertools.count()


def pytest_collection_modifyitems(items):
    for item in items:
        if "hosts" in item.fixturenames and item.path.parent.name == "responses":
            item.add_marker(pytest.mark.xdist_group("responses"))


@pytest.fixture(scope="package")
def two_hosts(tmp_path_factory):
    nodes = Nodes(tmp_path_factory.mktemp("responses"))
    tables = {"router": {"api_keys": ["key-from-the-config"], "admin_key": "admin-key-for-tests"}}
    first = nodes.make("first", **tables)
    second = nodes.make("second", role="router,worker", cluster={"managers": [first.url("manager")]}, **tables)
    first.launch()
    second.launch()
    yield first, second
    asyncio.run(nodes.close())


@pytest.fixture
async def hosts(two_hosts):
    first, second = two_hosts
    async with first.visit(()), second.visit(()):

        async def have_joined():
            workers = (await first.get("/admin/workers"))["workers"]
            return [(each["status"], each["error"]) for each in workers] == [("ACTIVE", None)] * 2

        if "status" not in await first.model("m"):
            await until(have_joined)
            await asyncio.gather(first.register("m", min_replicas=2), first.register("lone"))
            await first.call("PUT", "/admin/splits/either", {"targets": {"m": 1, "lone": 1}})
        yield two_hosts


@pytest.fixture
def make_key():
    async def make(node, **fields):
        made = await node.post("/admin/keys", {"name": f"key-{next(_numbers)}", **fields})
        assert made.status == 200, made
        return made

    return make
