"""An instance's lifecycle: the table of its transitions, and the order in which triggers are considered.

The rules:

1. Only the instance's own task moves it from phase to phase, and only along a row of this table.
2. Requests are admitted in ACTIVE and in no other phase. Those in flight at a SLEEP are paused inside the engine.
3. LAUNCH, SLEEP, WAKE and UNLOAD change what a GPU holds, so they come from the scheduler alone.
4. Whatever ends a process goes through EXITING, which is over only when the whole group is gone.
5. The work of each phase is idempotent, so a new poold continues in the phase that it finds on disk.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from poold.domain.models.level import Level


class Phase(StrEnum):
    UNLOADED = auto()
    PREPARING = auto()
    """Downloading and sizing, which need no GPU."""
    PREPARED = auto()
    LAUNCHING = auto()
    ACTIVE = auto()
    FALLING_ASLEEP = auto()
    ASLEEP = auto()
    WAKING = auto()
    EXITING = auto()
    BACKING_OFF = auto()
    FAILED = auto()
    STOPPED = auto()


class Trigger(Enum):
    # From the scheduler.
    LAUNCH = auto()
    SLEEP = auto()
    WAKE = auto()
    UNLOAD = auto()
    # From the phase's own work.
    DONE = auto()
    FAULT = auto()
    CRASHED = auto()
    GAVE_UP = auto()
    # From clients, operators and the daemon.
    NEEDED = auto()
    UNNEEDED = auto()
    RESIZE = auto()
    RETRY = auto()
    RETIRE = auto()
    HALT = auto()


P, T = Phase, Trigger

TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    P.UNLOADED: {T.NEEDED: P.PREPARING, T.RETIRE: P.STOPPED, T.HALT: P.UNLOADED},
    P.PREPARING: {T.DONE: P.PREPARED, T.FAULT: P.EXITING, T.RETIRE: P.STOPPED, T.HALT: P.UNLOADED},
    P.PREPARED: {
        T.LAUNCH: P.LAUNCHING,
        T.RESIZE: P.PREPARING,
        T.UNLOAD: P.UNLOADED,
        T.UNNEEDED: P.UNLOADED,
        T.RETIRE: P.STOPPED,
        T.HALT: P.UNLOADED,
    },
    P.LAUNCHING: {T.DONE: P.ACTIVE, T.UNLOAD: P.EXITING, T.FAULT: P.EXITING, T.RETIRE: P.EXITING, T.HALT: P.EXITING},
    P.ACTIVE: {T.SLEEP: P.FALLING_ASLEEP, T.UNLOAD: P.EXITING, T.FAULT: P.EXITING, T.HALT: P.EXITING},
    P.FALLING_ASLEEP: {T.DONE: P.ASLEEP, T.FAULT: P.EXITING, T.HALT: P.EXITING},
    P.ASLEEP: {T.WAKE: P.WAKING, T.UNLOAD: P.EXITING, T.FAULT: P.EXITING, T.HALT: P.EXITING},
    P.WAKING: {T.DONE: P.ACTIVE, T.FAULT: P.EXITING, T.HALT: P.EXITING},
    P.EXITING: {T.DONE: P.UNLOADED, T.CRASHED: P.BACKING_OFF, T.GAVE_UP: P.FAILED},
    P.BACKING_OFF: {T.DONE: P.UNLOADED, T.RETRY: P.UNLOADED, T.RETIRE: P.STOPPED, T.HALT: P.UNLOADED},
    P.FAILED: {T.RETRY: P.UNLOADED, T.RETIRE: P.STOPPED, T.HALT: P.FAILED},
    P.STOPPED: {},
}

MOVING = frozenset({P.LAUNCHING, P.FALLING_ASLEEP, P.WAKING, P.EXITING})
"""The phases that are transitions. The planner decides which of them may overlap on a GPU."""


class Inputs(NamedTuple):
    """All that can end a phase from outside, before the phase's own work is done."""

    halting: bool
    engine_exited: bool
    leaving: bool
    granted: Level | None
    """The level that the scheduler has granted a move to."""
    resizing: bool
    needed: bool
    retrying: bool


def pending_trigger(phase: Phase, inputs: Inputs) -> Trigger | None:
    """The first trigger that holds and has a row for `phase`."""
    by_precedence = (
        (T.HALT, inputs.halting),
        # A dead engine is cleaned up before anything else is asked of it.
        (T.FAULT, inputs.engine_exited),
        # An instance that is leaving takes up no grant to start. One that runs is unloaded by the scheduler.
        (T.RETIRE, inputs.leaving),
        # The scheduler has already counted a grant in its ledger, so a grant goes before the rest.
        (T.LAUNCH, inputs.granted is Level.ACTIVE),
        (T.WAKE, inputs.granted is Level.ACTIVE),
        (T.SLEEP, inputs.granted in (Level.SLEEP_1, Level.SLEEP_2)),
        (T.UNLOAD, inputs.granted is Level.UNLOADED),
        (T.RESIZE, inputs.resizing),
        (T.NEEDED, inputs.needed),
        (T.UNNEEDED, not inputs.needed),
        (T.RETRY, inputs.retrying),
    )
    rows = TRANSITIONS[phase]
    return next((trigger for trigger, holds in by_precedence if holds and trigger in rows), None)


def diagram() -> str:
    """The table as a Mermaid diagram, without the rows for shutting down."""
    lines = ["stateDiagram-v2", f"    [*] --> {Phase.UNLOADED.name}"]
    for phase, rows in TRANSITIONS.items():
        for target in dict.fromkeys(rows.values()):
            triggers = [each.name.lower() for each in rows if rows[each] is target and each is not T.HALT]
            if triggers:
                lines.append(f"    {phase.name} --> {target.name}: {', '.join(triggers)}")
    return "\n".join(lines)
