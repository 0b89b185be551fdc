"""Builds the two views of an instance: the planner's `Occupant`, and the `InstanceReport` for the rest of the pool."""

from collections.abc import Mapping
from typing import NamedTuple

from attrs import evolve

from poold.config.schema import SleepConfig
from poold.domain.errors import PoolError
from poold.domain.gpus import Device, DeviceKind, Vendor
from poold.domain.models.level import Level
from poold.models.instance import Holdup, InstanceReport, Status
from poold.sizing.sizer import ASSUMED_RESIDUE
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import MOVING, Phase
from poold.worker.instance.record import InstanceRecord
from poold.worker.scheduling.ledger import Bytes, Occupant, SleepPolicy, excess, larger_of

_RISING_OR_UP = (Phase.LAUNCHING, Phase.WAKING, Phase.ACTIVE)
_STARTING = (Phase.PREPARING, Phase.PREPARED, Phase.LAUNCHING, Phase.BACKING_OFF)
_UNLOAD_AFTER_S = 2 * 3600
# Traffic repeats by the day, so a model that was used yesterday is still there today.
_KEEP_FOR_S = 26 * 3600


def sleep_policy(
    instance: Instance, devices: Mapping[int, Device], defaults: SleepConfig, *, is_ram_short: bool = False
) -> SleepPolicy:
    record, own = instance.record, instance.spec.sleep
    single_process = any(devices[index].single_process for index in record.assignment.allocation.devices)
    checkable = record.engine.probe is not None and (record.engine.probe.comparable or record.engine.probe.provisional)
    # vLLM offers sleep on every AMD GPU, although only some have it. A command's own sleep call is the operator's word.
    is_amd = any(devices[index].vendor is Vendor.AMD for index in record.assignment.allocation.devices)
    is_unproven = is_amd and not instance.spec.rules.is_foreign and (record.sleep.has_crashed or not checkable)
    trusted = own.allow_level2
    if trusted is None:
        reloadable = instance.spec.rules.reloads_all_weights(instance.spec, record.engine.version)
        trusted = checkable and reloadable and not (record.adapters.rank or record.assignment.facts.quantized)

    def chosen(override: float | None, default: float) -> float:
        return default if override is None else override

    can_sleep = (
        instance.driver.can_sleep and own.enabled and not (record.sleep.level1_failed or single_process or is_unproven)
    )
    can_level2 = trusted and not (record.sleep.level2_failed or record.assignment.level2_failed)
    is_kept = can_sleep and can_level2 and not is_ram_short and _is_cheap_to_keep(record)
    unload_after_s = chosen(defaults.unload_after_s, _KEEP_FOR_S if is_kept else _UNLOAD_AFTER_S)
    pause_levels = (Level.SLEEP_1, Level.SLEEP_2) if record.sleep.woke_from_level2 else (Level.SLEEP_1,)
    return SleepPolicy(
        level1_after_s=chosen(own.level1_after_s, defaults.level1_after_s),
        level2_after_s=chosen(own.level2_after_s, defaults.level2_after_s),
        unload_after_s=0 if instance.spec.rules.is_remote else chosen(own.unload_after_s, unload_after_s),
        min_awake_s=chosen(own.min_awake_s, defaults.min_awake_s),
        can_sleep=can_sleep,
        single_process=single_process,
        can_level1=not record.unified_memory,
        can_level2=can_level2,
        pause_after_s=defaults.pause_after_s,
        pause_levels=pause_levels if instance.driver.can_pause and not record.engine.lacks_probe else (),
        priority_hold_s=defaults.priority_hold_s,
    )


def _is_cheap_to_keep(record: InstanceRecord) -> bool:
    """Whether the model needs the instance, and level 2 leaves it no weights in RAM."""
    assignment, spec = record.assignment, record.assignment.spec
    keeps_ram = record.sleep.holds_ram and not spec.rules.pins_exactly(record.engine.version)
    return bool(assignment.allocation.gpus and spec.min_replicas) and not (assignment.spare or keeps_ram)


def why_not_reached(policy: SleepPolicy, wanted: Level, reached: Level) -> str:
    """The end of a sentence that names the level reached."""
    if reached is wanted:
        return ""
    if reached > wanted:
        return ", which is deeper"
    if policy.single_process:
        return ": its GPU is in the compute mode EXCLUSIVE_PROCESS, where a sleeper would keep every other model out"
    if not policy.can_sleep:
        return ": its engine cannot sleep, and can only be unloaded"
    if not policy.can_level2 and wanted is Level.SLEEP_2 and reached is Level.SLEEP_1:
        return ": it is not trusted to wake from level 2 (see sleep.allow_level2)"
    if reached is Level.SLEEP_1:
        return ": the way to level 2 leads through waking, for which its GPU has no room"
    if not policy.can_level1:
        return ": its GPU uses the host's RAM, so level 1 would free nothing"
    return ": its weights do not fit into sleep_ram_gib"


class Footprint(NamedTuple):
    """The parts of an `Occupant` that follow from the instance's record, and so change seldom."""

    shares: Bytes
    grown_to: Bytes
    residue: Bytes
    on_gpu: bool
    ram: int
    measures: bool
    policy: SleepPolicy


def footprint_of(
    instance: Instance, devices: Mapping[int, Device], defaults: SleepConfig, *, is_ram_short: bool = False
) -> Footprint:
    record, spec = instance.record, instance.spec
    allocation = record.assignment.allocation
    own = [devices[index] for index in allocation.devices]
    shares = {device.index: device.share(allocation.fraction) for device in own}
    # On a CPU, the weights already are in host RAM, and sleep frees none of it.
    on_gpu = any(device.kind is not DeviceKind.CPU for device in own)
    measured = record.assignment.facts.measured_on(own[0], len(own)).residue_bytes if own else None
    expected_residue = measured or ASSUMED_RESIDUE
    residue = {
        index: record.sleep.residue.get(str(index), min(share, expected_residue)) if on_gpu else share
        for index, share in shares.items()
    }
    return Footprint(
        shares=shares,
        grown_to={int(index): size for index, size in record.sleep.awake_use.items()} if on_gpu else {},
        residue=residue,
        on_gpu=on_gpu,
        ram=(pinned_at_level1(record) or sum(shares.values())) if on_gpu else 0,
        measures=not allocation.cache_bytes and spec.rules.start_measures(spec),
        policy=sleep_policy(instance, devices, defaults, is_ram_short=is_ram_short),
    )


def occupant_of(instance: Instance, footprint: Footprint) -> Occupant:
    record, spec, phase, level = instance.record, instance.spec, instance.phase, _destination(instance)
    shares, grown_to, residue, on_gpu, ram, measures, policy = footprint
    held = {} if level is Level.UNLOADED else larger_of(shares, grown_to) if level is Level.ACTIVE else residue
    if phase in (Phase.ACTIVE, Phase.ASLEEP) and instance.step is None:
        held = larger_of(held, instance.driver.measured)
    slots = instance.slots
    paused = len(slots.held) if level in (Level.SLEEP_1, Level.SLEEP_2) else 0
    moving_from = phase if instance.step else instance.previous_phase if phase in MOVING else None
    asked = Level.UNLOADED if record.leaving else instance.asked
    owes_probe = record.engine.lacks_probe and phase is Phase.ACTIVE and asked is not Level.UNLOADED
    releasing: Bytes = {}
    if moving_from and record.engine.process and level is not Level.ACTIVE:
        before = residue if moving_from is Phase.ASLEEP else larger_of(shares, grown_to)
        releasing = excess(larger_of(before, instance.driver.measured), held)
    occupant = Occupant(
        id=instance.id,
        name=spec.alias,
        shares=shares,
        grown_to=grown_to,
        residue=residue if on_gpu else held or shares,
        held=held,
        releasing=releasing,
        ram=ram,
        holds_ram=record.sleep.holds_ram or level is Level.SLEEP_1,
        level=level,
        moving=phase in MOVING or instance.step is not None or instance.driver.exited,
        loading=phase in _STARTING and level is Level.ACTIVE,
        unloading_start=level is Level.UNLOADED and moving_from is Phase.LAUNCHING,
        measures=measures,
        can_rise=phase in (Phase.PREPARED, Phase.ASLEEP)
        and instance.step is None
        and not (instance.driver.exited or instance.resizing),
        inflight=slots.taken + len(slots.background) + owes_probe,
        paused=paused,
        stragglers=len(slots.stragglers if instance.turn.yielding else slots.held),
        waiting_since=_waiting_since(instance, bool(paused)),
        queued=slots.queued,
        lost_gpu_at=instance.turn.lost_gpu_at,
        why_waiting=_why_waiting(instance),
        wanted=record.wanted,
        has_batch=slots.batch.has_work,
        batch_quiet_s=slots.batch.quiet_s,
        asked=asked,
        why_asked=f"since {instance.why_leaving}" if instance.why_leaving else instance.why_asked,
        asked_to_pause=instance.asked_to_pause,
        yielding=instance.turn.yielding,
        yielding_since=instance.turn.yielding_since,
        overdue=instance.turn.overdue if instance.step is None else instance.step.overdue,
        probation_until=instance.turn.probation_until,
        warm_start_at=instance.turn.warm_start_at,
        awake_since=instance.turn.awake_since,
        idle_since=instance.idle_since,
        last_used=record.last_used or float("-inf"),
        in_use_for_s=instance.stats.in_use_for_s,
        is_spare=record.assignment.spare is not None,
        priority=spec.priority,
        always_on=spec.always_on,
        exclusive=spec.exclusive,
        policy=policy,
    )
    return instance.span.adjust(occupant)


def pinned_at_level1(record: InstanceRecord) -> int:
    """The host RAM that the engine takes for its weights at level 1."""
    spec = record.assignment.spec
    weights = (record.assignment.facts.weights_bytes or 0) * spec.rules.parallelism(spec).copies // spec.hosts
    if spec.rules.pins_exactly(record.engine.version):
        return weights
    # PyTorch rounds each pinned tensor up to a power of two, so it may take up to twice the weights.
    return min(max(record.sleep.resident_bytes or 2 * weights, weights), 2 * weights)


def _destination(instance: Instance) -> Level:
    if instance.step:
        return instance.step.level
    if instance.phase in _RISING_OR_UP:
        return Level.ACTIVE
    return instance.record.sleep.depth if instance.phase in (Phase.FALLING_ASLEEP, Phase.ASLEEP) else Level.UNLOADED


def _waiting_since(instance: Instance, is_paused: bool) -> float | None:
    slots = instance.slots
    if (oldest := min(lease.since for lease in slots.held) if is_paused else slots.oldest) is not None:
        # An evicted model goes to the back of the line. Otherwise one with a long backlog would always be first.
        return max(oldest, instance.turn.lost_gpu_at)
    insists = instance.turn.urgent or instance.spec.always_on
    return instance.turn.lost_gpu_at if insists and instance.phase is not Phase.ACTIVE else None


def _why_waiting(instance: Instance) -> str:
    """Requests also wait for an engine that would start without them."""
    record, slots = instance.record, instance.slots
    if record.assignment.replaces and not record.has_run:
        return "to replace an earlier instance"
    if instance.spec.always_on:
        return "since it is always on"
    if slots.has_requests or instance.turn.has_spilled:
        return "for a request"
    return "" if slots.oldest is None else "on request"


def level_of(instance: Instance) -> Level:
    """The level that the instance has reached, as opposed to the one that it is moving to."""
    unloading = instance.phase is Phase.EXITING and not instance.failing
    phase = instance.previous_phase if unloading else instance.phase
    if phase in (Phase.ACTIVE, Phase.FALLING_ASLEEP):
        return Level.ACTIVE
    return instance.record.sleep.depth if phase in (Phase.ASLEEP, Phase.WAKING) else Level.UNLOADED


def status_of(instance: Instance, stranded: bool) -> Status:
    phase, record = instance.phase, instance.record
    if phase is Phase.STOPPED:
        return Status.STOPPED
    if record.leaving:
        return Status.STOPPING
    if phase is Phase.FAILED or (stranded and phase is Phase.PREPARED):
        return Status.ERROR
    if phase in _STARTING or (phase is Phase.UNLOADED and instance.needed):
        return Status.STARTING
    starts_again = phase is Phase.EXITING and (instance.failing or instance.previous_phase is Phase.LAUNCHING)
    return Status.STARTING if starts_again else Status.RUNNING


def report_of(
    instance: Instance,
    base: InstanceReport,
    occupant: Occupant,
    *,
    alias: str,
    no_room: PoolError | None,
    waiting_for: str | None,
    rivals: tuple[str, ...],
    holdup: Holdup,
    now: float,
    contested: bool = False,
) -> InstanceReport:
    record, stats, level = instance.record, instance.stats, level_of(instance)
    # A failure is reported before a lack of room. A mistyped model has no known size, so it would seem merely too
    # large.
    trouble = record.failures.last if instance.phase is Phase.FAILED else no_room or record.failures.last
    return evolve(
        base,
        alias=alias,
        engine_version=record.engine.version,
        warm_up_path=record.engine.warm_up_path,
        capacity=record.slots,
        status=status_of(instance, no_room is not None),
        sleep_level=level,
        level_name=level.name,
        detail=waiting_for or instance.detail or _doing(instance.phase),
        is_fetching=instance.phase is Phase.PREPARING and not record.has_run,
        error=trouble.message if trouble else instance.outage.cause,
        is_failing=instance.outage.cause is not None,
        error_code=trouble.code if trouble else None,
        log_excerpt=record.failures.last.excerpt if record.failures.last else None,
        crashes=record.failures.crashes,
        level2_failed=record.sleep.level2_failed or record.assignment.level2_failed,
        held_bytes=max(occupant.held.values(), default=0),
        can_sleep=occupant.policy.can_sleep,
        ram_to_sleep=occupant.ram_to_sleep if record.has_run else 0,
        stranded=no_room is not None,
        rivals=rivals,
        contested=contested,
        holdup=Holdup.NOTHING if instance.turn.overtime else holdup,
        port=record.engine.port,
        is_open=record.is_open,
        pid=record.engine.process.pid if record.engine.process else None,
        created_at=record.created_at,
        last_used=record.last_used,
        inflight_requests=instance.slots.inflight,
        queued_requests=instance.slots.queued,
        batch_requests=len(instance.slots.batch.running),
        paused_requests=occupant.paused,
        still_serving=record.leaving and instance.turn.overtime,
        busy_share=round(stats.busy_share(now), 3),
        collisions=round(stats.collisions.value(now), 1),
        turn_waits_s=round(stats.turn_waits_s.value(now), 1),
        start_s=record.start_s,
        slots_at_start=record.engine.slots_at_start if record.engine.process else None,
        adapter_rank=record.adapters.rank,
        adapters_pending=bool(record.stale_adapters),
        adapter_error=next(
            (why for name, why in record.adapters.errors.items() if name not in record.stale_adapters), None
        ),
        ttft_last=stats.ttft.last,
        ttft_avg=stats.ttft.average,
        e2e_last=stats.e2e.last,
        e2e_avg=stats.e2e.average,
    )


def _doing(phase: Phase) -> str | None:
    return phase.replace("_", " ") if phase in MOVING or phase is Phase.PREPARING else None
