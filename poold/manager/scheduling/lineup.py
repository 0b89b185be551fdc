"""One model's instances, sorted by what is to become of them, and the plan that is being made for them."""

from collections.abc import Iterable

from attrs import evolve

from poold.domain.models.level import Level
from poold.manager.scheduling.groups import assignments_for
from poold.manager.scheduling.placement import Offer, Survey
from poold.manager.scheduling.plan import ModelSnapshot, NewInstance, Plan, Stop
from poold.manager.state.records import ModelRecord
from poold.models.instance import Assignment, InstanceReport, Status


def is_ready(instance: InstanceReport) -> bool:
    """Whether the instance serves well enough that another may be stopped."""
    return instance.status is Status.RUNNING and not instance.error


def is_unused(instance: InstanceReport) -> bool:
    """It has failed or is unloaded, and no request waits for it."""
    is_down = instance.status is Status.ERROR or (instance.status is Status.RUNNING and instance.pid is None)
    return is_down and not instance.load


def _keep_rank(instance: InstanceReport) -> tuple[bool, bool, int, int, float]:
    """A sort key that puts the least useful instance first."""
    running = instance.status is Status.RUNNING
    return (
        instance.status is not Status.ERROR,
        running,
        -instance.sleep_level,
        instance.load,
        -instance.created_at,
    )


class Lineup:
    """`current` holds the replicas that are to stay, the least useful first, and `outdated` those to be replaced."""

    def __init__(
        self, snapshot: ModelSnapshot, record: ModelRecord, own: list[InstanceReport], adapter_rank: int | None
    ) -> None:
        """With `adapter_rank`, the adapters have changed, and an engine of that rank takes them while it runs."""
        self._adapter_rank = adapter_rank
        self.snapshot = snapshot
        self.record = record
        self.spec = record.spec
        self.plan = Plan()
        own.sort(key=_keep_rank)
        # With `max_replicas`, a spare is one of the replicas.
        self.spares = [each for each in own if each.spare and self.spec.gets_spares_unasked]
        own = [each for each in own if each not in self.spares]
        up_to_date = [each for each in own if self.why_outdated(each) is None]
        self.successors = {each.replaces: each for each in up_to_date if each.replaces}
        self.current = [each for each in up_to_date if each.id not in self.successors]
        self.outdated = [each for each in own if each not in self.current]
        # An equal instance with another owner counts as a replica, but is never stopped.
        foreign = sum(
            each.owner != snapshot.store_id and not each.leaving and each.launch_hash == record.launch_hash
            for each in snapshot.instances
        )
        in_use = any(each.sleep_level is not Level.UNLOADED for each in self.outdated)
        self.replicas = max(snapshot.scale.replicas, in_use) - foreign
        self.most = self.spec.most_replicas - foreign
        self.worth_keeping = max(self.replicas, min(snapshot.batch_replicas - foreign, self.most))

    def why_outdated(self, instance: InstanceReport) -> str | None:
        if why := self.why_stale(instance):
            return why
        if instance.lacks_capacity_for(self.spec):
            return "its engine was started for a lower capacity"
        for part in instance.parts:
            site = self.snapshot.sites[part.worker_id]
            if reason := site.why_drained(part.allocation.devices) or site.mismatch(self.spec):
                return f"{site.id} {reason}"
            if part.member and part.member.hosts[site.id] != site.report.worker_url:
                return f"{site.id} has another address"
        return None

    def why_stale(self, instance: InstanceReport) -> str | None:
        """Why it needs a new engine, wherever it is."""
        record = self.record
        if not self.can_update(instance):
            return "its spec changed"
        if instance.generation != record.generation:
            return "the model was restarted"
        if instance.revision and record.commit and instance.revision != record.commit:
            return "it has another commit than the model"
        return None

    def can_update(self, instance: InstanceReport) -> bool:
        if instance.launch_hash == self.record.launch_hash:
            return True
        rank = self._adapter_rank
        return (
            rank is not None and instance.base_hash == self.record.base_hash and instance.adapter_rank >= max(rank, 1)
        )

    def next_in_line(self, instances: Iterable[InstanceReport]) -> list[InstanceReport]:
        """The spares that may become replicas. None may while a missing replica is perhaps only yet to report."""
        spares = (each for each in instances if each.spare and self.snapshot.may_place)
        # The oldest goes first, so that the choice stays the same until its worker has heard of it.
        return sorted(spares, key=lambda each: each.created_at)

    def survey(self) -> Survey | None:
        return self.snapshot.survey() if self.snapshot.may_place else None

    def drop(self, instance: InstanceReport, why: str) -> None:
        (self.spares if instance in self.spares else self.current).remove(instance)
        self.plan.stop.append(Stop(instance, why))

    def place(
        self,
        offer: Offer,
        survey: Survey,
        why: str,
        old: InstanceReport | None,
        *,
        warm: bool = True,
        spare: str | None = None,
        commit: str | None = None,
    ) -> None:
        dormant = old is not None and old.status is Status.RUNNING and old.pid is None
        # The start is urgent for a drain or a new spec, which must not wait for ever for a busy GPU.
        ordered = old is not None and not dormant and self.why_outdated(old) is not None
        assignment = evolve(
            self.assignment(self.snapshot.new_id()),
            facts=survey.facts,
            allocation=offer.allocation,
            replaces=old.id if old else None,
            warm=warm and not dormant,
            urgent=(old.awake or ordered) if old else warm and not spare and self.snapshot.scale.awake > 0,
            spare=spare,
            commit=self.record.commit or commit,
        )
        members = assignments_for(assignment, offer)
        why = f"placed {self.spec.alias} on {offer}: {why}"
        self.plan.place = NewInstance(offer.site.id, members.pop(offer.site.id), why, members)

    def assignment(self, instance_id: str) -> Assignment:
        return Assignment(
            id=instance_id,
            spec=self.spec,
            owner=self.snapshot.store_id,
            generation=self.record.generation,
            level2_failed=self.record.level2_failed,
            commit=self.record.commit,
            on_trial=self.record.fallback is not None,
        )
