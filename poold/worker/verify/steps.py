"""Takes an instance through a start, each sleep level, the wakes and a pause, and measures each step."""

import asyncio
import platform
import time
from collections.abc import Callable

import poold
from poold.devices.simulated import simulated_use
from poold.domain.endpoints import COMPLETIONS
from poold.domain.errors import PoolError
from poold.domain.gpus import DeviceKind
from poold.domain.models.level import Level
from poold.launchers.standby import Standby
from poold.sizing.sizer import ASSUMED_RESIDUE
from poold.util.tasks import within
from poold.util.units import GIB, gib
from poold.wire.verification import Check, CheckResult, Figure, VerifyReport
from poold.worker.drivers.engine import driver_of
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.verify.pause import try_pause
from poold.worker.views import pinned_at_level1, why_not_reached
from poold.worker.worker import Worker

_STANDBY, _PAUSE = "start from the standby", "pause"
_ROOM_TIMEOUT_S = 60
_LEAK = 2 * ASSUMED_RESIDUE
# NCCL's buffers stay on the GPUs of a sleeper that has several.
_LEAK_WITH_NCCL = 8 * GIB


class _Stopped(Exception):
    """The steps that are left cannot be taken."""


class Steps:
    def __init__(self, worker: Worker, instance: Instance) -> None:
        self._worker = worker
        self._instance = instance
        self._record = instance.record
        self._driver = driver_of(instance)
        self._devices = [worker.monitor.devices[index] for index in self._record.assignment.allocation.devices]
        self._on_gpus = bool(self._record.assignment.allocation.gpus)
        self._checks: list[Check] = []
        self._figures: list[Figure] = []

    async def run(self) -> VerifyReport:
        sleeps = (f"{step} level {level}" for level in (1, 2) for step in ("sleep at", "wake from"))
        planned = ["start", _STANDBY, *sleeps, _PAUSE]
        try:
            await self._start()
            for level in (Level.SLEEP_1, Level.SLEEP_2):
                await self._sleep_and_wake(level)
            await self._pause()
        except _Stopped:
            taken = {each.step for each in self._checks}
            for step in (each for each in planned if each not in taken):
                self._note(step, CheckResult.NOT_CHECKED, "An earlier step did not end well.")
        return VerifyReport(setting=await self._setting(), checks=tuple(self._checks), figures=tuple(self._figures))

    async def _start(self) -> None:
        assumed = self._driver.memory.sizer
        seconds = await self._rise("start", Phase.PREPARED, lambda: self._record.failures.crashes > 1)
        corrected = "It took a second start, with a corrected estimate." if self._record.failures.crashes else ""
        self._note("start", CheckResult.OK, corrected, seconds)
        self._check_standby()
        if not (assumed and (sizer := self._driver.memory.sizer)):
            return
        allocation, measured = self._record.assignment.allocation, sizer.measured
        share = assumed.device.share(allocation.fraction)
        self._figures.append(Figure("memory when awake", await self._held(), share))
        if assumed.facts.weights_bytes:
            self._figures += [
                Figure("weights", measured.weights_bytes, assumed.weights),
                Figure("overhead", measured.overhead_bytes, assumed.overhead),
                Figure("KV cache", measured.cache_tokens, assumed.cache_tokens(share), "tokens"),
            ]

    def _check_standby(self) -> None:
        spawner, process = self._driver.spawner, self._record.engine.process
        if process and process.launcher == Standby.name:
            self._note(_STANDBY, CheckResult.OK)
        elif spawner.fork_failure:
            self._note(_STANDBY, CheckResult.FAILED, f"Only a plain launch worked. {spawner.fork_failure}")
        elif spawner.how:
            self._note(_STANDBY, CheckResult.NOT_CHECKED, f"It was started {spawner.how}.")
        else:
            self._note(_STANDBY, CheckResult.NOT_CHECKED, "This engine uses no standby.")

    async def _pause(self) -> None:
        policy, probe = self._worker.supervisor.scheduler.policy_of(self._instance), self._record.engine.probe
        if not policy.pause_levels:
            self._note(_PAUSE, CheckResult.NOT_CHECKED, "This engine cannot pause.")
        elif probe is None or probe.path != COMPLETIONS.path:
            self._note(_PAUSE, CheckResult.NOT_CHECKED, "This model generates no text.")
        else:
            try:
                self._note(_PAUSE, *await try_pause(self._worker.supervisor, self._instance))
            except PoolError as error:
                self._note(_PAUSE, CheckResult.FAILED, error.message)

    async def _sleep_and_wake(self, level: Level) -> None:
        sleep, wake = f"sleep at level {level.value}", f"wake from level {level.value}"
        policy = self._worker.supervisor.scheduler.policy_of(self._instance)
        held, ram, pinned = await self._held(), await self._driver.ram_bytes(), pinned_at_level1(self._record)
        began = time.monotonic()
        reached = await self._worker.supervisor.sleep(self._instance, level)
        seconds = time.monotonic() - began
        if self._instance.failing or self._record.leaving:
            raise self._failed(sleep)
        if reached is not level:
            self._note(
                sleep, CheckResult.NOT_CHECKED, f"It went to {reached.name}{why_not_reached(policy, level, reached)}."
            )
            self._note(wake, CheckResult.NOT_CHECKED, "It did not sleep at that level.")
            await self._rise(f"wake from {reached.name}", Phase.ASLEEP, lambda: self._instance.failing)
            return
        self._note(sleep, CheckResult.OK, seconds=seconds)
        await self._check_residue(level, held)
        if level is Level.SLEEP_1 and self._on_gpus:
            is_real, after = self._devices[0].kind is DeviceKind.GPU, await self._driver.ram_bytes()
            self._figures.append(
                Figure("pinned RAM", max(after - ram, 0) if is_real and after and ram else None, pinned or None)
            )
        seconds = await self._rise(wake, Phase.ASLEEP, lambda: self._instance.failing)
        self._note(wake, CheckResult.OK, seconds=seconds)
        answer = f"answer after level {level.value}"
        if self._record.engine.probe and self._record.engine.probe.comparable:
            self._note(answer, CheckResult.OK, "It is the same as before.")
        else:
            self._note(answer, CheckResult.NOT_CHECKED, "This model gives no answer that can be compared.")

    async def _check_residue(self, level: Level, awake: int | None) -> None:
        step = f"memory freed at level {level.value}"
        if not self._on_gpus:
            self._note(step, CheckResult.NOT_CHECKED, "Without a GPU, sleep frees no memory.")
            return
        residue = await self._held()
        self._figures.append(Figure(f"residue at level {level.value}", residue, ASSUMED_RESIDUE))
        if residue is None:
            self._note(
                step, CheckResult.NOT_CHECKED, "The driver does not show this process's memory, as in a container."
            )
        elif (
            residue > (_LEAK if len(self._devices) == 1 else _LEAK_WITH_NCCL)
            or ASSUMED_RESIDUE < (awake or 0) <= residue
        ):
            self._note(step, CheckResult.FAILED, f"The sleeper still holds {gib(residue)} on a GPU.")
        else:
            self._note(step, CheckResult.OK)

    async def _rise(self, step: str, waiting: Phase, has_failed: Callable[[], bool]) -> float:
        """Bring the instance up, and return how long that took once it had room."""
        instance = self._instance

        def is_over() -> bool:
            return instance.phase in (Phase.ACTIVE, Phase.FAILED) or self._record.leaving or has_failed()

        instance.want()
        await instance.changes.until(lambda: instance.phase in (waiting, Phase.LAUNCHING, Phase.WAKING) or is_over())
        try:
            await within(instance.changes.until(lambda: instance.phase is not waiting), _ROOM_TIMEOUT_S)
        except TimeoutError:
            self._note(step, CheckResult.NOT_CHECKED, "Its GPU is in use by another model.")
            raise _Stopped from None
        began = time.monotonic()
        await instance.changes.until(is_over)
        if instance.phase is not Phase.ACTIVE:
            await instance.changes.until(lambda: instance.phase is not Phase.EXITING)
            raise self._failed(step)
        return time.monotonic() - began

    def _failed(self, step: str) -> _Stopped:
        trouble = self._record.failures.last
        self._note(step, CheckResult.FAILED, trouble.message if trouble else "The engine was stopped.")
        return _Stopped()

    async def _held(self) -> int | None:
        """The most that the engine holds on any of its devices."""
        use, process = self._driver.measured, self._record.engine.process
        if process and self._devices and self._devices[0].kind is DeviceKind.SIMULATED:
            use = await asyncio.to_thread(simulated_use, self._worker.config.simulated_gpus_dir, process.pid)
        return max(use.values(), default=None)

    def _note(self, step: str, outcome: CheckResult, detail: str = "", seconds: float | None = None) -> None:
        self._checks.append(
            Check(step, outcome, self._instance.spec.hide_secrets(detail), seconds and round(seconds, 2))
        )

    async def _setting(self) -> dict[str, str]:
        spec = self._instance.spec
        setting = {
            "model": spec.model_path or spec.model_name,
            "devices": ", ".join(f"{each.name} ({gib(each.total_bytes)})" for each in self._devices),
            "engine": f"{spec.rules.name} {self._record.engine.version or 'of an unknown version'}",
            "driver": await self._worker.monitor.driver_version(),
            "poold": poold.__version__,
            "system": f"Python {platform.python_version()}, Linux {platform.release()}, {platform.machine()}",
        }
        return {name: value for name, value in setting.items() if value}
