"""Models that are unloaded or pending cost nothing while nothing changes."""

import sys

from attrs import evolve

from poold.domain.models.level import Level
from poold.worker.scheduling.ledger import Ledger, Occupant
from poold.worker.scheduling.planner import decide
from tests.support.inprocess import running_here
from tests.support.waiting import until


def steps_of_a_swap(unloaded):
    """The lines of Python that planning and reporting run."""
    blank = Occupant(id="", name="", shares={0: 16}, residue={0: 1})
    occupants = [evolve(blank, id=f"cold-{number}") for number in range(unloaded)]
    occupants.append(evolve(blank, id="awake", level=Level.ACTIVE, held={0: 16}))
    occupants.append(evolve(blank, id="asleep", level=Level.SLEEP_1, held={0: 1}, can_rise=True, waiting_since=0))
    steps = 0

    def count(*_):
        nonlocal steps
        steps += 1
        return count

    sys.settrace(count)
    try:
        ledger = Ledger({0: 24}, 100, {each.id: each for each in occupants})
        decision = decide(ledger, 10)
        for each in ledger:
            ledger.rivals(each), ledger.holdup(each)
    finally:
        sys.settrace(None)
    assert [step.instance for step in decision.steps] == ["awake"]
    return steps


def test_the_work_of_a_swap_grows_no_faster_than_the_unloaded_instances():
    assert steps_of_a_swap(400) < 10 * steps_of_a_swap(40)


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
