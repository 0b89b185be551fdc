"""What the worker of rank 0 and those of the other members of an instance tell each other."""

from enum import StrEnum, auto

from attrs import field, frozen

from poold.domain.errors import Code
from poold.domain.models.level import Level


class GroupStage(StrEnum):
    DOWN = auto()
    """End the engine."""
    FETCH = auto()
    """End the engine, and get the model's files."""
    HOLD = auto()
    """Change nothing, since hosts of a lower rank go first."""
    RESERVE = auto()
    """Make room for a start or a wake, and keep it."""
    SPAWN = auto()
    """Every host has room, so begin the start or the wake."""
    AWAKE = auto()
    YIELD = auto()
    """Get the scheduler's grant for a sleep."""
    ASLEEP = auto()


@frozen(kw_only=True)
class MemberOrder:
    """A full snapshot of what rank 0 needs from one member. It is repeated every second."""

    alias: str
    """The member's id."""
    epoch: int
    """Rises with each start of the group. A process of another epoch is ended."""
    stage: GroupStage
    starts: bool = False
    """The room is for a start, and not for a wake."""
    level: Level = Level.SLEEP_1
    can_level2: bool = False
    commit: str | None = None
    port: int = 0
    idle_s: float | None = field(default=None, eq=False)
    """How long the instance has been unused. It is 0 while it has requests."""
    run: str = field(default="", eq=False)
    sequence: int = field(default=0, eq=False)
    """Increases within a run, so that an order that arrives late is ignored."""


@frozen(kw_only=True)
class MemberState:
    ready: bool = False
    """The member has done what the order's stage asks for."""
    detail: str | None = None
    gone: bool = False
    """Its engine of this epoch has ended, or cannot start."""
    error: str | None = None
    error_code: Code = Code.ENGINE_FAILED
    is_final: bool = False
    """Another start would fail in the same way."""
    yield_to: Level | None = None
    """Its host needs the instance to go to this level."""
    is_stopping: bool = False
    """Its poold is stopping, and waits for rank 0 to finish its requests and to end the group."""
    has_ram: bool = True
    """Its host has the RAM for level 1."""
    rivals_idle_s: float | None = field(default=None, eq=False)
    """How long the models that it would have to evict have been unused."""
