"""The `Driver` of a real engine. It joins an `Engine` to a `Launcher`, and knows the details of neither."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import cast

from attrs import evolve

from poold.domain.errors import PoolError
from poold.domain.failures import EngineFailure, Retry
from poold.domain.gpus import Vendor
from poold.domain.inference import Answer, Call, NotDelivered, Sink
from poold.domain.models.facts import ModelFacts
from poold.domain.models.level import Level
from poold.engines.client import ErrorStatus
from poold.engines.control import AdapterControl, Control, PauseControl, Probe, SleepControl
from poold.launchers.base import RunningEngine
from poold.launchers.sockets import remove_socket
from poold.launchers.standby import Standby
from poold.models.instance import Assignment
from poold.net.address import Address
from poold.util.tasks import within
from poold.util.threads import in_own_thread
from poold.weights.arrival import has_local_files
from poold.weights.source import Progress
from poold.worker.drivers.connection import EngineConnection
from poold.worker.drivers.context import DriverContext
from poold.worker.drivers.diagnosis import Diagnosis
from poold.worker.drivers.memory import MemoryWatch
from poold.worker.drivers.prefetch import Prefetch
from poold.worker.drivers.spawner import Spawner, check_meeting_place, run_stop_command
from poold.worker.instance import health
from poold.worker.instance.driver import (
    EngineExited,
    ForkFailed,
    NotRecorded,
    ReloadFailed,
    Slept,
    Spawned,
    Started,
    WrongAnswer,
)
from poold.worker.instance.instance import Instance
from poold.worker.instance.record import InstanceRecord
from poold.worker.instance.record_file import RecordFile

_PATH_CHECK_EVERY_S = 1
# Fetching starts a child process or two before it can report progress.
_SHORTEST_STALL_S = 20
_ROCM_FREES_WITHIN_S = 6
_SLOWEST_DISK_BYTES_PER_S = 50e6


class EngineDriver:
    def __init__(self, record: InstanceRecord, context: DriverContext, running: RunningEngine | None = None) -> None:
        """`running` is an engine that has been adopted."""
        self._on_exit: Callable[[], None] = lambda: None
        self.log = context.log_of(record.assignment)
        self.file = RecordFile(context.records / self.log.path.with_suffix(".json").name, context.files)
        self.memory = MemoryWatch(record, context)
        self._record = record
        self._context = context
        self._engine = context.catalog.engine_for(record.assignment.spec)
        self.spawner = Spawner(record, context, self._engine, self.log)
        self._diagnosis = Diagnosis(record, self._engine, self.memory)
        self._prefetch = Prefetch(context.catalog.environ)
        self._running: RunningEngine | None = None
        self._connection: EngineConnection | None = None
        if running:
            self._attach(running, record.engine.address)

    @property
    def can_sleep(self) -> bool:
        return self._engine.sleeps(self._record.assignment.spec)

    @property
    def can_pause(self) -> bool:
        return self._engine.can_pause(self._record.engine.version)

    @property
    def exited(self) -> bool:
        return self._running is not None and self._running.exited

    @property
    def session(self) -> int | None:
        return self._running.session if self._running else None

    @property
    def measured(self) -> dict[int, int]:
        return self._context.monitor.usage_of(self._running.session) if self._running else {}

    def watch(self, on_exit: Callable[[], None]) -> None:
        self._on_exit = on_exit

    async def save(self) -> None:
        await self.file.save(self._record)

    async def prepare(self, progress: Progress) -> Assignment:
        record = self._record
        self._check_recorded()
        if record.assignment.member and not self._context.config().node.insecure:
            await in_own_thread(check_meeting_place, record.assignment.member)
        # The standby's imports then run beside the download.
        await self.spawner.standby()
        known = record.assignment.facts
        facts = self._context.measurements.add_to(await self._fetch(progress), record.assignment.spec, known)
        await self.spawner.pull_image(progress)
        await self.spawner.wait_for_standby(progress)
        await self._context.monitor.refresh()
        try:
            sized = evolve(record.assignment, facts=facts, commit=record.assignment.commit or facts.commit)
            # The members of a group must all keep the share that the manager has chosen.
            sized = (
                self.spawner.with_meeting_port(sized)
                if sized.member
                else evolve(sized, allocation=self._context.resize(sized))
            )
        except PoolError as error:
            # If the files hold nothing new, the old share stays, and the scheduler waits for room for it.
            if (facts.weights_bytes, facts.context) != (known.weights_bytes, known.context):
                raise EngineFailure(error.message, Retry.NEVER, error.code) from None
        allocation = self._engine.corrected_allocation(sized.allocation, record.remedies_for(sized))
        # The size of the cache may be why the last start failed, so this one measures again.
        return evolve(sized, allocation=evolve(allocation, cache_bytes=None) if record.failures.last else allocation)

    async def files_appeared(self) -> None:
        await self._context.weights.until_offered(self._record.assignment.pinned_spec)
        while True:
            await asyncio.sleep(_PATH_CHECK_EVERY_S)
            if await in_own_thread(has_local_files, self._record.assignment.spec.files):
                return

    async def launch(self, spawned: Spawned, is_waited_for: Callable[[], bool]) -> Started:
        timeout_s = self._context.config().worker.start_timeout_s
        lacking = deque([""], maxlen=1)
        try:
            async with asyncio.timeout(timeout_s):
                running = self._running or await self._spawn(spawned)
                control = self._control()
                await health.until_healthy(running, self._record, control, lacking.append)
                probe = await (control.first_answer() if is_waited_for() else control.warm_up())
                version, assignment = await control.version(), self._record.assignment
                rank = (
                    assignment.facts.adapter_rank if self._engine.can_change_adapters(assignment.spec, version) else 0
                )
                started = Started(
                    version, probe, self.spawner.how, await control.context(), rank, await control.slots()
                )
        except TimeoutError:
            late = f"The engine was not ready within start_timeout_s ({timeout_s:g} s). {lacking[0]}"
            raise EngineFailure(late.strip(), Retry.NEVER) from None
        await running.note_ready()
        log = await asyncio.to_thread(self.log.since_launch)
        await self.memory.note_start(self._engine.memory_use(log, self._record.failures.remedies))
        await self._measure()
        return started

    async def record_probe(self) -> Probe | None:
        return await self._connected.warm_up()

    async def sleep(self, level: Level) -> Slept:
        control = self._sleep_control()
        await self._connected.let_aborts_finish()
        async with self._transition_deadline("fall asleep"):
            if self._record.sleep.paused and isinstance(control, PauseControl):
                await control.pause(level)
            else:
                await control.sleep(level)
        await self._measure()
        await self._wait_until_freed()
        await self.memory.note_sleep(self.measured)
        return Slept(self.measured, await self.ram_bytes() if level is Level.SLEEP_1 else None)

    async def ram_bytes(self) -> int | None:
        return await self._running.ram_bytes() if self._running else None

    def prefetch(self) -> None:
        self._prefetch.begin(self._record.assignment)

    async def wake(self, level: Level) -> None:
        self._prefetch.end()
        probe, control = self._record.engine.probe, self._sleep_control()
        async with self._transition_deadline("wake"):
            try:
                await control.wake(level)
            except ErrorStatus as error:
                if level is Level.SLEEP_2 and "out of memory" not in error.message:
                    raise ReloadFailed(error.message) from None
                raise
            check = health.catch_up if self._record.sleep.paused else health.answers_as_before
            if probe and not await check(control, probe):
                raise WrongAnswer(f"After waking from level {level.value}, the engine answered a probe wrongly.")
        await self._measure()

    async def change_adapter(self, name: str, source: str | None) -> None:
        control = self._control()
        assert isinstance(control, AdapterControl) and self._running
        async with self._transition_deadline(f"load the adapter {name!r}"):
            await self._connected.adapters.change(control, self._running, name, source)

    async def check_health(self) -> None:
        await health.check_health(self._control())

    async def check_progress(self) -> None:
        connection, timeout_s = self._connected, self._context.config().worker.hang_timeout_s
        with connection.noting_abort():
            if await health.check_progress(self._control(), self._record.engine.probe, connection.upstream, timeout_s):
                connection.note_abort()
        with suppress(TimeoutError):
            self.memory.note_preemptions(await within(self._control().preemptions(), health.HEALTH_TIMEOUT_S))

    async def terminate(self, failure: EngineFailure | None) -> EngineFailure | None:
        if (running := self._running) is None:
            if failure:
                # No engine has run that could have written the cause.
                cause = self._record.assignment.spec.hide_secrets(failure.message)
                await asyncio.to_thread(self.log.note_failure, cause)
            return failure
        connection = self._connected
        # An engine with an open request can hang on SIGTERM.
        connection.upstream.close()
        await self._context.sessions.close(connection.address)
        graceful = failure is None and self._record.engine.serving
        if graceful:
            await connection.let_aborts_finish()
        by_itself, timeout_s = running.exited, self._context.config().worker.stop_timeout_s
        text = await asyncio.to_thread(self.log.since_launch) if failure else ""
        await run_stop_command(self._record, self._context.catalog, self.log, timeout_s, running)
        await running.terminate(timeout_s if graceful else 0)
        self._running = self._connection = None
        connection.has_ended = True
        if connection.address.socket:
            await asyncio.to_thread(remove_socket, connection.address.socket)
        await self._context.monitor.refresh(running.session)
        if isinstance(failure, EngineExited) or (failure and by_itself):
            failure = await self._diagnosis.of_exit(
                f"The engine {running.ending if by_itself else 'stopped working'}", text
            )
        if (
            failure
            and running.handle.launcher == Standby.name
            and self._diagnosis.may_be_the_forks_fault(failure, text)
        ):
            self.spawner.distrust_standby(failure)
            return ForkFailed(failure.message)
        return failure

    def give_up_port(self) -> None:
        self.spawner.release_ports()

    async def forget(self) -> None:
        self.give_up_port()
        await self.file.remove()

    def unwatch(self) -> None:
        """Leave the engine to the next poold. The requests that it is running go on."""
        if self._running:
            self._running.unwatch()

    def detach(self) -> None:
        """Leave the engine running for the next poold, and end its requests."""
        self.unwatch()
        if self._connection:
            self._connection.upstream.close()

    def relay(self, call: Call, sink: Sink) -> Awaitable[Answer]:
        if self._connection is None:
            raise NotDelivered("The engine has exited.")
        return self._connection.relay(call, sink)

    async def estimate_tokens(self, ran_s: float) -> int | None:
        return await self._connection.rate.estimate(ran_s) if self._connection else None

    async def metrics_page(self) -> str | None:
        return await self._connection.metrics_page() if self._connection and self._record.engine.serving else None

    async def _fetch(self, progress: Progress) -> ModelFacts:
        spec = self._record.assignment.pinned_spec
        stall_s = max(self._context.config().worker.hang_timeout_s, _SHORTEST_STALL_S)
        stalled = f"Reading the files of {spec.source} made no progress for {stall_s:g} s"
        failure = EngineFailure(f"{stalled}; check the disk that holds them, or raise hang_timeout_s.", Retry.NEVER)
        supply = self._context.weights
        arriving = supply.for_a_spare if self._record.assignment.is_unasked_spare else supply.arriving
        async with arriving(spec, progress), _deadline(stall_s, failure) as timeout:

            def progressed(detail: str) -> None:
                if not timeout.expired():
                    timeout.reschedule(asyncio.get_running_loop().time() + stall_s)
                progress(detail)

            return await self._engine.fetch(spec, progressed)

    async def _spawn(self, spawned: Spawned) -> RunningEngine:
        running, address = await self.spawner.spawn()
        self._attach(running, address)
        await spawned(running.handle, address)
        self._check_recorded()
        running.release()
        return running

    def _check_recorded(self) -> None:
        if self.file.failure:
            raise NotRecorded(self.file.failure)

    def _attach(self, running: RunningEngine, address: Address) -> None:
        self._running = running
        self._connection = EngineConnection(self._record, self._context, self._engine, address)
        running.watch(lambda: self._on_exit())

    @property
    def _connected(self) -> EngineConnection:
        assert self._connection
        return self._connection

    def _control(self) -> Control:
        return self._connected.control()

    def _sleep_control(self) -> SleepControl:
        control = self._control()
        assert isinstance(control, SleepControl)
        return control

    async def _wait_until_freed(self) -> None:
        """ROCm can take seconds to show it, and a neighbour that woke meanwhile would run out of memory."""
        devices, awake = self._context.monitor.devices, self._record.sleep.awake_use
        deadline = time.monotonic() + _ROCM_FREES_WITHIN_S
        while time.monotonic() < deadline and any(
            devices[index].vendor is Vendor.AMD and size > awake.get(str(index), size * 2) / 2
            for index, size in self.measured.items()
        ):
            await asyncio.sleep(0.2)
            await self._measure()

    async def _measure(self) -> None:
        await self._context.monitor.refresh(self.session)

    def _transition_deadline(self, doing: str) -> AbstractAsyncContextManager[object]:
        moving_s = (self._record.assignment.facts.weights_bytes or 0) / _SLOWEST_DISK_BYTES_PER_S
        timeout_s = self._context.config().worker.hang_timeout_s + moving_s
        return _deadline(timeout_s, EngineFailure(f"The engine hung: it did not {doing} within {timeout_s:.0f} s."))


@asynccontextmanager
async def _deadline(timeout_s: float, failure: EngineFailure) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(timeout_s) as timeout:
            yield timeout
    except TimeoutError:
        raise failure from None


def driver_of(instance: Instance) -> EngineDriver:
    """Only the simulator and tests give an instance another kind."""
    return cast(EngineDriver, instance.driver)
