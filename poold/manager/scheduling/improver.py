"""Looks for better places for a model that has all its replicas: it moves one, adds a spare, or gives one up."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

from poold.domain.gpus import label
from poold.manager.scheduling.lineup import Lineup
from poold.manager.scheduling.placement import Offer, Site, Survey, most_free, place
from poold.manager.scheduling.plan import Stop
from poold.manager.scheduling.spares import MOST_SPARES, QUIET_HEAT, SpareFinder, have_room_for_all, heat_at, is_roomy
from poold.models.instance import UNUSED_AFTER_S, InstanceReport, Status
from poold.sizing.fitting import DeviceSpace

_COLLISIONS_FOR_A_SPARE = 2
_COLLISIONS_TO_PART = 3


def improve(lineup: Lineup) -> None:
    sites, instances = lineup.snapshot.sites, [*lineup.spares, *lineup.current]
    for each in instances:
        devices = each.allocation.devices
        spaces = [space for space in sites[each.worker_id].spaces if space.device.index in devices]
        share = max((space.device.share(each.allocation.fraction) for space in spaces), default=0)
        crowded_out = each.pid is None and each.rivals and each.status is not Status.ERROR
        neighbours = {other.id: other for space in spaces for other in space.tenants if other.id != each.id}
        heat = sum(other.heat for other in neighbours.values() if other.id not in lineup.snapshot.replaced)
        collisions = min(other.collisions for other in instances) if heat else 0
        if _is_surplus(lineup, each, instances) and any(space.is_full_of_sleepers(share) for space in spaces):
            lineup.plan.stop.append(Stop(each, "the model is quiet, and another may need the room of this spare"))
            return
        if each in lineup.spares:
            continue
        if _cannot_get_weights(lineup, each):
            _move(lineup, each, "its weights cannot be had", lambda _: True)
        elif each.stranded or each.lacks_memory:
            _move(lineup, each, "it no longer fits there", lambda _: True)
        elif crowded_out and share <= most_free(sites.values()):
            _move(lineup, each, "its GPUs are taken", lambda offer: not offer.rank.must_evict)
        elif collisions >= _COLLISIONS_FOR_A_SPARE:
            if _may_have_a_spare(lineup, each, spaces) and all(other.pid for other in instances):
                _add_spare(lineup, each, share)
            can_only_move = len(lineup.current) >= lineup.most and not (lineup.spares or lineup.plan.place)
            if can_only_move and collisions >= _COLLISIONS_TO_PART:
                _separate(lineup, each, heat)
        if lineup.plan.place:
            return


def _cannot_get_weights(lineup: Lineup, instance: InstanceReport) -> bool:
    sites = (lineup.snapshot.sites[part.worker_id] for part in instance.parts)
    return bool(instance.error) and instance.pid is None and any(site.cannot_get(lineup.spec) for site in sites)


def _is_surplus(lineup: Lineup, instance: InstanceReport, instances: Sequence[InstanceReport]) -> bool:
    # A restart of a worker resets the heat, but not the time of last use.
    unused_s = lineup.snapshot.now - max(each.last_used or 0 for each in instances)
    quiet = sum(each.heat for each in instances) < QUIET_HEAT and unused_s >= UNUSED_AFTER_S
    spare = len(instances) > max(lineup.worth_keeping, 1) and all(each.pid for each in instances)
    settled = all(each.status is Status.RUNNING and not each.load for each in instances)
    return quiet and spare and settled and instance.asleep


def _may_have_a_spare(lineup: Lineup, like: InstanceReport, spaces: Sequence[DeviceSpace]) -> bool:
    if not lineup.spec.gets_spares_unasked:
        return len(lineup.current) < lineup.most
    # Collisions are remembered for a while after the rival has gone.
    takes_turns = not have_room_for_all(spaces, without=lineup.snapshot.replaced)
    return takes_turns and bool(like.allocation.gpus) and len(lineup.spares) < MOST_SPARES


def _add_spare(lineup: Lineup, like: InstanceReport, share: int) -> None:
    snapshot = lineup.snapshot
    if (survey := lineup.survey()) is None:
        return
    finder = SpareFinder(
        snapshot.sites.values(),
        lambda each: snapshot.replicas_needed(each.model) if each.owner == snapshot.store_id else math.inf,
        snapshot.now,
    )
    if not (openings := finder.openings(lineup.spec, like, share, snapshot.no_spares_on)):
        return
    sites = [site.only(openings[site.id].devices if site.id in openings else ()) for site in snapshot.sites.values()]
    displaced = {each.id for opening in openings.values() for each in opening.displaced}
    offers = list(_offers(lineup, like, survey, sites, displaced))
    if lineup.spec.gets_spares_unasked and not lineup.spares and any(map(is_roomy, offers)):
        # Where it would never have to take turns, it moves instead.
        return
    if offer := min(offers, key=lambda each: openings[each.site.id].cost, default=None):
        # A sleeper that is not a spare stays, until its worker unloads it for the room.
        gone = {each.id: each for part in (offer, *offer.others) for each in openings[part.site.id].displaced}
        why = f"a spare of {lineup.spec.alias} needs its room more"
        lineup.plan.stop += [Stop(each, why) for each in gone.values() if finder.is_dispensable(each)]
        why = f"it kept colliding with other models on {like.worker_id} {label(like.allocation.devices)}"
        lineup.place(offer, survey, f"a spare, since {why}", None, spare=why, commit=like.revision)


def _separate(lineup: Lineup, instance: InstanceReport, heat: float) -> None:
    def is_worth_a_start(offer: Offer) -> bool:
        if offer.site.id in lineup.snapshot.no_spares_on:
            return False
        there = heat_at(offer)
        # The waits of the last half hour stand for those of the next.
        saved_s = instance.turn_waits_s * (1 - there / heat)
        return there < heat / 2 and saved_s >= (instance.start_s or 0) and not offer.rank.must_unload

    _move(lineup, instance, "it keeps colliding", is_worth_a_start)


def _move(lineup: Lineup, old: InstanceReport, why: str, good: Callable[[Offer], bool]) -> None:
    if (survey := lineup.survey()) is None:
        return
    if offer := next(filter(good, _offers(lineup, old, survey, lineup.snapshot.sites.values())), None):
        lineup.place(offer, survey, f"{why} on {old.worker_id}", old)


def _offers(
    lineup: Lineup, old: InstanceReport, survey: Survey, sites: Collection[Site], without: Collection[str] = ()
) -> Iterator[Offer]:
    """The other places in which the model would serve as well as it does in this one, the best first."""
    if failed_on := lineup.snapshot.failed_on:
        sites = [site.without_devices([at for worker, at in failed_on if worker == site.id]) for site in sites]
    must_move = old.stranded or old.lacks_memory or _cannot_get_weights(lineup, old)
    for offer in place(lineup.spec, survey, sites, without).offers:
        # A download is not worth it for an instance that nobody is asking for.
        unable = offer.rank.lacks_engine or offer.rank.cannot_get_weights
        costly = unable or (offer.rank.lacks_weights and old.pid is None and not must_move)
        shrunk = (offer.fit.allocation.max_model_len or 1 << 60) < (old.allocation.max_model_len or 1 << 60)
        if not (costly or offer.fit.crowding.has_replica or (shrunk and not must_move)):
            yield offer
