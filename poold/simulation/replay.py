"""Makes a scenario of what a real pool has recorded, and varies it."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import median

from attrs import evolve, fields, frozen

from poold.config.schema import Config
from poold.domain import codec
from poold.domain.errors import Code, invalid
from poold.domain.events import EventKind, PoolEvent
from poold.domain.gpus import DeviceKind
from poold.domain.models.level import Level
from poold.models.host import HostReport, SpareRoom
from poold.models.spec import ModelSpec
from poold.simulation.outcome import REFUSED, Run
from poold.simulation.scenario import Arrival, Scenario, Timings
from poold.util.units import GIB
from poold.wire.history.report import Tuning
from poold.wire.history.requests import PastRequest, WaitCause
from poold.wire.messages import ModelView, WorkerView

_NO_ROOM = (Code.WORKER_BUSY, Code.MODEL_NOT_READY, Code.RESOURCE_INSUFFICIENT)
_FURTHEST_COPY_S = 30
_MOST_REQUESTS = 5_000_000


@frozen(kw_only=True)
class Recording:
    requests: Sequence[PastRequest]
    models: Sequence[ModelView]
    workers: Sequence[WorkerView]
    events: Sequence[PoolEvent]
    tuning: Tuning


@frozen
class Replay:
    scenario: Scenario
    real: Run
    """What the same arrivals really met."""
    notes: list[str]


def replay_of(recording: Recording, assumed: Timings, share: float) -> Replay:
    """`assumed` and `share` stand in for what has never been measured."""
    notes: list[str] = []
    hosts = [_host_of(each) for each in recording.workers if each.status != "INACTIVE"]
    models: dict[str, ModelSpec] = {}
    for view in sorted(recording.models, key=lambda each: each.created_at):
        if view.hosts == 1:
            spec = _measured(view, hosts, share, notes)
            models |= dict.fromkeys((spec.alias, *spec.loras), spec)
    asked = [each for each in recording.requests if each.worker_id or each.error in _NO_ROOM]
    if lines := sum(each.is_background for each in asked):
        notes.append(f"{lines:,} background requests are left out, since they take only what clients leave.")
    asked = sorted((each for each in asked if each.model and not each.is_background), key=_began)
    if gone := sorted({each.model or "" for each in asked} - models.keys()):
        notes.append(f"Left out, as they are deleted or span hosts: {', '.join(gone)}.")
    if not (requests := [each for each in asked if each.model in models]) or not hosts:
        raise invalid("The pool has no host, or no client's request in that time. Try an earlier --since.")
    scenario = Scenario(
        arrivals=list(_arrivals(requests)),
        models=models,
        config=codec.read(recording.tuning.settings, Config),
        timings=(overall := _timings(recording.events, assumed)),
        prefetches=False,
        hosts=hosts,
        measured={
            alias: _timings((each for each in recording.events if each.model == alias), overall) for alias in models
        },
        first_levels={models[each.model or ""].alias: _level_met(each) for each in reversed(requests)},
    )
    waits = [REFUSED if each.error in _NO_ROOM else each.queue_s + each.wake_s + each.pause_s for each in requests]
    return Replay(scenario, Run(waits), notes)


def with_hosts(scenario: Scenario, added: int, without: Sequence[str]) -> Scenario:
    """A new host is like the one with the most memory. A negative number removes the last hosts."""
    if unknown := set(without) - {each.worker_id for each in scenario.hosts}:
        raise invalid(f"The pool has no host {min(unknown)!r}.")
    largest = max(scenario.hosts, key=lambda host: sum(each.total_bytes for each in host.gpu_info))
    hosts = [each for each in scenario.hosts if each.worker_id not in without]
    hosts += [evolve(largest, worker_id=f"{largest.worker_id}+{number + 1}") for number in range(added)]
    if not (hosts := hosts[:added] if added < 0 else hosts):
        raise invalid("That leaves no host.")
    left = {each.worker_id for each in hosts}
    models = {
        name: spec if spec.worker_id in (None, *left) else evolve(spec, worker_id=None, gpu_id=None)
        for name, spec in scenario.models.items()
    }
    return evolve(scenario, hosts=hosts, models=models)


def with_traffic(scenario: Scenario, factor: float, seed: int) -> Scenario:
    """A further request comes soon after the one that it copies, so that the busy hours stay where they were."""
    if factor * len(scenario.arrivals) > _MOST_REQUESTS:
        raise invalid(f"That makes more than {_MOST_REQUESTS:,} requests. Lower --rate-scale, or shorten the time.")
    chance, arrivals = random.Random(seed), []
    reach_s = min(_FURTHEST_COPY_S, scenario.arrivals[-1].at / 10)
    for each in scenario.arrivals:
        for copy in range(int(factor + chance.random())):
            arrivals.append(each._replace(at=each.at + chance.uniform(0, reach_s)) if copy else each)
    return evolve(scenario, arrivals=sorted(arrivals, key=lambda each: each.at) or scenario.arrivals[:1])


def with_model_like(scenario: Scenario, like: str) -> Scenario:
    """The new model has the other's size and times, and its requests at other moments."""
    if like not in scenario.models:
        raise invalid(f"The pool has no model {like!r}.")
    original, length_s = scenario.models[like], scenario.arrivals[-1].at or 1
    alias = f"{original.alias}+{len(scenario.models)}"
    spec = evolve(original, alias=alias, aliases=(), loras={}, worker_id=None, gpu_id=None)
    own = (each for each in scenario.arrivals if scenario.models[each.model] is original)
    copies = [each._replace(model=alias, at=(each.at + length_s / 3) % length_s) for each in own]
    return evolve(
        scenario,
        models=scenario.models | {alias: spec},
        measured=scenario.measured | {alias: scenario.timings_of(original.alias)},
        arrivals=sorted([*scenario.arrivals, *copies], key=lambda each: each.at),
    )


def _host_of(worker: WorkerView) -> HostReport:
    devices = (evolve(each, kind=DeviceKind.SIMULATED) if each.index >= 0 else each for each in worker.gpu_info)
    ram = worker.sleep_ram_bytes
    return HostReport(
        worker_id=worker.worker_id,
        gpu_info=tuple(devices),
        labels=worker.labels,
        reserve_bytes=worker.reserve_bytes,
        spare_room=None if ram is None else SpareRoom(ram_bytes=ram, disk_bytes=0),
    )


def _measured(view: ModelView, hosts: Sequence[HostReport], share: float, notes: list[str]) -> ModelSpec:
    """The spec with the memory that its instances have, since a simulated host has no files to size it from."""
    given = {each.name: getattr(view, each.name) for each in fields(ModelSpec)}
    given.update(worker_id=view.pinned_worker_id, runtime=None)
    spec = ModelSpec(**given)
    if spec.rules.is_remote or spec.gpu_memory_utilization or spec.memory_gib is not None:
        return spec
    sizes = {(host.worker_id, each.index): each.total_bytes for host in hosts for each in host.gpu_info}
    for instance in view.instances:
        devices, fraction = instance.allocation.devices, instance.allocation.fraction
        if not devices:
            return spec
        if (instance.worker_id, devices[0]) in sizes:
            # Rounded down, so that what fits in the real pool fits here.
            memory_gib = int(100 * fraction * sizes[instance.worker_id, devices[0]] / GIB) / 100
            ranks = len(devices) // spec.tensor_groups if len(devices) > 1 else spec.tensor_parallel_size
            return evolve(spec, memory_gib=max(memory_gib, 0.01), kv_cache_tokens=None, tensor_parallel_size=ranks)
    notes.append(f"{spec.alias} has no instance to take its size from, so it counts as {share:.0%} of a GPU (--share).")
    return evolve(spec, gpu_memory_utilization=share, kv_cache_tokens=None)


def _began(request: PastRequest) -> float:
    return request.ended - request.duration_s


def _arrivals(requests: Sequence[PastRequest]) -> Iterator[Arrival]:
    """A request that was never served would have taken as long as is usual for its model."""
    served = defaultdict(list)
    for each in requests:
        if takes_s := each.first_token_s + each.generation_s:
            served[each.model].append(takes_s)
    usual = {model: median(times) for model, times in served.items()}
    for each in requests:
        takes_s = each.first_token_s + each.generation_s
        at = _began(each) - _began(requests[0])
        yield Arrival(at, each.model or "", takes_s or usual.get(each.model), each.key or "")


def _level_met(request: PastRequest) -> Level:
    return Level.UNLOADED if request.cause == WaitCause.START else Level.SLEEP_1 if request.wake_s else Level.ACTIVE


def _timings(events: Iterable[PoolEvent], others: Timings) -> Timings:
    taken = defaultdict(list)
    for event in events:
        if event.duration_s is not None and (step := _step_of(event)):
            taken[step].append(event.duration_s)
    return evolve(others, **{step: median(times) for step, times in taken.items()})


def _step_of(event: PoolEvent) -> str | None:
    if event.kind == EventKind.WOKE:
        return "wake1_s" if event.level == Level.SLEEP_1 else "wake2_s"
    if event.kind in (EventKind.SLEPT, EventKind.EVICTED, EventKind.UNLOADED):
        return "sleep_s" if event.level in (Level.SLEEP_1, Level.SLEEP_2) else "stop_s"
    return "start_s" if event.kind == EventKind.STARTED else None
