import asyncio
from contextlib import closing
from pathlib import Path

from poold.domain.models.level import Level
from poold.models.instance import Status
from poold.worker.instance.lifecycle import TRANSITIONS, Inputs, Phase, Trigger, diagram, pending_trigger
from poold.worker.views import status_of
from tests.support.simulated.virtual import START_S, VirtualHost


def reachable(start):
    found, fresh = set(), {start}
    while fresh:
        found |= fresh
        fresh = {target for phase in fresh for target in TRANSITIONS[phase].values()} - found
    return found


def test_every_phase_can_be_reached_and_can_end():
    assert reachable(Phase.UNLOADED) == set(Phase)
    assert all(Phase.STOPPED in reachable(phase) for phase in Phase)


def test_a_phase_with_a_process_is_left_for_one_without_only_through_exiting():
    with_process = {Phase.LAUNCHING, Phase.ACTIVE, Phase.FALLING_ASLEEP, Phase.ASLEEP, Phase.WAKING}
    for phase in with_process:
        assert set(TRANSITIONS[phase].values()) <= with_process | {Phase.EXITING}
        assert TRANSITIONS[phase][Trigger.FAULT] is TRANSITIONS[phase][Trigger.HALT] is Phase.EXITING


def test_the_diagram_in_the_docs_is_the_table():
    assert diagram() in (Path(__file__).parents[3] / "docs/developing/architecture.md").read_text()


def test_an_engine_that_crashes_while_starting_is_never_reported_as_running():
    """The manager would stop the engine that this one is to replace."""
    seen = set()

    async def look_at_every_turn_of_the_loop(instance):
        while instance.phase is not Phase.BACKING_OFF:
            seen.add(status_of(instance, stranded=False))
            await asyncio.sleep(0)

    async def end_at_once(failure):
        return failure

    with closing(VirtualHost()) as host:
        instance = host.add("m", 4)
        host.advance(START_S / 2)
        assert instance.phase is Phase.LAUNCHING
        host.engines["m"].terminate = end_at_once
        host.do(host.engines["m"].crash)
        host.loop.run_until_complete(look_at_every_turn_of_the_loop(instance))

    assert seen == {Status.STARTING}


def test_a_clean_up_that_keeps_failing_is_repeated_until_the_gpu_is_free(caplog):
    with closing(VirtualHost()) as host:
        host.add("m", 20)
        host.add("other", 20)
        host.use("m")
        engine, failures = host.engines["m"], iter(range(3000))
        terminate = engine.terminate

        async def failing(failure):
            if next(failures, None) is not None:
                raise OSError("no signal can be sent")
            return await terminate(failure)

        engine.terminate = failing
        host.do(engine.crash)
        [waited] = host.use("other")

        assert 3000 <= waited < 3000 + 3 * START_S
        assert not host.violations
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [OSError]


def test_a_shutdown_goes_before_a_dead_engine_and_that_before_a_grant():
    everything = Inputs(True, True, True, Level.SLEEP_1, True, True, True)
    assert pending_trigger(Phase.ACTIVE, everything) is Trigger.HALT
    assert pending_trigger(Phase.ACTIVE, everything._replace(halting=False)) is Trigger.FAULT
    assert pending_trigger(Phase.ACTIVE, everything._replace(halting=False, engine_exited=False)) is Trigger.SLEEP
    assert pending_trigger(Phase.EXITING, everything) is None
