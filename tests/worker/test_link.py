import asyncio
from types import SimpleNamespace

import pytest
from attrs import evolve

from poold.config.schema import Config
from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind
from poold.models.host import HostReport
from poold.models.instance import InstanceReport
from poold.telemetry.events import EventFeed
from poold.util.tasks import cancel
from poold.wire import operations as ops
from poold.wire.daemons import HeartbeatReply
from poold.wire.term import Term
from poold.worker.link import ManagerLink
from tests.support.waiting import until


async def test_events_that_piled_up_all_reach_the_manager_in_order_without_waiting_for_heartbeats():
    report = HostReport(worker_id="w", worker_url="http://127.0.0.1:1")
    worker = SimpleNamespace(
        changed=asyncio.Event(), events=EventFeed(), report=lambda: report, term=None, orders_taken=0, config=Config()
    )
    heard = []

    async def call(_, report):
        heard.extend(event.message for event in report.events)
        return HeartbeatReply(term=Term("store", 1), heartbeat_interval_s=30)

    for number in range(900):
        worker.events.emit(EventKind.WOKE, str(number))
    running = asyncio.create_task(ManagerLink(worker, SimpleNamespace(call=call)).run())
    try:
        await until(lambda: heard[-1:] == ["899"])
    finally:
        await cancel(running)

    assert heard == [str(number) for number in range(900)]


@pytest.mark.parametrize("takes_changes", [True, False])
async def test_only_changes_are_sent_while_the_manager_is_known_to_have_the_rest(takes_changes):
    instances, heard, failures = {name: InstanceReport(id=name) for name in "abc"}, [], []
    worker = SimpleNamespace(changed=asyncio.Event(), events=EventFeed(), term=None, orders_taken=0, config=Config())
    worker.report = lambda: HostReport(worker_id="w", instances=dict(instances))

    async def call(operation, report):
        if failures:
            raise failures.pop()
        heard.append((operation, "".join(report.instances)))
        return HeartbeatReply(term=Term("store", 1), takes_changes=takes_changes)

    async def after_changing(name):
        instances[name], before = evolve(instances[name], pid=len(heard)), len(heard)
        worker.changed.set()
        await until(lambda: len(heard) > before)
        return heard[-1]

    running = asyncio.create_task(ManagerLink(worker, SimpleNamespace(call=call)).run())
    try:
        assert await after_changing("a") == (ops.REGISTER_WORKER, "abc")
        assert await after_changing("b") == ((ops.REPORT_CHANGES, "b") if takes_changes else (ops.HEARTBEAT, "abc"))
        failures.append(PoolError(Code.MANAGER_UNAVAILABLE, "No reply."))
        assert await after_changing("b") == (ops.HEARTBEAT, "abc")
        del instances["c"]
        assert await after_changing("a") == (ops.HEARTBEAT, "ab")
    finally:
        await cancel(running)
