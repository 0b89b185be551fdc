"""What the workers have reported, and what they have been told since. None of it is stored."""

from collections.abc import Callable, Iterable

from attrs import define, evolve, field

from poold.manager.cluster.timeline import Timeline
from poold.manager.scheduling.groups import joined
from poold.manager.scheduling.placement import Site
from poold.models.host import HostReport
from poold.models.instance import InstanceReport, Status
from poold.util.units import MIB

# The use of other programs changes a little with every reading.
_ROOM_STEP = 256 * MIB


@define
class Member:
    report: HostReport
    seen_at: float
    lost: bool = False
    draining: bool = False
    unreachable: str | None = None
    being_called: bool = False
    being_given_up: bool = False
    last_event: int = 0
    expected: dict[str, InstanceReport] = field(factory=dict)
    """Instances as they will be once the orders under way have been carried out."""
    lent: frozenset[int] = frozenset()
    unanswered: str | None = None
    """Why the last poll for fresh figures failed. This is only shown, and changes no decision."""

    def instances(self) -> dict[str, InstanceReport]:
        """By id."""
        return {} if self.lost else {each.id: each for each in self.report.instances.values()} | self.expected


class Fleet:
    def __init__(
        self, touched: Callable[[Iterable[str]], None], room_changed: Callable[[], None], timeline: Timeline
    ) -> None:
        """`touched` gets the models whose instances may have changed. After `room_changed`, a pending model may fit."""
        self._room_changed = room_changed
        self._timeline = timeline
        self.members: dict[str, Member] = {}
        self.sites: dict[str, Site] = {}
        self.replaced: set[str] = set()
        self._by_model: dict[str, dict[tuple[str, str], InstanceReport]] = {}
        """By model, and then by worker and id."""
        self._touched = touched

    def instances_of(self, model: str) -> list[InstanceReport]:
        found = joined(self._by_model.get(model, {}).values())
        return sorted(found, key=lambda each: (each.leaving, each.created_at or float("inf")))

    def models(self) -> Iterable[str]:
        return self._by_model.keys()

    def accept(self, member: Member, report: HostReport, *, is_whole: bool = True) -> None:
        """Take a report, unless a later one has already arrived, or it bears another worker's id."""
        if report.worker_id != member.report.worker_id:
            return
        if report.run == member.report.run and report.sequence < member.report.sequence:
            return
        # A script that acts as a worker may leave out the ids, model names and URL, so they are filled in.
        instances = {
            name: each
            if each.id and each.model and each.worker_id == report.worker_id
            else evolve(each, id=each.id or name, model=each.model or name, worker_id=report.worker_id)
            for name, each in report.instances.items()
        }
        known = {} if is_whole else member.report.instances
        member.report = evolve(report, instances=known | instances, worker_url=member.report.worker_url, events=())
        are_the_same = not is_whole and all(
            name in known and known[name].id == each.id for name, each in instances.items()
        )
        self.refresh(report.worker_id, instances.values() if are_the_same and not member.lost else None)

    def expect(self, instance: InstanceReport) -> None:
        if instance.member:
            # A site holds each worker's own report, and not the joined one.
            own = self.sites[instance.worker_id].report.instances.get(instance.id, instance)
            instance = evolve(own, status=instance.status) if instance.leaving else own
        self.members[instance.worker_id].expected[instance.id] = instance
        self.refresh(instance.worker_id)

    def expect_stop(self, instance: InstanceReport) -> None:
        self.expect(evolve(instance, status=Status.STOPPING))

    def forget(self, worker_id: str) -> None:
        if member := self.members.get(worker_id):
            member.lost = True
            self.refresh(worker_id)
            del self.members[worker_id], self.sites[worker_id]

    def refresh(self, worker_id: str, only: Iterable[InstanceReport] | None = None) -> None:
        """Rebuild the member's site, and follow its changes in the indexes. With `only`, no other instance has any."""
        member, before = self.members[worker_id], self.sites.get(worker_id)
        old = before.report.instances if before else {}
        if only is None:
            new = fresh = member.instances()
            gone = old.keys() - new.keys()
        else:
            fresh = {each.id: each for each in only if each.id not in member.expected}
            new, gone = old | fresh, set()
        closed = "is INACTIVE" if member.lost else member.unreachable or member.report.problem
        site = self.sites[worker_id] = Site(evolve(member.report, instances=new), member.draining, closed, member.lent)
        # A report that has not changed is nearly always the same object.
        came = [each for key, each in fresh.items() if each is not old.get(key) and each != old.get(key)]
        went = [old[key] for key in (*gone, *(each.id for each in came)) if key in old]

        for each in went:
            self.replaced.discard(each.replaces or "")
        for each in came:
            self._by_model.setdefault(each.model, {})[worker_id, each.id] = each
            if each.replaces:
                self.replaced.add(each.replaces)
        for each in went:
            if each.id in gone or new[each.id].model != each.model:
                del self._by_model[each.model][worker_id, each.id]
                if not self._by_model[each.model]:
                    del self._by_model[each.model]

        if before is None or _room_key(before, went) != _room_key(site, came):
            self._room_changed()
        host_changed = before is None or _host_key(before) != _host_key(site)
        # In the order in which a dry run takes them.
        self._touched(sorted({each.model for each in (*went, *(new.values() if host_changed else came))}))
        self._timeline.follow(worker_id, came, gone)


def _host_key(site: Site) -> object:
    return site.draining, site.lent, site.report.labels


def _room_key(site: Site, instances: Iterable[InstanceReport]) -> object:
    """What decides whether a model can be placed on a site. Sleeps and wakes change none of it."""
    report = site.report
    return (
        (_host_key(site), site.closed, report.runtimes, report.reserve_bytes),
        [
            (each.index, each.single_process, each.total_bytes, each.foreign_bytes // _ROOM_STEP)
            for each in report.gpu_info
        ],
        [
            (each.id, each.allocation, each.exclusive, each.always_on and each.status is not Status.ERROR)
            for each in instances
            if not each.leaving
        ],
    )
