from pathlib import Path

from poold.worker.lifecycle import TRANSITIONS, Phase, Trigger, diagram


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
    assert diagram() in (Path(__file__).parents[2] / "docs/architecture.md").read_text()
