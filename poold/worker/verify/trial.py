"""Sets up a temporary copy of a model where it disturbs nobody, and clears it away afterwards."""

import asyncio
import secrets
from contextlib import suppress

from attrs import evolve

from poold.domain import codec
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.parts import SleepOverrides
from poold.models.instance import Assignment, new_instance_id
from poold.models.spec import ModelSpec
from poold.sizing.fitting import emptied, fit, spaces_of
from poold.util.tasks import within
from poold.wire.verification import VerifyReport, VerifyRequest
from poold.worker.instance.instance import Instance
from poold.worker.instance.lifecycle import Phase
from poold.worker.verify.steps import Steps
from poold.worker.worker import Worker

_IN_USE_FOR_S = 60
_RESTORE_TIMEOUT_S = 120
_ONLY_WHEN_ASKED = SleepOverrides(
    level1_after_s=0, level2_after_s=0, unload_after_s=0, min_awake_s=0, allow_level2=True
)


async def verify(worker: Worker, request: VerifyRequest) -> VerifyReport:
    spec = _copy_of(_chosen_spec(worker, request))
    if spec.rules.is_remote:
        raise invalid("That model is a remote service, so this host has nothing of it to verify.")
    if spec.hosts > 1:
        raise invalid("That model spans hosts, and a check runs on one. Verify a smaller model on each.")
    facts = await worker.inspect(spec)
    assignment = Assignment(id=new_instance_id(), spec=spec, facts=facts, allocation=_allocate(worker, spec, facts))
    neighbours = [
        each
        for each in worker.supervisor.instances.values()
        if each.phase is Phase.ACTIVE
        and set(each.record.assignment.allocation.devices) & set(assignment.allocation.devices)
    ]
    instance = await worker.add_temporary(assignment)
    try:
        report = await Steps(worker, instance).run()
    finally:
        # None of this waits, so it is done also if the caller has left.
        instance.retire()
        for each in neighbours:
            each.want()
    await worker.supervisor.stop(instance)
    with suppress(TimeoutError):
        await within(asyncio.gather(*map(_until_back, neighbours)), _RESTORE_TIMEOUT_S)
    return report


def _chosen_spec(worker: Worker, request: VerifyRequest) -> ModelSpec:
    here = sorted((each.record.assignment for each in worker.supervisor.instances.values()), key=_size)
    known = {each.spec.alias: each.spec for each in here if request.model or not each.spec.rules.is_foreign}
    if spec := known.get(request.model) if request.model else next(iter(known.values()), None):
        fields = codec.write_briefly(spec)
    elif request.source:
        fields = request.source
    else:
        lacking = (
            f"has no model {shown(request.model)}.{did_you_mean(request.model, known)}"
            if request.model
            else "has no model."
        )
        raise invalid(f"This host {lacking} Name a Hub id or a path, such as Qwen/Qwen3-0.6B.")
    return codec.read_strictly(fields | request.changes, ModelSpec)


def _size(assignment: Assignment) -> tuple[int, float]:
    return len(assignment.allocation.devices), assignment.allocation.fraction


def _copy_of(spec: ModelSpec) -> ModelSpec:
    """The copy and its adapters get names of their own, so that no client's request reaches them."""
    alias = f"verify-{secrets.token_hex(3)}"
    loras = {f"{alias}-{at}": source for at, source in enumerate(spec.loras.values())}
    return evolve(
        spec,
        alias=alias,
        loras=loras,
        always_on=False,
        awake_hours=(),
        exclusive=False,
        fallbacks=(),
        spill_after_s=None,
        aliases=(),
        sleep=_ONLY_WHEN_ASKED,
    )


def _allocate(worker: Worker, spec: ModelSpec, facts: ModelFacts) -> Allocation:
    host, recently = worker.report(), worker.supervisor.now() - _IN_USE_FOR_S
    if host.problem:
        raise PoolError(Code.RESOURCE_INSUFFICIENT, host.problem)
    # A model that is too large in any case gets the usual error.
    fit(spec, facts, emptied(spaces_of(host)), host.worker_id)
    in_use = {
        name for name, each in host.instances.items() if each.load or (each.awake and (each.last_used or 0) > recently)
    }
    kept = {name: evolve(each, always_on=each.always_on or name in in_use) for name, each in host.instances.items()}
    try:
        return fit(spec, facts, spaces_of(evolve(host, instances=kept)), host.worker_id).allocation
    except PoolError:
        message = "There is no room beside the models that are in use, exclusive or always_on."
        raise PoolError(Code.RESOURCE_INSUFFICIENT, f"{message} Try later, or name a smaller model.") from None


async def _until_back(instance: Instance) -> None:
    await instance.changes.until(lambda: not instance.record.wanted or instance.record.leaving or instance.failing)
