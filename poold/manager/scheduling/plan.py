"""What the reconciler knows of one model, and what it decides."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence

from attrs import define, field, frozen

from poold.domain.errors import PoolError
from poold.manager.scheduling.autoscaler import Scale
from poold.manager.scheduling.placement import Placement, Site, Survey
from poold.manager.state.records import ModelRecord
from poold.models.instance import Assignment, InstanceReport


@frozen
class NewInstance:
    worker_id: str
    assignment: Assignment
    why: str
    others: dict[str, Assignment] = field(factory=dict)
    """For a model that spans hosts: the further members, by worker."""


@frozen
class Stop:
    instance: InstanceReport
    why: str


@define
class Plan:
    place: NewInstance | None = None
    stop: list[Stop] = field(factory=list)
    update: list[tuple[InstanceReport, Assignment]] = field(factory=list)
    wake: list[InstanceReport] = field(factory=list)
    placement: Placement | None = field(default=None, eq=False)
    """The places that were weighed for an instance that should exist."""
    blocked: PoolError | None = None
    """Why an instance that should exist has no place."""
    roll_back: str | None = None
    """Why the present version cannot start, so that the last one that ran is to serve again."""


@frozen(kw_only=True)
class ModelSnapshot:
    record: ModelRecord | None
    """None once the model has been deleted."""
    instances: Sequence[InstanceReport]
    """The model's instances on all workers that are not lost, whoever owns them."""
    scale: Scale
    sites: Mapping[str, Site]
    store_id: str
    new_id: Callable[[], str]
    survey: Callable[[], Survey | None]
    """Called only when needed. It returns None while the model's files are being read."""
    may_place: bool = True
    """False while the model may be running on a worker that has yet to report."""
    knows_all_workers: bool = True
    replaced: Collection[str] = ()
    """The ids of the instances, of any model, that already have a replacement."""
    may_improve: bool = True
    """Also look for better places. That is too costly for every pass."""
    weighs_all_hosts: bool = False
    """Also those that cannot win, so that a dry run can say why they lost."""
    failed_on: Collection[tuple[str, int]] = ()
    """The workers and devices on which the model has lately failed to get its memory. It does not move to these."""
    no_spares_on: Collection[str] = ()
    """The workers that have lately proved unfit for a spare of the model. It does not move to them either."""
    batch_replicas: int = 0
    replicas_needed: Callable[[str], float] = lambda _: math.inf
    """For any model. Its further replicas may be stopped to make room for a spare of this one."""
    now: float = math.inf
    """On the clock of the instances' reports."""
