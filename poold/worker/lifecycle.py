"""An instance's life, as one table.

The rules:

1. Only the instance's own task moves it from phase to phase, and only along a row of this table.
2. Requests reach the engine in ACTIVE and in no other phase.
3. LAUNCH, SLEEP, WAKE and UNLOAD change what a GPU holds, so they come from the scheduler alone.
4. Whatever ends a process goes through EXITING, which is over only when the whole group is gone.
5. The work of each phase can be done twice, so a new poold carries on in the phase that it finds on disk.
"""

from enum import Enum, StrEnum, auto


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
        T.UNNEEDED: P.UNLOADED,
        T.RETIRE: P.STOPPED,
        T.HALT: P.UNLOADED,
    },
    P.LAUNCHING: {T.DONE: P.ACTIVE, T.FAULT: P.EXITING, T.RETIRE: P.EXITING, T.HALT: P.EXITING},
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
"""The phases in which an instance has its GPUs' one transition."""


def diagram() -> str:
    """The table as a Mermaid diagram, without the rows for shutting down."""
    lines = ["stateDiagram-v2", f"    [*] --> {Phase.UNLOADED.name}"]
    for phase, rows in TRANSITIONS.items():
        for target in dict.fromkeys(rows.values()):
            triggers = [each.name.lower() for each in rows if rows[each] is target and each is not T.HALT]
            if triggers:
                lines.append(f"    {phase.name} --> {target.name}: {', '.join(triggers)}")
    return "\n".join(lines)
