"""What the planner returns."""

import math

from attrs import define, field, frozen

from poold.domain.models.level import Level


@frozen
class Step:
    instance: str
    level: Level
    why: str
    evicts: bool = False
    overdue: bool = False
    """The instance rises for a turn that no priority cuts short."""
    keeps_place: bool = False
    """The instance's turn is cut short, so it does not go to the back of the line."""


@define
class Decision:
    steps: list[Step] = field(factory=list)
    yielding: set[str] = field(factory=set)
    """The instances whose turn is over. They stop admitting requests, unless they are in `overtime`."""
    waits: dict[str, str] = field(factory=dict)
    """Why an instance cannot be awake yet."""
    colliding: set[str] = field(factory=set)
    """The instances that evict a neighbour which is in use."""
    hopeless: dict[str, tuple[int, int]] = field(factory=dict)
    """The instances that no eviction can make room for, each with the device and its room."""
    settled: set[str] = field(factory=set)
    """The instances that are as near as they can get to the level that an operator asked for."""
    review_at: float | None = None
    """When to decide again, even if nothing has happened."""
    overtime: set[str] = field(factory=set)
    """The yielding instances that serve on, since a request that cannot be paused holds the GPU in any case."""
    yield_to: dict[str, Level] = field(factory=dict)
    """The members of groups that have to ask rank 0 to take them to a level."""
    contested: set[str] = field(factory=set)
    """The busy instances for whose turn to end a neighbour waits."""

    def review_by(self, moment: float | None) -> None:
        if moment is not None and moment < (self.review_at or math.inf):
            self.review_at = moment
