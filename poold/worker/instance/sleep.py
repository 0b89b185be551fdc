"""An instance's sleeps and wakes, and what they show about its engine."""

from attrs import evolve

from poold.domain.failures import EngineFailure
from poold.domain.models.level import Level
from poold.worker.instance.driver import ReloadFailed, Slept, WrongAnswer
from poold.worker.instance.record import InstanceRecord, SleepRecord


def falling_asleep(sleep: SleepRecord, level: Level, *, paused: bool, in_use: dict[int, int]) -> SleepRecord:
    holds_ram = sleep.holds_ram or level is Level.SLEEP_1
    return evolve(sleep, depth=level, paused=paused, holds_ram=holds_ram, awake_use=_by_device(in_use))


def after_sleep(record: InstanceRecord, slept: Slept) -> SleepRecord:
    sleep = record.sleep
    frees_ram = sleep.depth is Level.SLEEP_2 and record.assignment.spec.rules.pins_exactly(record.engine.version)
    return evolve(
        sleep,
        residue=_by_device(slept.residue),
        resident_bytes=slept.resident_bytes or sleep.resident_bytes,
        holds_ram=sleep.holds_ram and not frees_ram,
    )


def after_wake(record: InstanceRecord) -> SleepRecord:
    sleep, probe = record.sleep, record.engine.probe
    is_proof = sleep.depth is Level.SLEEP_2 and probe is not None and probe.comparable and not sleep.paused
    return evolve(sleep, paused=False, woke_from_level2=sleep.woke_from_level2 or is_proof)


def after_failed_wake(sleep: SleepRecord, failure: EngineFailure) -> SleepRecord:
    """A level is given up only for a fault of its own, and not for a crash or a lack of memory."""
    if not isinstance(failure, WrongAnswer | ReloadFailed):
        return sleep
    return evolve(sleep, level1_failed=True) if sleep.depth is Level.SLEEP_1 else evolve(sleep, level2_failed=True)


def _by_device(sizes: dict[int, int]) -> dict[str, int]:
    return {str(index): size for index, size in sizes.items()}
