"""A `Driver` whose engine only takes time, and never fails."""

import asyncio
from collections.abc import Callable

from attrs import evolve

from poold.domain.failures import EngineFailure
from poold.domain.inference import Answer, Call, Sink
from poold.domain.models.level import Level
from poold.engines.control import Probe
from poold.launchers.base import Handle
from poold.models.instance import Assignment
from poold.net.address import Address
from poold.simulation.loop import INSTANT_S
from poold.simulation.outcome import Run
from poold.simulation.scenario import Scenario
from poold.weights.source import Progress
from poold.worker.instance.driver import Slept, Spawned, Started
from poold.worker.instance.record import InstanceRecord

_PROBE = Probe(path="", text="sound")

Moves = dict["SimulatedEngine", str]
"""The engines of a host that are in a start, a sleep or a wake."""
_READ_AT_ONCE_S = 1
_VLLM = "0.36.0"
_CACHED_FOR_S = 60


class SimulatedEngine:
    exited = False

    def __init__(self, record: InstanceRecord, scenario: Scenario, run: Run, moves: Moves, disk: asyncio.Lock) -> None:
        self.measured: dict[int, int] = {}
        self.devices = set(record.assignment.allocation.devices)
        self._is_remote = record.assignment.spec.rules.is_remote
        self.can_sleep = self.can_pause = record.assignment.spec.rules.sleeps(record.assignment.spec)
        self._record = record
        self._timings = scenario.timings_of(record.assignment.spec.alias)
        self._prefetches = scenario.prefetches
        self._prefetch: asyncio.Task[None] | None = None
        self._prefetched_s = 0.0
        self._run = run
        self._moves = moves
        self._disk = disk
        self._now = asyncio.get_running_loop().time
        self._awake = asyncio.Event()
        self._slept_at = self._slept_s = 0.0
        self._has_pinned = False

    async def prepare(self, progress: Progress) -> Assignment | None:
        """The first start has measured the cache. Only that fact matters here, and not the size."""
        held = self._record.assignment
        return evolve(held, allocation=evolve(held.allocation, cache_bytes=1)) if self._record.has_run else None

    async def launch(self, spawned: Spawned, is_waited_for: Callable[[], bool]) -> Started:
        if not self._is_remote:
            self._run.starts.append(self._now())
            await spawned(Handle(pid=1, started=0, boot_id=""), Address(port=1))
            await self._move("start", self._timings.start_s, self._timings.read_s)
            self._has_pinned = False
        self._awake.set()
        return Started(_VLLM, _PROBE)

    async def sleep(self, level: Level) -> Slept:
        self._awake.clear()
        self._slept_at = self._now()
        timings, pins = self._timings, level is Level.SLEEP_1
        more_s = -timings.copy_s if not pins else 0 if self._has_pinned else timings.pin_s
        await self._move("sleep", timings.sleep_s + more_s)
        self._has_pinned |= pins
        return Slept({}, self._record.assignment.facts.weights_bytes if pins else None)

    def prefetch(self) -> None:
        if self._prefetches and (self._prefetch is None or self._prefetch.done()):
            self._prefetch = asyncio.create_task(self._read_ahead())

    async def _read_ahead(self) -> None:
        """Without a size, all by which level 2 is slower than level 1 counts as the reading of the disk."""
        timings = self._timings
        while (left_s := (timings.read_s or timings.wake2_s - timings.wake1_s) - self._prefetched_s) > INSTANT_S:
            async with self._disk:
                await asyncio.sleep(took_s := min(left_s, _READ_AT_ONCE_S))
            self._prefetched_s += took_s
        await asyncio.sleep(_CACHED_FOR_S)
        self._prefetched_s = 0

    async def wake(self, level: Level) -> None:
        saved_s, self._prefetched_s = self._prefetched_s, 0
        if self._prefetch:
            self._prefetch.cancel()
        self._run.wakes.append(self._now())
        timings = self._timings
        if level is Level.SLEEP_1:
            await self._move("wake", timings.wake1_s)
        else:
            # Weights that have been read ahead must still be copied to the GPU.
            takes_s = max(timings.wake2_s - saved_s, min(timings.wake1_s, timings.wake2_s))
            await self._move("wake", takes_s, max(timings.read_s - saved_s, 0))
        self._slept_s += self._now() - self._slept_at
        self._awake.set()

    async def terminate(self, failure: EngineFailure | None) -> EngineFailure | None:
        await asyncio.sleep(0 if self._is_remote else self._timings.stop_s)
        return failure

    async def relay(self, call: Call, sink: Sink) -> Answer:
        """The body holds the seconds that the request takes. They do not pass while the engine sleeps."""
        due = self._now() - self._slept_s + float(call.body)
        while (left_s := due + self._slept_s - self._now()) > INSTANT_S:
            await asyncio.sleep(left_s)
            await self._awake.wait()
        return Answer(200, b"", None, self._now())

    async def _move(self, move: str, takes_s: float, read_s: float = 0) -> None:
        # vLLM fails a sleep during which the GPU's free memory has shrunk.
        for other, doing in self._moves.items():
            if (move == "sleep") != (doing == "sleep") and self.devices & other.devices:
                self._run.faults.append(f"a {move} of {self._record.assignment.spec.alias} overlapped a {doing}")
        self._moves[self] = move
        try:
            await asyncio.sleep(takes_s - read_s)
            # Engines that read at the same time take turns, and so share the disk.
            while read_s > 0:
                async with self._disk:
                    await asyncio.sleep(min(read_s, _READ_AT_ONCE_S))
                read_s -= _READ_AT_ONCE_S
        finally:
            del self._moves[self]

    async def record_probe(self) -> Probe:
        return _PROBE

    def watch(self, on_exit: Callable[[], None]) -> None: ...

    def give_up_port(self) -> None: ...

    async def change_adapter(self, name: str, source: str | None) -> None: ...

    async def _do_nothing(self) -> None: ...

    save = forget = files_appeared = check_health = check_progress = _do_nothing
