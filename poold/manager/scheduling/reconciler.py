"""Compares one model's instances with what should exist, and says what to do next.

It places at most one instance at a time, since each placement changes the pool that the next one sees.
"""

from collections import Counter
from collections.abc import Iterable

from attrs import evolve

from poold.manager.scheduling.groups import is_whole
from poold.manager.scheduling.improver import improve
from poold.manager.scheduling.lineup import Lineup, is_ready, is_unused
from poold.manager.scheduling.placement import Offer, Placement, place
from poold.manager.scheduling.plan import ModelSnapshot, Plan, Stop
from poold.manager.scheduling.spares import shares_a_device, spares_on, tend_spares
from poold.manager.scheduling.trials import why_roll_back
from poold.models.instance import InstanceReport, Status

# A replica for a batch goes only where the models that it would evict are less busy than this.
_IDLE_HEAT = 0.1


def reconcile(snapshot: ModelSnapshot) -> Plan:
    record = snapshot.record
    own = [each for each in snapshot.instances if each.owner == snapshot.store_id and not each.leaving]
    if record is None or record.stopped:
        why = "the model was deleted" if record is None else "the model was stopped"
        return Plan(stop=[Stop(each, why) for each in own])
    # While nothing may be placed, a missing member may only be yet to report.
    broken = [each for each in own if not is_whole(each) and snapshot.may_place]
    if broken:
        return Plan(stop=[Stop(each, "it has lost a member") for each in broken])
    known_sites = snapshot.sites.values() if snapshot.knows_all_workers else ()
    if record.fallback and (failure := why_roll_back(record, own, snapshot.survey, known_sites)):
        return Plan(roll_back=failure)
    adapter_rank = None
    if any(each.launch_hash != record.launch_hash and each.base_hash == record.base_hash for each in own):
        if (survey := snapshot.survey()) is None:
            # No engine is touched before its new adapters are known to be good.
            return Plan()
        adapter_rank = survey.facts.adapter_rank
    return _make_plan(Lineup(snapshot, record, own, adapter_rank))


def _ids_of(instances: Iterable[InstanceReport]) -> list[str]:
    return [part.id for each in instances for part in each.members or [each]]


def _make_plan(lineup: Lineup) -> Plan:
    tend_spares(lineup)
    _update_in_place(lineup)
    _trim(lineup)
    _retire(lineup)
    if len(lineup.current) < lineup.replicas:
        _add(lineup)
    elif not lineup.outdated and not lineup.plan.stop:
        if len(lineup.current) < lineup.worth_keeping:
            _add_for_batch(lineup)
        if lineup.snapshot.may_improve and not lineup.plan.place:
            improve(lineup)
    _wake_for_load(lineup)
    return lineup.plan


def _update_in_place(lineup: Lineup) -> None:
    record, needed = lineup.record, max(lineup.replicas, 1)
    replicas = [each for each in lineup.current if not each.spare]
    spares = lineup.next_in_line(lineup.current)
    promoted = spares if lineup.spec.gets_spares_unasked else spares[: max(needed - len(replicas), 0)]
    for each in (*lineup.current, *lineup.spares, *lineup.outdated):
        differs = each.spec_hash != record.spec_hash or record.level2_failed > each.level2_failed
        if (differs or each in promoted) and lineup.can_update(each):
            spare = None if each in promoted else each.spare
            lineup.plan.update += [(part, evolve(lineup.assignment(part.id), spare=spare)) for part in each.parts]


def _trim(lineup: Lineup) -> None:
    while len(lineup.current) > max(lineup.most, 0) and (extra := _most_dispensable(lineup)):
        lineup.drop(extra, "there are more replicas than max_replicas")
    for each in list(lineup.current):
        if lineup.worth_keeping < len(lineup.current) <= lineup.most and is_unused(each):
            lineup.drop(each, "the load no longer needs it")


def _most_dispensable(lineup: Lineup) -> InstanceReport | None:
    """The replica to stop.

    One that shares its host with another goes first, but only once enough others are ready.
    """
    per_host = Counter(each.worker_id for each in lineup.current)
    extra = min(
        lineup.current, key=lambda each: (each.status is not Status.ERROR, not each.spare, -per_host[each.worker_id])
    )
    ready = sum(map(is_ready, lineup.current))
    return None if is_ready(extra) and ready <= lineup.most else extra


def _retire(lineup: Lineup) -> None:
    """Stop the outdated instances whose work others have taken over."""
    ready = sum(map(is_ready, lineup.current))
    for each in sorted(lineup.outdated, key=lambda each: each.id not in lineup.successors):
        successor = lineup.successors.get(each.id)
        taken_over = is_ready(successor) if successor else ready + len(lineup.outdated) > lineup.replicas
        stale = lineup.why_stale(each)
        if taken_over or (each.pid is None and (stale or successor)):
            lineup.outdated.remove(each)
            lineup.plan.stop.append(Stop(each, lineup.why_outdated(each) or "it has moved"))


def _add(lineup: Lineup) -> None:
    old = next((each for each in lineup.outdated if each.id not in lineup.successors), None)
    if old and any(each.replaces and not is_ready(each) for each in lineup.current):
        # Replace one instance at a time, and stop if a replacement has failed.
        return
    if (survey := lineup.survey()) is None:
        return
    leaving, outgoing = _ids_of(stop.instance for stop in lineup.plan.stop), _ids_of(lineup.outdated)

    def without(gone: list[str]) -> Placement:
        sites, only_best = lineup.snapshot.sites.values(), not lineup.snapshot.weighs_all_hosts
        return place(lineup.spec, survey, sites, gone, outgoing, only_best=only_best)

    chosen = without(leaving)
    if old is None:
        why = f"replica {len(lineup.current) + 1} of {lineup.replicas}"
    else:
        why, instead = lineup.why_outdated(old) or "", without(leaving + _ids_of([old]))
        if instead.best and (chosen.best is None or _is_cramped(chosen.best, instead.best)):
            chosen = instead
            lineup.plan.stop.append(Stop(old, f"{why}, and there is no room for both"))
    if chosen.best is None and (spares := _dispensable_spares(lineup)):
        freed = without(leaving + _ids_of(spares))
        if freed.best:
            chosen = freed
            in_the_way = (each for each in spares if shares_a_device(each, freed.best))
            lineup.plan.stop += [Stop(each, f"{lineup.spec.alias} needs the spare's room") for each in in_the_way]
    lineup.plan.placement = chosen
    if chosen.best is None:
        lineup.plan.blocked = chosen.why_none(lineup.spec)
    else:
        lineup.place(chosen.best, survey, why, old)


def _dispensable_spares(lineup: Lineup) -> list[InstanceReport]:
    taken = set(_ids_of([*lineup.current, *lineup.outdated, *(each.instance for each in lineup.plan.stop)]))
    spares = spares_on(lineup.snapshot.sites.values())
    return [each for each in spares if each.owner == lineup.snapshot.store_id and each.id not in taken]


def _add_for_batch(lineup: Lineup) -> None:
    """The instance is not started here. Its worker starts it for a line, once its GPUs are quiet."""
    if (survey := lineup.survey()) is None:
        return
    placement = place(lineup.spec, survey, lineup.snapshot.sites.values())
    adds_capacity = (each for each in placement.offers if each.fit.devices and not each.fit.crowding.has_replica)
    offer = (
        next((each for each in adds_capacity if each.rank.heat < _IDLE_HEAT), None)
        if lineup.current
        else placement.best
    )
    if offer:
        lineup.place(offer, survey, "for a batch", None, warm=False)
    elif not lineup.current:
        lineup.plan.blocked = placement.why_none(lineup.spec)


def _wake_for_load(lineup: Lineup) -> None:
    up = sum(each.awake or each.status is Status.STARTING or each.load > 0 for each in lineup.current)
    resting = [each for each in reversed(lineup.current) if each.status is Status.RUNNING and not each.awake]
    lineup.plan.wake = [each for each in resting if not each.load][: max(lineup.snapshot.scale.awake - up, 0)]


def _is_cramped(beside: Offer, instead: Offer) -> bool:
    """Whether the new instance would get less memory, or need more GPUs, beside the old one than in its place."""
    return (
        beside.rank.squeeze > instead.rank.squeeze
        or beside.rank.devices > instead.rank.devices
        or beside.fit.allocation.max_model_len != instead.fit.allocation.max_model_len
    )
