"""Models that are unloaded or pending cost nothing while nothing changes."""

import asyncio
from collections import Counter

from poold.manager.cluster import controller as controller_module
from poold.manager.cluster import fleet, timeline
from poold.manager.history import service as history
from poold.wire import operations as ops
from poold.worker import reporter, scheduler
from tests.support.inprocess import running_here
from tests.support.simulated.unloaded import add_unloaded
from tests.support.waiting import until


async def test_a_swap_does_no_work_for_unloaded_instances(nodes, monkeypatch):
    large = {"fake": True, "memory_gib": 16}
    worker = {"simulated_gpus": [24], "engine_sockets": True}
    rare_beats = {"heartbeat_interval_s": 300, "heartbeat_timeout_s": 600}
    node = nodes.make(worker=worker, cluster=rare_beats, sleep={"min_awake_s": 0}, models={"a": large, "b": large})
    monkeypatch.setattr(reporter, "_FRESH_S", 1e9)
    work = Counter()

    def count(owner, name, models_in):
        real = getattr(owner, name)

        def counted(*args, **options):
            work.update((name, model[:4]) for model in models_in(*args))
            return real(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    async with running_here(node) as daemon:
        await node.running("a"), await node.running("b")
        await add_unloaded(node, 40)
        await until(lambda: len(daemon.router.follower.table.routes) == 42)
        # The unloaded instances must be older than any event or request that is still to be explained.
        monkeypatch.setattr(timeline, "_TOGETHER_S", 0.2)
        await asyncio.sleep(0.2)
        await node.chat("a"), await node.chat("b")
        leader, routes = daemon.manager.leader, dict(daemon.router.follower.table.routes)
        # The manager's routine checks take time whether models swap or not.
        monkeypatch.setattr(leader.controller, "tick", lambda: None)
        leader.controller._to_sweep.clear()
        count(scheduler, "occupant_of", lambda instance, _: [instance.spec.alias])
        count(scheduler, "decide", lambda ledger, _: [each.name for each in ledger])
        count(reporter, "report_of", lambda instance, *_: [instance.spec.alias])
        count(controller_module, "route_of", lambda alias, *_: [alias])
        count(fleet.Member, "instances", lambda member: member.report.instances)
        count(timeline, "_fits", lambda track, _: [track.period.model])
        count(history, "explain", lambda _, periods, __: [each.model for each in periods])
        count(leader, "call", lambda call, sent: sent.instances if call is ops.REPORT_CHANGES else ())

        for alias in "abab":
            assert (await node.chat(alias)).text

        steps = "occupant_of", "decide", "report_of", "route_of", "call", "_fits", "explain"
        await until(lambda: set(work) >= {(step, alias) for step in steps for alias in "ab"})
        assert {model for _, model in work} == {"a", "b"}
        assert all(daemon.router.follower.table.routes[name] is routes[name] for name in routes.keys() - {"a", "b"})
        assert (await node.chat("cold-7")).text


async def test_a_pending_model_is_left_alone_until_there_may_be_room(nodes, monkeypatch):
    holder = {"fake": True, "memory_gib": 16, "always_on": True}
    node = nodes.make(worker={"simulated_gpus": [24]}, models={"holder": holder})
    async with running_here(node) as daemon:
        await node.running("holder")
        await node.register("pending", memory_gib=16, wait=False)
        await until(lambda: node.events("pending"))
        controller, looked_at = daemon.manager.leader.controller, []
        controller.tick()
        controller.reconcile_due()
        reconcile = controller.reconcile_model
        monkeypatch.setattr(controller, "reconcile_model", lambda alias: looked_at.append(alias) or reconcile(alias))

        for _ in range(40):
            controller.tick()
        await node.chat("holder")
        await node.get("/admin/overview")
        assert "holder" in looked_at and "pending" not in looked_at

        await node.admin("holder", "stop")
        await node.running("pending")
