"""Compares one model's instances with what should exist, and says what to do next.

It places at most one instance at a time, since each placement changes the pool that the next one sees.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from attrs import define, evolve, field, frozen

from poold.domain.errors import PoolError
from poold.domain.gpus import label
from poold.domain.models.level import Level
from poold.manager.scheduling.autoscaler import Scale
from poold.manager.scheduling.groups import assignments_for, is_whole
from poold.manager.scheduling.placement import Offer, Placement, Site, Survey, most_free, place
from poold.manager.scheduling.spares import (
    MOST_SPARES,
    QUIET_HEAT,
    SpareFinder,
    have_room_for_all,
    heat_at,
    is_roomy,
    shares_a_device,
    spares_on,
    why_unfit,
)
from poold.manager.scheduling.trials import why_roll_back
from poold.manager.state.records import ModelRecord
from poold.models.instance import UNUSED_AFTER_S, Assignment, InstanceReport, Status
from poold.sizing.fitting import DeviceSpace

COLLISIONS_TO_PART = 3
_COLLISIONS_FOR_A_SPARE = 2
# A spare that has been unloaded stays this long, so that another is not tried at once.
_SPARE_RETRY_S = 600
_SPARE_MUST_START_WITHIN_S = 3600
# A replica for a batch goes only where the models that it would evict are less busy than this.
_IDLE_HEAT = 0.1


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


def reconcile(situation: ModelSnapshot) -> Plan:
    record = situation.record
    own = [each for each in situation.instances if each.owner == situation.store_id and not each.leaving]
    if record is None or record.stopped:
        why = "the model was deleted" if record is None else "the model was stopped"
        return Plan(stop=[Stop(each, why) for each in own])
    # While nothing may be placed, a missing member may only be yet to report.
    broken = [each for each in own if not is_whole(each) and situation.may_place]
    if broken:
        return Plan(stop=[Stop(each, "it has lost a member") for each in broken])
    known_sites = situation.sites.values() if situation.knows_all_workers else ()
    if record.fallback and (failure := why_roll_back(record, own, situation.survey, known_sites)):
        return Plan(roll_back=failure)
    adapter_rank = None
    if any(each.launch_hash != record.launch_hash and each.base_hash == record.base_hash for each in own):
        if (survey := situation.survey()) is None:
            # No engine is touched before its new adapters are known to be good.
            return Plan()
        adapter_rank = survey.facts.adapter_rank
    return _Reconciler(situation, record, own, adapter_rank).run()


def _ids_of(instances: Iterable[InstanceReport]) -> list[str]:
    return [part.id for each in instances for part in each.members or [each]]


def _is_ready(instance: InstanceReport) -> bool:
    """Whether the instance serves well enough that another may be stopped."""
    return instance.status is Status.RUNNING and not instance.error


def _is_loaded(instance: InstanceReport) -> bool:
    return _is_ready(instance) and instance.pid is not None


def _is_unused(instance: InstanceReport) -> bool:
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


class _Reconciler:
    def __init__(
        self, situation: ModelSnapshot, record: ModelRecord, own: list[InstanceReport], adapter_rank: int | None
    ) -> None:
        """With `adapter_rank`, the adapters have changed, and an engine of that rank takes them while it runs."""
        self._adapter_rank = adapter_rank
        self._snapshot = situation
        self._record = record
        self._spec = record.spec
        self._plan = Plan()
        own.sort(key=_keep_rank)
        # With `max_replicas`, a spare is one of the replicas.
        self._spares = [each for each in own if each.spare and self._spec.gets_spares_unasked]
        own = [each for each in own if each not in self._spares]
        up_to_date = [each for each in own if self._why_outdated(each) is None]
        self._successors = {each.replaces: each for each in up_to_date if each.replaces}
        self._current = [each for each in up_to_date if each.id not in self._successors]
        self._outdated = [each for each in own if each not in self._current]
        # An equal instance with another owner counts as a replica, but is never stopped.
        foreign = sum(
            each.owner != situation.store_id and not each.leaving and each.launch_hash == record.launch_hash
            for each in situation.instances
        )
        in_use = any(each.sleep_level is not Level.UNLOADED for each in self._outdated)
        self._replicas = max(situation.scale.replicas, in_use) - foreign
        self._most = self._spec.most_replicas - foreign
        self._worth_keeping = max(self._replicas, min(situation.batch_replicas - foreign, self._most))

    def run(self) -> Plan:
        self._tend_spares()
        self._update_in_place()
        self._trim()
        self._retire()
        if len(self._current) < self._replicas:
            self._add()
        elif not self._outdated and not self._plan.stop:
            if len(self._current) < self._worth_keeping:
                self._add_for_batch()
            if self._snapshot.may_improve and not self._plan.place:
                self._improve()
        self._wake_for_load()
        return self._plan

    def _survey(self) -> Survey | None:
        return self._snapshot.survey() if self._snapshot.may_place else None

    def _why_outdated(self, instance: InstanceReport) -> str | None:
        if why := self._why_stale(instance):
            return why
        if instance.lacks_capacity_for(self._spec):
            return "its engine was started for a lower capacity"
        for part in instance.parts:
            site = self._snapshot.sites[part.worker_id]
            if reason := site.why_drained(part.allocation.devices) or site.mismatch(self._spec):
                return f"{site.id} {reason}"
            if part.member and part.member.hosts[site.id] != site.report.worker_url:
                return f"{site.id} has another address"
        return None

    def _why_stale(self, instance: InstanceReport) -> str | None:
        """Why it needs a new engine, wherever it is."""
        record = self._record
        if not self._can_update(instance):
            return "its spec changed"
        if instance.generation != record.generation:
            return "the model was restarted"
        if instance.revision and record.commit and instance.revision != record.commit:
            return "it has another commit than the model"
        return None

    def _can_update(self, instance: InstanceReport) -> bool:
        if instance.launch_hash == self._record.launch_hash:
            return True
        rank = self._adapter_rank
        return (
            rank is not None and instance.base_hash == self._record.base_hash and instance.adapter_rank >= max(rank, 1)
        )

    def _tend_spares(self) -> None:
        """A spare is never replaced or moved. It stops, or takes the place of a replica that has no engine."""
        for each in list(self._spares):
            if why := self._why_outdated(each):
                self._drop(each, why)
        for each in filter(_is_loaded, self._next_in_line(self._spares)):
            if len(self._current) >= max(self._replicas, 1):
                if not (unloaded := next(filter(_is_unused, self._current), None)):
                    break
                self._drop(unloaded, "a spare has taken its place")
            self._spares.remove(each)
            self._current.append(each)
        for each in list(self._spares):
            if why := why_unfit(each, self._snapshot.sites[each.worker_id]) or self._why_useless(each):
                self._drop(each, why)

    def _next_in_line(self, instances: Iterable[InstanceReport]) -> list[InstanceReport]:
        """The spares that may become replicas. None may while a missing replica is perhaps only yet to report."""
        spares = (each for each in instances if each.spare and self._snapshot.may_place)
        # The oldest goes first, so that the choice stays the same until its worker has heard of it.
        return sorted(spares, key=lambda each: each.created_at)

    def _why_useless(self, spare: InstanceReport) -> str | None:
        age_s = self._snapshot.now - spare.created_at
        if _is_unused(spare) and age_s >= _SPARE_RETRY_S:
            return "the spare has been unloaded"
        if spare.status is Status.STARTING and not (spare.pid or spare.load) and age_s >= _SPARE_MUST_START_WITHIN_S:
            return "the spare has found no time to start"
        return None

    def _update_in_place(self) -> None:
        record, needed = self._record, max(self._replicas, 1)
        replicas = [each for each in self._current if not each.spare]
        spares = self._next_in_line(self._current)
        promoted = spares if self._spec.gets_spares_unasked else spares[: max(needed - len(replicas), 0)]
        for each in (*self._current, *self._spares, *self._outdated):
            differs = each.spec_hash != record.spec_hash or record.level2_failed > each.level2_failed
            if (differs or each in promoted) and self._can_update(each):
                spare = None if each in promoted else each.spare
                self._plan.update += [(part, evolve(self._assignment(part.id), spare=spare)) for part in each.parts]

    def _trim(self) -> None:
        while len(self._current) > max(self._most, 0) and (extra := self._most_dispensable()):
            self._drop(extra, "there are more replicas than max_replicas")
        for each in list(self._current):
            if self._worth_keeping < len(self._current) <= self._most and _is_unused(each):
                self._drop(each, "the load no longer needs it")

    def _most_dispensable(self) -> InstanceReport | None:
        """The replica to stop.

        One that shares its host with another goes first, but only once enough others are ready.
        """
        per_host = Counter(each.worker_id for each in self._current)
        extra = min(
            self._current, key=lambda each: (each.status is not Status.ERROR, not each.spare, -per_host[each.worker_id])
        )
        ready = sum(map(_is_ready, self._current))
        return None if _is_ready(extra) and ready <= self._most else extra

    def _drop(self, instance: InstanceReport, why: str) -> None:
        (self._spares if instance in self._spares else self._current).remove(instance)
        self._plan.stop.append(Stop(instance, why))

    def _retire(self) -> None:
        """Stop the outdated instances whose work others have taken over."""
        ready = sum(map(_is_ready, self._current))
        for each in sorted(self._outdated, key=lambda each: each.id not in self._successors):
            successor = self._successors.get(each.id)
            taken_over = _is_ready(successor) if successor else ready + len(self._outdated) > self._replicas
            stale = self._why_stale(each)
            if taken_over or (each.pid is None and (stale or successor)):
                self._outdated.remove(each)
                self._plan.stop.append(Stop(each, self._why_outdated(each) or "it has moved"))

    def _add(self) -> None:
        old = next((each for each in self._outdated if each.id not in self._successors), None)
        if old and any(each.replaces and not _is_ready(each) for each in self._current):
            # Replace one instance at a time, and stop if a replacement has failed.
            return
        if (survey := self._survey()) is None:
            return
        leaving, outgoing = _ids_of(stop.instance for stop in self._plan.stop), _ids_of(self._outdated)

        def without(gone: list[str]) -> Placement:
            sites, only_best = self._snapshot.sites.values(), not self._snapshot.weighs_all_hosts
            return place(self._spec, survey, sites, gone, outgoing, only_best=only_best)

        chosen = without(leaving)
        if old is None:
            why = f"replica {len(self._current) + 1} of {self._replicas}"
        else:
            why, instead = self._why_outdated(old) or "", without(leaving + _ids_of([old]))
            if instead.best and (chosen.best is None or _is_cramped(chosen.best, instead.best)):
                chosen = instead
                self._plan.stop.append(Stop(old, f"{why}, and there is no room for both"))
        if chosen.best is None and (spares := self._dispensable_spares()):
            freed = without(leaving + _ids_of(spares))
            if freed.best:
                chosen = freed
                in_the_way = (each for each in spares if shares_a_device(each, freed.best))
                self._plan.stop += [Stop(each, f"{self._spec.alias} needs the spare's room") for each in in_the_way]
        self._plan.placement = chosen
        if chosen.best is None:
            self._plan.blocked = chosen.why_none(self._spec)
        else:
            self._place(chosen.best, survey, why, old)

    def _dispensable_spares(self) -> list[InstanceReport]:
        taken = {*_ids_of(self._current), *_ids_of(self._outdated), *_ids_of(each.instance for each in self._plan.stop)}
        spares = spares_on(self._snapshot.sites.values())
        return [each for each in spares if each.owner == self._snapshot.store_id and each.id not in taken]

    def _add_for_batch(self) -> None:
        """The instance is not started here. Its worker starts it for a line, once its GPUs are quiet."""
        if (survey := self._survey()) is None:
            return
        placement = place(self._spec, survey, self._snapshot.sites.values())
        adds_capacity = (each for each in placement.offers if each.fit.devices and not each.fit.crowding.has_replica)
        offer = (
            next((each for each in adds_capacity if each.rank.heat < _IDLE_HEAT), None)
            if self._current
            else placement.best
        )
        if offer:
            self._place(offer, survey, "for a batch", None, warm=False)
        elif not self._current:
            self._plan.blocked = placement.why_none(self._spec)

    def _improve(self) -> None:
        sites, instances = self._snapshot.sites, [*self._spares, *self._current]
        for each in instances:
            devices = each.allocation.devices
            spaces = [space for space in sites[each.worker_id].spaces if space.device.index in devices]
            share = max((space.device.share(each.allocation.fraction) for space in spaces), default=0)
            crowded_out = each.pid is None and each.rivals and each.status is not Status.ERROR
            neighbours = {other.id: other for space in spaces for other in space.tenants if other.id != each.id}
            heat = sum(other.heat for other in neighbours.values() if other.id not in self._snapshot.replaced)
            collisions = min(other.collisions for other in instances) if heat else 0
            if self._is_surplus(each, instances) and any(space.is_full_of_sleepers(share) for space in spaces):
                self._plan.stop.append(Stop(each, "the model is quiet, and another may need the room of this spare"))
                return
            if each in self._spares:
                continue
            if self._cannot_get_weights(each):
                self._move(each, "its weights cannot be had", lambda _: True)
            elif each.stranded or each.lacks_memory:
                self._move(each, "it no longer fits there", lambda _: True)
            elif crowded_out and share <= most_free(sites.values()):
                self._move(each, "its GPUs are taken", lambda offer: not offer.rank.must_evict)
            elif collisions >= _COLLISIONS_FOR_A_SPARE:
                if self._may_have_a_spare(each, spaces) and all(other.pid for other in instances):
                    self._add_spare(each, share)
                can_only_move = len(self._current) >= self._most and not (self._spares or self._plan.place)
                if can_only_move and collisions >= COLLISIONS_TO_PART:
                    self._separate(each, heat)
            if self._plan.place:
                return

    def _cannot_get_weights(self, instance: InstanceReport) -> bool:
        sites = (self._snapshot.sites[part.worker_id] for part in instance.parts)
        return bool(instance.error) and instance.pid is None and any(site.cannot_get(self._spec) for site in sites)

    def _is_surplus(self, instance: InstanceReport, instances: Sequence[InstanceReport]) -> bool:
        # A restart of a worker resets the heat, but not the time of last use.
        unused_s = self._snapshot.now - max(each.last_used or 0 for each in instances)
        quiet = sum(each.heat for each in instances) < QUIET_HEAT and unused_s >= UNUSED_AFTER_S
        spare = len(instances) > max(self._worth_keeping, 1) and all(each.pid for each in instances)
        settled = all(each.status is Status.RUNNING and not each.load for each in instances)
        return quiet and spare and settled and instance.asleep

    def _may_have_a_spare(self, like: InstanceReport, spaces: Sequence[DeviceSpace]) -> bool:
        if not self._spec.gets_spares_unasked:
            return len(self._current) < self._most
        # Collisions are remembered for a while after the rival has gone.
        takes_turns = not have_room_for_all(spaces, without=self._snapshot.replaced)
        return takes_turns and bool(like.allocation.gpus) and len(self._spares) < MOST_SPARES

    def _add_spare(self, like: InstanceReport, share: int) -> None:
        """Its start gives way to every request, so it makes nobody wait."""
        snapshot = self._snapshot
        if (survey := self._survey()) is None:
            return
        finder = SpareFinder(
            snapshot.sites.values(),
            lambda each: snapshot.replicas_needed(each.model) if each.owner == snapshot.store_id else math.inf,
            snapshot.now,
        )
        if not (openings := finder.openings(self._spec, like, share, snapshot.no_spares_on)):
            return
        sites = [
            site.only(openings[site.id].devices if site.id in openings else ()) for site in snapshot.sites.values()
        ]
        displaced = {each.id for opening in openings.values() for each in opening.displaced}
        offers = list(self._offers(like, survey, sites, displaced))
        if self._spec.gets_spares_unasked and not self._spares and any(map(is_roomy, offers)):
            # Where it would never have to take turns, it moves instead.
            return
        if offer := min(offers, key=lambda each: openings[each.site.id].cost, default=None):
            # A sleeper that is not a spare stays, until its worker unloads it for the room.
            gone = {each.id: each for part in (offer, *offer.others) for each in openings[part.site.id].displaced}
            why = f"a spare of {self._spec.alias} needs its room more"
            self._plan.stop += [Stop(each, why) for each in gone.values() if finder.is_dispensable(each)]
            why = f"it kept colliding with other models on {like.worker_id} {label(like.allocation.devices)}"
            self._place(offer, survey, f"a spare, since {why}", None, spare=why, commit=like.revision)

    def _separate(self, instance: InstanceReport, heat: float) -> None:
        def is_worth_a_start(offer: Offer) -> bool:
            if offer.site.id in self._snapshot.no_spares_on:
                return False
            there = heat_at(offer)
            # The waits of the last half hour stand for those of the next.
            saved_s = instance.turn_waits_s * (1 - there / heat)
            return there < heat / 2 and saved_s >= (instance.start_s or 0) and not offer.rank.must_unload

        self._move(instance, "it keeps colliding", is_worth_a_start)

    def _move(self, old: InstanceReport, why: str, good: Callable[[Offer], bool]) -> None:
        if (survey := self._survey()) is None:
            return
        if offer := next(filter(good, self._offers(old, survey, self._snapshot.sites.values())), None):
            self._place(offer, survey, f"{why} on {old.worker_id}", old)

    def _offers(
        self, old: InstanceReport, survey: Survey, sites: Collection[Site], without: Collection[str] = ()
    ) -> Iterator[Offer]:
        """The other places in which the model would serve as well as it does in this one, the best first."""
        if failed_on := self._snapshot.failed_on:
            sites = [site.without_devices([at for worker, at in failed_on if worker == site.id]) for site in sites]
        must_move = old.stranded or old.lacks_memory or self._cannot_get_weights(old)
        for offer in place(self._spec, survey, sites, without).offers:
            # A download is not worth it for an instance that nobody is asking for.
            unable = offer.rank.lacks_engine or offer.rank.cannot_get_weights
            costly = unable or (offer.rank.lacks_weights and old.pid is None and not must_move)
            shrunk = (offer.fit.allocation.max_model_len or 1 << 60) < (old.allocation.max_model_len or 1 << 60)
            if not (costly or offer.fit.crowding.has_replica or (shrunk and not must_move)):
                yield offer

    def _place(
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
        ordered = old is not None and not dormant and self._why_outdated(old) is not None
        assignment = evolve(
            self._assignment(self._snapshot.new_id()),
            facts=survey.facts,
            allocation=offer.allocation,
            replaces=old.id if old else None,
            warm=warm and not dormant,
            urgent=(old.awake or ordered) if old else warm and not spare and self._snapshot.scale.awake > 0,
            spare=spare,
            commit=self._record.commit or commit,
        )
        members = assignments_for(assignment, offer)
        why = f"placed {self._spec.alias} on {offer}: {why}"
        self._plan.place = NewInstance(offer.site.id, members.pop(offer.site.id), why, members)

    def _wake_for_load(self) -> None:
        up = sum(each.awake or each.status is Status.STARTING or each.load > 0 for each in self._current)
        resting = [each for each in reversed(self._current) if each.status is Status.RUNNING and not each.awake]
        self._plan.wake = [each for each in resting if not each.load][: max(self._snapshot.scale.awake - up, 0)]

    def _assignment(self, instance_id: str) -> Assignment:
        return Assignment(
            id=instance_id,
            spec=self._spec,
            owner=self._snapshot.store_id,
            generation=self._record.generation,
            level2_failed=self._record.level2_failed,
            commit=self._record.commit,
            on_trial=self._record.fallback is not None,
        )


def _is_cramped(beside: Offer, instead: Offer) -> bool:
    """Whether the new instance would get less memory, or need more GPUs, beside the old one than in its place."""
    return (
        beside.rank.squeeze > instead.rank.squeeze
        or beside.rank.devices > instead.rank.devices
        or beside.fit.allocation.max_model_len != instead.fit.allocation.max_model_len
    )
