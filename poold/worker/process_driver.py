"""Drives a real engine process."""

import asyncio
import logging
import shlex
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from itertools import chain
from pathlib import Path

import aiohttp
from attrs import evolve, frozen

from poold.config.loading import expand_home
from poold.config.schema import Config
from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Call, NotDelivered, Sink
from poold.domain.instance import Assignment, Level
from poold.domain.sizing import AS_LONG_AS_FITS, Allocation
from poold.domain.tasks import Complaint, within
from poold.engines.base import Control, Failure, Progress, Retry, SleepControl
from poold.engines.catalog import Catalog
from poold.net.relay import relay
from poold.net.upstream import Upstream
from poold.store.files import StateFiles
from poold.worker import procfs
from poold.worker.devices import DeviceMonitor
from poold.worker.driver import Exited, WrongAnswer
from poold.worker.lifecycle import Phase
from poold.worker.logs import EngineLog
from poold.worker.ports import Ports
from poold.worker.process import ProcessGroup
from poold.worker.record import Record

log = logging.getLogger(__name__)

# A share follows other programs' use, which is never quite the same twice.
_DRIFT = 0.02
_HEALTH_TIMEOUT_S = 2
_PATH_CHECK_EVERY_S = 1
# An engine aborts a request a moment after its connection closes, and can crash if it sleeps before that.
_ABORT_TAKES_S = 0.25


@frozen(kw_only=True)
class Host:
    """What the drivers of one worker share."""

    config: Callable[[], Config]
    catalog: Catalog
    monitor: DeviceMonitor
    ports: Ports
    files: StateFiles
    session: aiohttp.ClientSession
    resize: Callable[[Assignment], Allocation]
    """The share that an instance should have on its devices, as they are now. Raises `PoolError`."""

    @property
    def records(self) -> Path:
        return self.config().state_dir / "instances"

    @property
    def logs(self) -> Path:
        return self.config().state_dir / "logs"


class ProcessDriver:
    def __init__(self, record: Record, host: Host) -> None:
        self.on_exit: Callable[[], None] = lambda: None
        self.log = EngineLog(host.logs, record.assignment.spec.alias, record.assignment.id)
        self._record = record
        self._host = host
        self._engine = host.catalog.engine_for(record.assignment.spec)
        self._path = host.records / self.log.path.with_suffix(".json").name
        self._group: ProcessGroup | None = None
        self._upstream: Upstream | None = None
        self._saved: Record | None = None
        self._aborted_at = 0.0
        self._complaint = Complaint(log, f"{self._path} is being written again.")

    @property
    def can_sleep(self) -> bool:
        return self._engine.can_sleep

    @property
    def exited(self) -> bool:
        return self._group is not None and self._group.exited

    @property
    def measured(self) -> dict[int, int]:
        return self._host.monitor.usage_of(self._group.identity.pid) if self._group else {}

    async def adopt(self) -> bool:
        """Check the record's claims, and correct it. Return whether its engine can carry on."""
        record = self._record
        if record.port:
            self._host.ports.keep(record.assignment.id, record.port)
        group = await asyncio.to_thread(ProcessGroup.adopt, record.process, self.log.path) if record.process else None
        if group is None:
            record.wanted |= record.process is not None
            record.process, record.serving, record.holds_ram = None, False, False
            if record.phase is not Phase.FAILED or not record.trouble or record.trouble.retry is not Retry.SOON:
                # Whatever kept it from starting may have been mended since.
                record.phase, record.trouble = Phase.UNLOADED, None
            return False
        self._attach(group)
        if record.phase is Phase.EXITING:
            return False
        if await asyncio.to_thread(group.leader_lives) and await self._is_as_recorded():
            await asyncio.to_thread(group.note_shared_memory)
            return True
        record.phase, record.wanted = Phase.EXITING, True
        return False

    async def create(self) -> None:
        """Take a port, and put the record on disk for good. Raises `PoolError` or `OSError`."""
        record = self._record
        record.port = self._host.ports.take(record.assignment.id, record.assignment.allocation.gpus)
        self._saved = evolve(record)
        await self._host.files.write(self._path, self._saved)

    async def save(self) -> None:
        snapshot = evolve(self._record)
        if snapshot == self._saved or snapshot.phase is Phase.STOPPED:
            return
        durable = self._saved is None or self._saved.assignment != snapshot.assignment
        self._saved = snapshot
        try:
            await self._host.files.write(self._path, snapshot, durable=durable)
        except OSError as error:
            self._saved = None
            cause = error.strerror or "the disk does not answer"
            self._complaint.make(f"{self._path} cannot be written: {cause}. A restart may reload that model.")
        else:
            self._complaint.withdraw()

    async def prepare(self, progress: Progress) -> None:
        record = self._record
        facts = await self._engine.fetch(record.assignment.spec, progress)
        await self._host.monitor.refresh()
        assignment = evolve(record.assignment, facts=facts)
        try:
            record.assignment = evolve(assignment, allocation=self._host.resize(assignment))
        except PoolError as error:
            # With nothing new in the files, its share stands, and the ledger says when there is room for it.
            if facts != record.assignment.facts:
                raise Failure(error.message, Retry.NEVER, error.code) from None
        if abs(record.assignment.allocation.fraction - assignment.allocation.fraction) > _DRIFT:
            record.remedies = {}
        if record.engine_fits_context:
            allocation = evolve(record.assignment.allocation, max_model_len=AS_LONG_AS_FITS)
            record.assignment = evolve(record.assignment, allocation=allocation)

    async def files_appeared(self) -> None:
        while True:
            await asyncio.sleep(_PATH_CHECK_EVERY_S)
            if await asyncio.to_thread(_has_content, Path(expand_home(self._record.assignment.spec.source))):
                return

    async def launch(self) -> None:
        record, timeout_s = self._record, self._host.config().worker.start_timeout_s
        late = f"The engine was not ready within start_timeout_s ({timeout_s:g} s)."
        async with _deadline(timeout_s, Failure(late, Retry.NEVER)):
            group = self._group or await self._spawn()
            await self._until_listening(group)
            control = self._control()
            while not await control.healthy():
                await asyncio.sleep(0.2)
            record.engine_version = await control.version()
            record.probe = await control.warm_up()
        record.serving = True
        await asyncio.to_thread(group.note_shared_memory)
        await self._measure()

    async def sleep(self, level: Level) -> None:
        await self._let_aborts_finish()
        async with self._patience("fall asleep"):
            await self._sleep_control().sleep(level)
        await self._measure()
        self._record.residue = {str(index): size for index, size in self.measured.items()}
        if level is Level.SLEEP_1 and self._group:
            self._record.resident_bytes = await asyncio.to_thread(self._group.resident_bytes)

    async def wake(self, level: Level) -> None:
        probe, control = self._record.probe, self._sleep_control()
        async with self._patience("wake"):
            await control.wake(level)
            if probe and probe.comparable and not probe.matches(await control.repeat(probe)):
                raise WrongAnswer(f"After waking from level {level.value}, the engine answered a probe wrongly.")
        await self._measure()

    async def check_health(self) -> None:
        # A slow answer is a busy engine's. Whether it is hung is for `check_progress` to say.
        with suppress(TimeoutError):
            if not await within(self._control().healthy(), _HEALTH_TIMEOUT_S):
                raise Exited

    async def check_progress(self) -> None:
        """A frozen engine still says that it is healthy, and an overloaded one may not get to a probe."""
        probe, timeout_s = self._record.probe, self._host.config().worker.hang_timeout_s
        upstream = self._upstream
        assert upstream
        work_before, reads_before = await self._work_done(), upstream.reads
        try:
            async with asyncio.timeout(timeout_s):
                await (self._control().repeat(probe) if probe else self._control().healthy())
        except Failure:
            await self.check_health()
        except TimeoutError:
            self._aborted_at = time.monotonic()
            work = await self._work_done()
            # Bytes are the weaker sign: a frozen engine's front still refuses requests, and tokenizes.
            if upstream.reads == reads_before if None in (work, work_before) else work == work_before:
                raise Failure(f"The engine hung: it did no work for {timeout_s:g} s.") from None

    async def terminate(self, failure: Failure | None) -> Failure | None:
        group = self._group
        if group is None:
            return failure
        if self._upstream:
            # With a request open, vLLM would hang on SIGTERM.
            self._upstream.close()
        was_serving = self._record.serving
        graceful = failure is None and was_serving
        if graceful:
            await self._let_aborts_finish()
        by_itself = group.exited
        await group.terminate(self._host.config().worker.stop_timeout_s if graceful else 0)
        self._group = self._upstream = self._record.process = None
        self._record.serving = False
        await self._host.monitor.refresh()
        if not isinstance(failure, Exited) and not (failure and by_itself):
            return failure
        return await self._diagnosis(f"The engine {group.ending if by_itself else 'stopped working'}", was_serving)

    def give_up_port(self) -> None:
        self._host.ports.release(self._record.assignment.id)
        self._record.port = None

    async def forget(self) -> None:
        self.give_up_port()
        with suppress(OSError):
            await self._host.files.remove(self._path)

    def let_go(self) -> None:
        if self._group:
            self._group.unwatch()
        if self._upstream:
            self._upstream.close()

    async def relay(self, call: Call, sink: Sink) -> Answer:
        if self._upstream is None:
            raise NotDelivered("The engine has exited.")
        try:
            return await relay(self._upstream, call, sink)
        except asyncio.CancelledError:
            self._aborted_at = time.monotonic()
            raise

    async def _spawn(self) -> ProcessGroup:
        record, host = self._record, self._host
        spec, allocation = record.assignment.spec, record.assignment.allocation
        record.port = host.ports.take(record.assignment.id, allocation.gpus)
        command = await self._engine.command(spec, allocation, record.port)
        gpus = {"CUDA_VISIBLE_DEVICES": str(allocation.gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        # Of a flag that is given twice, the last value holds.
        argv = (*command.argv, *chain.from_iterable(record.remedies.items()))
        env = command.default_env | host.catalog.environ | spec.env | command.env | gpus
        try:
            await asyncio.to_thread(self.log.mark_launch, spec.hide_secrets(shlex.join(argv)))
            group = await asyncio.to_thread(ProcessGroup.spawn, argv, env, self.log.path)
        except OSError as error:
            raise Failure(f"The engine cannot be launched: {error}.") from None
        record.process = group.identity
        self._attach(group)
        await self.save()
        group.release()
        return group

    def _attach(self, group: ProcessGroup) -> None:
        assert self._record.port
        self._group = group
        self._upstream = Upstream(
            f"the engine of {self._record.assignment.spec.alias!r}", "127.0.0.1", self._record.port
        )
        group.watch(lambda: self.on_exit())

    async def _until_listening(self, group: ProcessGroup) -> None:
        """Ask the kernel, not the port, so that no byte goes to a stranger who has taken it meanwhile."""
        port, began = self._record.port, time.monotonic()
        assert port
        while not (sockets := await asyncio.to_thread(procfs.listeners, port)):
            await asyncio.sleep(min(0.02 + (time.monotonic() - began) / 50, 0.5))
        if not await asyncio.to_thread(group.holds, sockets):
            raise Failure(f"Another program took the engine's port {port}.")

    async def _is_as_recorded(self) -> bool:
        """A record can be stale if the disk was full. An engine that is slow to say gets the benefit of the doubt."""
        phase = self._record.phase
        if self.can_sleep and phase in (Phase.ACTIVE, Phase.ASLEEP):
            with suppress(TimeoutError, Failure):
                sleeping = await within(self._sleep_control().is_sleeping(), _HEALTH_TIMEOUT_S)
                return sleeping == (phase is Phase.ASLEEP)
        return phase in (Phase.LAUNCHING, Phase.ACTIVE, Phase.FALLING_ASLEEP, Phase.ASLEEP, Phase.WAKING)

    async def _diagnosis(self, plainly: str, was_serving: bool) -> Failure:
        text = await asyncio.to_thread(self.log.since_launch)
        found = self._engine.diagnose(text)
        if found is None:
            return Failure(f"{plainly}.", excerpt="\n".join(line[:500] for line in text.splitlines()[-8:]) or None)
        if was_serving:
            # It did start as it is set up, and its log may hold old errors that were only some request's.
            return Failure(f"{plainly}; its log says: {found.message}", excerpt=found.excerpt)
        record, spec = self._record, self._record.assignment.spec
        if found.retry is Retry.WITH_LESS_CONTEXT and not (spec.max_model_len or record.engine_fits_context):
            record.engine_fits_context, found.retry = True, Retry.SOON
        elif found.remedy and not spec.decides(found.remedy[0]):
            record.remedies = record.remedies | dict([found.remedy])
            message = f"{found.message} From now on it starts with {' '.join(found.remedy)}."
            return Failure(message, Retry.SOON, found.code, found.excerpt)
        return found

    def _control(self) -> Control:
        record = self._record
        return self._engine.control(record.assignment.spec, f"http://127.0.0.1:{record.port}", self._host.session)

    def _sleep_control(self) -> SleepControl:
        control = self._control()
        assert isinstance(control, SleepControl)
        return control

    async def _measure(self) -> None:
        await self._host.monitor.refresh(self._group.identity.pid if self._group else None)

    async def _work_done(self) -> float | None:
        with suppress(TimeoutError):
            return await within(self._control().work_done(), _HEALTH_TIMEOUT_S)
        return None

    async def _let_aborts_finish(self) -> None:
        if (left_s := self._aborted_at + _ABORT_TAKES_S - time.monotonic()) > 0:
            await asyncio.sleep(left_s)

    def _patience(self, doing: str) -> AbstractAsyncContextManager[None]:
        """Moving weights takes longer the larger they are; this allows for a disk as slow as 50 MB/s."""
        timeout_s = self._host.config().worker.hang_timeout_s + (self._record.assignment.facts.weights_bytes or 0) / 5e7
        return _deadline(timeout_s, Failure(f"The engine hung: it did not {doing} within {timeout_s:.0f} s."))


@asynccontextmanager
async def _deadline(timeout_s: float, failure: Failure) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout_s):
            yield
    except TimeoutError:
        raise failure from None


def _has_content(path: Path) -> bool:
    try:
        return path.is_file() or any(each.exists() for each in path.iterdir())
    except OSError:
        return False
