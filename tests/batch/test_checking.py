"""A batch's file is checked in a thread, while the routes go on changing."""

import threading

from poold.batch import run
from poold.wire.routes import RouteUpdate
from tests.support.inprocess import running_here
from tests.support.stand_ins.batch_files import Batch, lines
from tests.support.waiting import until


async def test_the_check_sees_no_route_halfway_through_a_change(nodes, monkeypatch):
    has_begun, may_go_on, has_ended, index_lines = *(threading.Event() for _ in range(3)), run.index_lines

    def index_when_told(*args):
        has_begun.set()
        may_go_on.wait(30)
        try:
            return index_lines(*args)
        finally:
            has_ended.set()

    monkeypatch.setattr(run, "index_lines", index_when_told)
    node = nodes.make(models={"m": {"fake": True}})
    async with running_here(node) as daemon:
        await node.running("m")
        batch, table = await Batch.submit(node, lines(5)), daemon.router.table
        await until(has_begun.is_set)
        # An update takes the old route out before it puts the new one in, and a thread can run in between.
        route = table.routes.pop("m")
        may_go_on.set()
        has_ended.wait(30)
        table.apply(RouteUpdate(epoch="", version=0, routes={"m": route}))
        output, errors = await batch.results()
    assert (len(output), errors) == (5, {})
