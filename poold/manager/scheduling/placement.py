"""Chooses a host and its devices for an instance."""

from bisect import insort
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from heapq import heapify, heappop
from typing import NamedTuple

from attrs import evolve, field, frozen

from poold.domain.checks import FieldError
from poold.domain.errors import Code, PoolError
from poold.domain.gpus import DeviceKind, label
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import MAX_HOSTS
from poold.models.host import HostReport
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.sizing.fitting import DeviceSpace, Fit, Fitter, HostSummary, spaces_of
from poold.sizing.sizer import needs_device
from poold.wire.messages import Verdict

_EXPOSED = (
    "has a public address, where anyone could reach the parts of a model with hosts "
    "(under [node], set advertise_host to a private address, or insecure = true if a firewall keeps others out)"
)
_TOO_FEW = "has room, but too few hosts like it have"
# About what gigabit Ethernet carries, from another host or from the Hub.
_FETCHED_BYTES_A_MINUTE = 6e9


# With slots, a cached property would slow down the reading of every attribute.
@frozen(slots=False)
class Site:
    """A worker, as placement sees it."""

    report: HostReport
    draining: bool = False
    closed: str | None = None
    """Why the worker takes no work, unless the reason is a drain."""
    lent: frozenset[int] = frozenset()
    """The GPUs that are drained."""

    @property
    def id(self) -> str:
        return self.report.worker_id

    @cached_property
    def spaces(self) -> list[DeviceSpace]:
        return self.spaces_without(())

    def spaces_without(self, instances: Collection[str]) -> list[DeviceSpace]:
        return [each for each in spaces_of(self.report, instances) if each.device.index not in self.lent]

    def why_drained(self, devices: Iterable[int]) -> str | None:
        if self.draining:
            return "is draining"
        return f"has lent {label(lent)}" if self.lent and (lent := self.lent.intersection(devices)) else None

    def emptied(self) -> "Site":
        """The site with no instance, no other program and no drain."""
        devices = tuple(evolve(each, foreign_bytes=0) for each in self.report.gpu_info)
        return Site(evolve(self.report, instances={}, gpu_info=devices))

    @cached_property
    def outline(self) -> HostSummary | None:
        return HostSummary.of(self.spaces)

    @cached_property
    def staying(self) -> list[InstanceReport]:
        return [each for each in self.report.instances.values() if not each.leaving]

    @cached_property
    def models(self) -> frozenset[str]:
        return frozenset(each.model for each in self.staying)

    @cached_property
    def has_gpus(self) -> bool:
        return self.report.has_gpus

    @cached_property
    def most_free(self) -> int:
        return max((space.free for space in self.spaces), default=0)

    def without_devices(self, taken: Collection[int]) -> "Site":
        """The site as it would be if other programs filled these devices."""
        devices = (
            evolve(each, foreign_bytes=each.total_bytes) if each.index in taken else each
            for each in self.report.gpu_info
        )
        return evolve(self, report=evolve(self.report, gpu_info=tuple(devices))) if taken else self

    def only(self, devices: Collection[int]) -> "Site":
        """The site with all its other devices drained."""
        others = frozenset(each.index for each in self.report.gpu_info if each.index not in devices)
        return evolve(self, lent=self.lent | others) if devices else evolve(self, draining=True)

    def cannot_get(self, spec: ModelSpec) -> bool:
        return spec.source in self.report.unobtainable

    def mismatch(self, spec: ModelSpec) -> str | None:
        """Why this worker cannot run the spec, or None if it can."""
        if spec.worker_id not in (None, self.id):
            return f"is not the worker_id {spec.worker_id!r}"
        for name, value in spec.labels.items():
            if self.report.labels.get(name) != value:
                return f"lacks the label {name} = {value!r}"
        if spec.runtime and spec.runtime not in self.report.runtimes:
            return f"has no runtime {spec.runtime!r}"
        return None


@frozen
class Survey:
    """What the workers have found out about a model's files."""

    facts: ModelFacts = ModelFacts()
    holders: frozenset[str] = frozenset()
    """The workers that have its `model_path`."""
    problem: str | None = None
    """Why no worker could read the files."""
    may_pass: bool = False
    """The problem says nothing about the model, as when the Hub does not answer."""

    @property
    def warnings(self) -> tuple[str, ...]:
        return (self.problem,) if self.problem else self.facts.advice


class Rank(NamedTuple):
    """Less is better, and earlier fields weigh more."""

    lacks_engine: bool
    cannot_get_weights: bool
    squeeze: int
    strands: bool
    must_evict: bool
    must_unload: bool
    replicas: int
    devices: int
    heat: float
    fetch_minutes: int
    instances: int
    taken: int
    lacks_weights: bool
    utilization: int

    def lost_to(self, winner: "Rank") -> str:
        reasons = (
            (self.lacks_engine > winner.lacks_engine, "does not have the engine installed"),
            (self.cannot_get_weights > winner.cannot_get_weights, "has failed to get the weights"),
            (self.squeeze > winner.squeeze, "would leave the model less memory than it can use"),
            (self.strands > winner.strands, "would have no room left for another of its models"),
            (self.must_evict > winner.must_evict, "would have to put another model to sleep"),
            (self.must_unload > winner.must_unload, "has no room for another sleeper"),
            (self.replicas > winner.replicas, "already holds a replica"),
            (self.devices > winner.devices, "would need more GPUs"),
            (self.heat > winner.heat, "has busier models"),
            (self.fetch_minutes > winner.fetch_minutes, f"would need {self.fetch_minutes} min to get the weights"),
            (self.instances > winner.instances, "holds more instances"),
            (self.taken > winner.taken, "has less free memory"),
            (self.lacks_weights > winner.lacks_weights, "would have to download the weights"),
            (self.utilization > winner.utilization, "is more heavily used"),
        )
        return next((reason for applies, reason in reasons if applies), "is as good, but comes later")


class Offer(NamedTuple):
    site: Site
    fit: Fit
    rank: Rank
    spaces: Sequence[DeviceSpace]
    others: tuple["Offer", ...] = ()
    """For a model that spans hosts: those of the ranks after 0."""

    def __str__(self) -> str:
        devices = self.fit.devices
        own = f"{self.site.id} {label(devices)}" if devices else self.site.id
        return " and ".join([own, *map(str, self.others)])

    @property
    def allocation(self) -> Allocation:
        """All members get the smallest share that any of them has."""
        own = self.fit.allocation
        least = min((own, *(each.fit.allocation for each in self.others)), key=lambda each: each.fraction)
        return own if least is own else evolve(least, devices=own.devices)


@frozen
class Placement:
    offers: list[Offer] = field(factory=list)
    """The best first."""
    refusals: dict[str, PoolError] = field(factory=dict)
    """The errors of the workers that the model may use, but does not fit on."""
    passed_over: dict[str, str] = field(factory=dict)

    @property
    def best(self) -> Offer | None:
        return self.offers[0] if self.offers else None

    def why_none(self, spec: ModelSpec) -> PoolError:
        if short := [worker for worker, reason in self.passed_over.items() if reason == _TOO_FEW]:
            rest = Placement(
                refusals=self.refusals,
                passed_over={key: why for key, why in self.passed_over.items() if key not in short},
            )
            why = (
                f" {rest.why_none(spec).message}"
                if rest.refusals
                else "".join(f" {key} {why}." for key, why in list(rest.passed_over.items())[:3])
            )
            message = (
                f"{spec.alias!r} needs {spec.hosts} hosts with equal GPUs, and has room on {', '.join(short[:8])}."
            )
            return PoolError(Code.MODEL_NOT_READY, message + why)
        if self.refusals:
            # An error about a taken or small GPU is more useful than one about a GPU that does not exist.
            error = min(self.refusals.values(), key=lambda error: error.code is Code.INVALID_REQUEST)
            more = " It fits on no other worker either." if len(self.refusals) > 1 else ""
            return PoolError(error.code, error.message + more, param=error.param)
        reasons = [f"{worker} {reason}" for worker, reason in list(self.passed_over.items())[:3]]
        why = "; ".join(reasons) + ("; ..." if len(self.passed_over) > 3 else "") or "none has joined the pool"
        return PoolError(Code.MODEL_NOT_READY, f"No worker can take {spec.alias!r}: {why}.")

    def verdicts(self, spec: ModelSpec) -> Iterator[Verdict]:
        if best := self.best:
            for part in (best, *best.others):
                for space in part.spaces:
                    reason = part.fit.verdict(space, spec)
                    yield Verdict(worker_id=part.site.id, device=label([space.device.index]), reason=reason)
            for offer in self.offers[1:]:
                device = label(offer.fit.devices)
                yield Verdict(worker_id=offer.site.id, device=device, reason=offer.rank.lost_to(best.rank))
        for worker, reason in (
            {each: error.message for each, error in self.refusals.items()} | self.passed_over
        ).items():
            yield Verdict(worker_id=worker, reason=reason)


def place(
    spec: ModelSpec,
    survey: Survey,
    sites: Collection[Site],
    without: Collection[str] = (),
    outgoing: Collection[str] = (),
    *,
    only_best: bool = False,
) -> Placement:
    """`without` names instances to treat as gone, and `outgoing` those being replaced and still hold memory.

    With `only_best`, the workers that cannot win are left out, which in a large pool is most of the work.
    """
    placement, fitter = Placement(), Fitter(spec, survey.facts)
    pool_has_gpus = any(site.has_gpus for site in sites)
    candidates = []
    only_best = only_best and spec.hosts == 1
    for site in sites:
        unable = site.why_drained(spec.gpu_id or (() if site.spaces else site.lent)) or site.closed
        if site.lent and not (site.draining or site.closed or needs_device(spec, survey.facts)):
            unable = None
        if reason := _why_unsuitable(site, spec, survey, pool_has_gpus) or unable:
            placement.passed_over[site.id] = reason
        elif only_best and (bound := _rank_at_best(site, fitter, without)):
            candidates.append((bound, site.id, site))
        else:
            try:
                placement.offers.append(_offer(site, fitter, without, outgoing))
            except PoolError as error:
                lent = f" {site.id} {site.why_drained(site.lent)}." if site.lent else ""
                placement.refusals[site.id] = PoolError(error.code, error.message + lent, param=error.param)
                if faults := " ".join(site.report.gpu_faults.values()):
                    message = f"{spec.alias!r} has no place on {site.id}, where a GPU is out of service. {faults}"
                    placement.refusals[site.id] = PoolError(Code.MODEL_NOT_READY, message + lent)
    placement.offers.sort(key=_sort_key)
    heapify(candidates)
    while candidates and not (placement.best and _sort_key(placement.best) < candidates[0][:2]):
        insort(placement.offers, _offer(heappop(candidates)[2], fitter, without, outgoing), key=_sort_key)
    return placement if spec.hosts == 1 else _as_group(placement, spec.hosts)


def _as_group(placement: Placement, hosts: int) -> Placement:
    """The best hosts that offer the same number of equal GPUs, as one offer."""
    alike: dict[object, list[Offer]] = {}
    for offer in placement.offers:
        device = offer.fit.sizer and offer.fit.sizer.device
        kind = len(offer.fit.devices), device and (device.kind, device.kind is DeviceKind.CPU or device.total_bytes)
        if len(chosen := alike.setdefault(kind, [])) + 1 == hosts:
            first, *others = members = sorted([*chosen, offer], key=lambda each: each.site.id)
            rank = Rank(*map(max, zip(*(each.rank for each in members), strict=True)))
            rest = {
                each.site.id: each.rank.lost_to(rank)
                for each in placement.offers
                if not any(each is one for one in members)
            }
            group = first._replace(rank=rank, others=tuple(others))
            return Placement([group], placement.refusals, rest | placement.passed_over)
        chosen.append(offer)
    return Placement(
        [], placement.refusals, {each.site.id: _TOO_FEW for each in placement.offers} | placement.passed_over
    )


def never_fits(spec: ModelSpec, survey: Survey, sites: Collection[Site]) -> PoolError | None:
    """Why the model would fit on none of its workers, even if they were empty."""
    refusals, fitter = {}, Fitter(spec, survey.facts)
    pool_has_gpus = any(site.has_gpus for site in sites)
    reasons = {site.id: _why_unsuitable(site, spec, survey, pool_has_gpus) for site in sites}
    suitable = [site for site in sites if not reasons[site.id]]
    if len(suitable) < spec.hosts and (exposed := [each for each, why in reasons.items() if why == _EXPOSED]):
        message = f"{spec.alias!r} needs {spec.hosts} hosts, but {exposed[0]} {_EXPOSED}."
        return PoolError(Code.INVALID_REQUEST, message, param="hosts")
    for site in suitable:
        if not site.report.gpu_info or site.report.gpu_faults:
            return None
        try:
            fitter.fit(site.emptied().spaces, site.id)
        except PoolError as error:
            refusals[site.id] = error
        else:
            return None
    if not refusals:
        return None
    refusal = Placement(refusals=refusals).why_none(spec)
    advice = _hosts_needed(spec, survey, [site.emptied() for site in sites if site.id in refusals])
    return PoolError(refusal.code, refusal.message + advice, param=refusal.param)


def _hosts_needed(spec: ModelSpec, survey: Survey, sites: Sequence[Site]) -> str:
    largest = max(sites, key=lambda site: sum(each.total_bytes for each in site.report.gpu_info))
    for hosts in range(spec.hosts + 1, MAX_HOSTS + 1) if survey.facts.weights_bytes else ():
        with suppress(FieldError, PoolError):
            Fitter(evolve(spec, hosts=hosts, worker_id=None), survey.facts).fit(largest.spaces, largest.id)
            return f" It would fit over {hosts} hosts like {largest.id}: set hosts = {hosts}."
    return ""


def _why_unsuitable(site: Site, spec: ModelSpec, survey: Survey, pool_has_gpus: bool) -> str | None:
    if reason := site.mismatch(spec):
        return reason
    asked_for = spec.worker_id or spec.labels
    if pool_has_gpus and not site.has_gpus and not asked_for and needs_device(spec, survey.facts):
        return "has no GPU, so it takes only models that name it by worker_id or labels"
    if survey.holders and site.id not in survey.holders:
        return f"does not have {spec.model_path}"
    return _EXPOSED if spec.hosts > 1 and site.report.is_exposed else None


def _offer(site: Site, fitter: Fitter, without: Collection[str], outgoing: Collection[str]) -> Offer:
    spec = fitter.spec
    staying = [each for each in site.staying if each.id not in without] if without else site.staying
    spaces = site.spaces if len(staying) == len(site.staying) else site.spaces_without(without)
    if replicas := [each for each in staying if each.model == spec.alias]:
        spaces = [space.beside(spec.alias) for space in spaces]
    found = fitter.fit(spaces, site.id)
    rank = _rank(site, found, fitter.facts, len([each for each in replicas if each.id not in outgoing]), len(staying))
    return Offer(site, found, rank, spaces)


def _rank_at_best(site: Site, fitter: Fitter, without: Collection[str]) -> Rank | None:
    if site.outline is None or fitter.spec.alias in site.models:
        return None
    if without and any(each.id in without for each in site.staying):
        return None
    found = fitter.at_best(site.outline)
    return found and _rank(site, found, fitter.facts, 0, len(site.staying))


def _rank(site: Site, found: Fit, facts: ModelFacts, replicas: int, instances: int) -> Rank:
    report, spec, crowding = site.report, found.spec, found.crowding
    rules, lacks_weights = spec.rules, spec.hub_id not in report.cached_models and spec.is_from_hub
    return Rank(
        lacks_engine=rules.needs_installing and spec.engine not in report.engines and spec.runtime is None,
        cannot_get_weights=site.cannot_get(spec),
        squeeze=found.squeeze.value,
        strands=crowding.strands,
        must_evict=crowding.must_evict,
        must_unload=crowding.must_unload,
        replicas=replicas,
        devices=len(found.devices),
        heat=crowding.heat,
        fetch_minutes=round((facts.weights_bytes or 0) / _FETCHED_BYTES_A_MINUTE) if lacks_weights else 0,
        instances=instances,
        taken=crowding.taken,
        lacks_weights=lacks_weights,
        utilization=crowding.utilization,
    )


def _sort_key(offer: Offer) -> tuple[Rank, str]:
    return offer.rank, offer.site.id


def most_free(sites: Iterable[Site]) -> int:
    return max((site.most_free for site in sites), default=0)
