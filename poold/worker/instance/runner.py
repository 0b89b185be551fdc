"""An instance's task: does the work of each phase through the driver, until a trigger ends the phase."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from attrs import evolve

from poold.domain.events import EventKind
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.level import Level
from poold.engines.client import ErrorStatus
from poold.launchers.base import CannotStop, Handle
from poold.net.address import Address
from poold.util.errors import is_shortage
from poold.util.tasks import cancel, first_of, restart_on_error
from poold.util.units import plural
from poold.worker.instance import sleep
from poold.worker.instance.context import InstanceContext
from poold.worker.instance.driver import Driver, ForkFailed, MemberLeft, NotRecorded
from poold.worker.instance.events import EventReporter
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import TRANSITIONS, Phase, Trigger
from poold.worker.instance.record import AdapterRecord, InstanceRecord

log = logging.getLogger(__name__)

_CLEAN_UP_RETRY_S = 1
_SHORTAGE_RETRY_S = 0.2


class Runner:
    def __init__(self, record: InstanceRecord, driver: Driver, context: InstanceContext) -> None:
        self._signal = asyncio.Event()
        self.instance = Instance(record, driver, context, self._signal.set)
        self._record = record
        self._driver = driver
        self._context = context
        self._reporter = EventReporter(record, context.events, context.config().node.id)

    @restart_on_error
    async def run(self) -> None:
        instance = self.instance
        while instance.phase is not Phase.STOPPED:
            if instance.halting and instance.phase in (Phase.UNLOADED, Phase.FAILED):
                await self._driver.save()
                return
            try:
                instance.enter(await self._next_trigger())
            except CannotStop:
                # The record stays, so that the next poold ends the engine.
                return
        await self._driver.forget()

    async def _next_trigger(self) -> Trigger:
        instance, logged = self.instance, ""
        while True:
            try:
                return await self._work_until_trigger()
            except CannotStop as why:
                if instance.detail != str(why):
                    log.warning("The engine of %s may still run, since %s.", instance.spec.alias, why)
                instance.note_progress(str(why))
                if instance.halting:
                    raise
            except Exception as error:
                if is_shortage(error):
                    # The work is idempotent, and the engine is not at fault.
                    instance.note_progress("waiting, since poold is short of descriptors or memory")
                    await asyncio.sleep(_SHORTAGE_RETRY_S)
                    instance.detail = None
                    instance.note_change()
                    continue
                can_fault = Trigger.FAULT in TRANSITIONS[instance.phase]
                known = error if isinstance(error, EngineFailure) else None
                if repr(error) != logged and not (can_fault and known):
                    log.exception("The instance %s of %s met an unexpected error.", instance.id, instance.spec.alias)
                logged = repr(error)
                if can_fault:
                    instance.failures.present = known or EngineFailure(f"poold failed: {error!r}.")
                    return Trigger.FAULT
            # The clean-up failed. The engine may still hold its memory, so the only way on is to try again.
            await asyncio.sleep(_CLEAN_UP_RETRY_S)

    async def _work_until_trigger(self) -> Trigger:
        """Do the phase's work until it ends, or until another trigger ends the phase."""
        self.instance.update_admission()
        work = asyncio.create_task(self._work())
        work.add_done_callback(lambda _: self._signal.set())
        try:
            while not work.done():
                if trigger := self.instance.pending_trigger():
                    await cancel(work)
                    # The scheduler may have replaced its grant meanwhile, as when a start gives way.
                    return self.instance.pending_trigger() or trigger
                self._signal.clear()
                await self._signal.wait()
            return work.result()
        finally:
            if not work.done():
                await cancel(work)

    async def _work(self) -> Trigger:
        work: dict[Phase, Callable[[], Coroutine[Any, Any, Trigger | None]]] = {
            Phase.PREPARING: self._prepare,
            Phase.LAUNCHING: self._launch,
            Phase.ACTIVE: self._watch,
            Phase.FALLING_ASLEEP: self._sleep,
            Phase.WAKING: self._wake,
            Phase.EXITING: self._exit,
            Phase.BACKING_OFF: self._back_off,
            Phase.FAILED: self._wait_for_retry,
        }
        await self._driver.save()
        async with self.instance.span.around_work():
            return await work.get(self._record.phase, _wait_forever)() or Trigger.DONE

    async def _prepare(self) -> None:
        record = self._record
        if assignment := await self._driver.prepare(self.instance.note_progress):
            record.failures = evolve(record.failures, remedies=record.remedies_for(assignment))
            record.assignment = assignment

    async def _launch(self) -> None:
        instance, record = self.instance, self._record
        instance.note_progress("loading")
        if record.engine.process is None:
            record.adapters = AdapterRecord(given=instance.spec.loras)
        started = await self._driver.launch(self._store_handle, lambda: instance.slots.queued > 0)
        record.adapters = evolve(record.adapters, rank=started.adapter_rank)
        record.engine = evolve(
            record.engine,
            serving=True,
            version=started.version,
            probe=started.probe,
            context=started.context,
            slots=started.slots,
        )
        self._report(EventKind.STARTED, note=started.how)

    async def _store_handle(self, handle: Handle, address: Address) -> None:
        spec = self.instance.spec
        self._record.engine = evolve(
            self._record.engine,
            process=handle,
            port=None if address.socket else address.port,
            socket=address.socket,
            key=address.key,
            slots_at_start=spec.rules.slots_at_start(spec),
        )
        await self._driver.save()

    async def _sleep(self) -> None:
        record, slots = self._record, self.instance.slots
        await slots.batch.until_revoked_are_gone()
        slept = await self._driver.sleep(record.sleep.depth)
        record.sleep = sleep.after_sleep(record, slept)
        paused = f"{plural(len(slots.held), 'request')} paused" if record.sleep.paused else ""
        self._report(EventKind.SLEPT, record.sleep.depth, paused)

    async def _wake(self) -> None:
        await self._driver.wake(self._record.sleep.depth)
        self._report(EventKind.WOKE, self._record.sleep.depth)

    async def _watch(self) -> None:
        watches = self._check_health_when_suspected, self._watch_for_hang, self._record_probe, self._change_adapters
        await first_of(*(each() for each in watches))

    async def _change_adapters(self) -> None:
        instance, record = self.instance, self._record
        while True:
            await instance.changes.until(lambda: record.stale_adapters)
            name, error = record.stale_adapters[0], None
            source, lease = instance.spec.loras.get(name), instance.slots.acquire_background()
            try:
                await self._driver.change_adapter(name, source)
            except ErrorStatus as refusal:
                error = instance.spec.hide_secrets(refusal.message)
            finally:
                lease.release()
            record.adapters = record.adapters.changed(name, source, error)
            self._reporter.adapter(name)
            instance.note_change()
            await self._driver.save()

    async def _record_probe(self) -> None:
        """The requests that waited for the start go first. The planner lets the engine sleep only after this."""
        instance, record = self.instance, self._record
        if record.engine.lacks_probe:
            await instance.changes.until(lambda: instance.turn.yielding or not instance.slots.held)
            probe = await self._driver.record_probe()
            record.engine = evolve(record.engine, probe=probe)
            await self._driver.save()
            instance.note_change()
        await _wait_forever()

    async def _check_health_when_suspected(self) -> None:
        instance = self.instance
        while True:
            await instance.suspicion.wait()
            await self._driver.check_health()
            instance.suspicion.clear()
            instance.update_admission()
            instance.changes.announce()

    async def _watch_for_hang(self) -> None:
        instance = self.instance
        while True:
            await asyncio.sleep(self._context.config().worker.hang_timeout_s / 2)
            if instance.step is None and not instance.halting:
                # The lease keeps the engine from being put to sleep while the probe runs.
                lease = instance.slots.acquire_background()
                try:
                    await self._driver.check_progress()
                finally:
                    lease.release()
                    instance.note_change()

    async def _exit(self) -> Trigger:
        instance, record, failures = self.instance, self._record, self.instance.failures
        crash = failures.crash_name(record.engine.process) if record.engine.process else None
        failure = instance.span.exited(await self._driver.terminate(failures.present))
        record.forget_process()
        if failure is None or record.leaving or instance.halting:
            if crash:
                self._report(EventKind.UNLOADED)
            return Trigger.DONE
        record.wanted = True
        if isinstance(failure, ForkFailed | MemberLeft):
            return Trigger.DONE
        if not failure.corrected:
            instance.turn.put_on_probation(self._context.now())
        earlier, kind = record.failures.last, failures.count(failure, crash)
        message = instance.spec.hide_secrets(failure.message)
        if not isinstance(failure, NotRecorded):
            self._reporter.failure(kind, message)
        else:
            instance.slots.refuse_all(failures.error())
            if earlier is None or earlier.message != message:
                self._reporter.failure(EventKind.START_FAILED, message)
        return Trigger.CRASHED if kind is EventKind.CRASHED else Trigger.GAVE_UP

    async def _back_off(self) -> None:
        wait_s = self.instance.failures.backoff_s
        self.instance.note_progress(f"restarting after {wait_s:g} s")
        await asyncio.sleep(wait_s)

    async def _wait_for_retry(self) -> Trigger:
        """A model that has run before is tried again after a cool-down. Any other waits for a request or an order."""
        failures, last = self.instance.failures, self._record.failures.last
        if last and last.retry is Retry.WHEN_FILES_APPEAR:
            await self._driver.files_appeared()
        elif failures.may_pass and self._record.has_run:
            await asyncio.sleep(failures.cooldown_left_s)
        else:
            await _wait_forever()
        return Trigger.RETRY

    def _report(self, kind: EventKind, level: Level | None = None, note: str = "") -> None:
        took_s = self._context.now() - self.instance.entered_at
        self._reporter.transition(kind, self.instance.granted, took_s, level, note)


async def _wait_forever() -> None:
    await asyncio.get_running_loop().create_future()
