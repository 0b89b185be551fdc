"""A host's metrics: its devices, its instances and their transitions, and the engines' own metrics."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from attrs import define, field

from poold.domain.errors import Code, PoolError
from poold.domain.events import EventKind, PoolEvent
from poold.domain.gpus import HOST_RAM
from poold.domain.models.level import Level
from poold.models.instance import InstanceReport, Status
from poold.telemetry.metrics import Family, Histogram, Labels, counter, gauge, histogram, merge
from poold.util.tasks import within
from poold.worker.drivers.engine import driver_of
from poold.worker.instance.instance import Instance
from poold.worker.worker import Worker

_ENGINE_TIMEOUT_S = 3
_STATES = ("starting", *(level.name.lower() for level in Level), "stopping", "error")
_FAILURES = (EventKind.CRASHED, EventKind.CRASH_LOOP, EventKind.START_FAILED)


@define
class _Transitions:
    wakes: dict[int, Histogram] = field(factory=lambda: {level: Histogram() for level in Level if level})
    """By the level that the instance woke from. A start counts as a wake from UNLOADED."""
    evictions: int = 0
    restarts: int = 0
    failures: int = 0


class WorkerMetrics:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._by_model: dict[str, _Transitions] = {}
        self._roster = -1
        worker.events.listeners.append(self._count)

    def families(self) -> Iterator[Family]:
        yield from self._devices()
        yield from self._instances()
        yield from self._transitions()

    async def of_engine(self, name: str) -> str:
        """One engine's metrics page, unchanged."""
        page = await self._page_of(self._worker.supervisor.find(name))
        if page is None:
            raise PoolError(Code.MODEL_NOT_READY, f"{name!r} has no engine that gives metrics. Wake it first.")
        return page

    async def of_engines(self) -> bytes:
        """The metrics of all engines that answer, as one page."""
        instances, worker = list(self._worker.supervisor.instances.values()), self._worker.config.node.id
        pages = await asyncio.gather(*map(self._page_of, instances))
        labelled = [
            ({"worker": worker, "model": each.spec.alias, "instance_id": each.id}, page)
            for each, page in zip(instances, pages, strict=True)
            if page
        ]
        return await asyncio.to_thread(merge, labelled)

    def _count(self, event: PoolEvent) -> None:
        counted = self._present().get(event.model or "")
        if counted is None:
            return
        if event.kind in (EventKind.WOKE, EventKind.STARTED):
            counted.wakes[event.level or Level.UNLOADED].add(event.duration_s or 0)
        counted.evictions += event.kind == EventKind.EVICTED
        counted.restarts += event.kind == EventKind.CRASHED
        counted.failures += event.kind in _FAILURES

    def _present(self) -> dict[str, _Transitions]:
        """A model's counts begin at 0 when it comes to this host, and go when it leaves."""
        supervisor = self._worker.supervisor
        if self._roster != supervisor.scheduler.roster:
            self._roster = supervisor.scheduler.roster
            models = {each.spec.alias for each in supervisor.instances.values()}
            self._by_model = {model: self._by_model.get(model) or _Transitions() for model in sorted(models)}
        return self._by_model

    async def _page_of(self, instance: Instance) -> str | None:
        with suppress(TimeoutError):
            return await within(driver_of(instance).metrics_page(), _ENGINE_TIMEOUT_S)
        return None

    def _devices(self) -> Iterator[Family]:
        held: Counter[tuple[int, bool]] = Counter()
        for occupant in self._worker.supervisor.scheduler.ledger():
            for index, size in occupant.held.items():
                held[index, occupant.level is Level.ACTIVE] += size
        capacity: dict[Labels, float] = {}
        used: dict[Labels, float] = {}
        busy: dict[Labels, float] = {}
        for index, device in self._worker.monitor.devices.items():
            gpu = self._worker.config.node.id, "ram" if index == HOST_RAM else str(index)
            capacity[gpu], busy[gpu] = device.total_bytes, device.utilization / 100
            used[*gpu, "awake"], used[*gpu, "asleep"] = held[index, True], held[index, False]
            used[*gpu, "foreign"] = device.foreign_bytes
        labels = ("worker", "gpu")
        yield gauge("poold_gpu_memory_capacity_bytes", "A device's memory.", labels, capacity)
        yield gauge("poold_gpu_memory_used_bytes", "A device's memory, by what holds it.", (*labels, "use"), used)
        yield gauge("poold_gpu_utilization_ratio", "How busy a device is, from 0 to 1.", labels, busy)
        monitor, host = self._worker.monitor, self._worker.config.node.id
        gpus = (monitor.devices.keys() | monitor.out_of_service.keys()) - {HOST_RAM}
        out: dict[Labels, float] = {(host, str(index)): index in monitor.out_of_service for index in sorted(gpus)}
        yield gauge("poold_gpu_out_of_service", "1 for a GPU that is lost, faulty or unusable.", labels, out)
        standbys: dict[Labels, float] = {
            (self._worker.config.node.id,): self._worker.supervisor.scheduler.standby_bytes
        }
        yield gauge("poold_standby_memory_bytes", "The RAM of a host's standbys.", ("worker",), standbys)

    def _instances(self) -> Iterator[Family]:
        states: Counter[Labels] = Counter()
        running: Counter[Labels] = Counter()
        queued: Counter[Labels] = Counter()
        paused: Counter[Labels] = Counter()
        for report in self._worker.supervisor.reports().values():
            model = report.worker_id, report.model
            for state in _STATES:
                states[*model, state] += state == _state_of(report)
            running[model] += report.inflight_requests
            queued[model] += report.queued_requests
            paused[model] += report.paused_requests
        labels = ("worker", "model")
        yield gauge("poold_instances", "Instances in each state.", (*labels, "state"), states)
        yield gauge("poold_running_requests", "Requests that hold a slot of an engine.", labels, running)
        yield gauge("poold_queued_requests", "Requests that wait for a wake or a slot.", labels, queued)
        yield gauge("poold_paused_requests", "Requests that a sleeping engine keeps for its wake.", labels, paused)

    def _transitions(self) -> Iterator[Family]:
        labels, worker = ("worker", "model"), self._worker.config.node.id
        counts: dict[Labels, _Transitions] = {(worker, model): each for model, each in self._present().items()}
        yield histogram(
            "poold_wake_duration_seconds",
            "Time to wake from a sleep level. Level 3 is a start.",
            (*labels, "level"),
            {(*model, f"{level:d}"): times for model, each in counts.items() for level, times in each.wakes.items()},
        )
        for name, help, part in (
            ("poold_evictions_total", "Times that an instance gave way to another.", "evictions"),
            ("poold_engine_restarts_total", "Times that a failed engine was started again.", "restarts"),
            ("poold_engine_failures_total", "Times that an engine died, hung or did not start.", "failures"),
        ):
            yield counter(name, help, labels, {model: getattr(each, part) for model, each in counts.items()})


def _state_of(report: InstanceReport) -> str:
    if report.leaving:
        return "stopping"
    return (report.level_name if report.status is Status.RUNNING else report.status).lower()
