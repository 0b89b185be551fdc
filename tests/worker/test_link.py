import asyncio
from types import SimpleNamespace

from poold.config.schema import Config
from poold.domain.events import EventKind
from poold.models.host import HostReport
from poold.telemetry.events import EventFeed
from poold.util.tasks import cancel
from poold.wire.messages import HeartbeatReply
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
