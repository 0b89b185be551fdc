"""A canary's instances. They have the model's own name, and are reconciled like those of a second model."""

import math
from collections.abc import Callable, Sequence

from attrs import evolve

from poold.manager.scheduling.autoscaler import Scale
from poold.manager.scheduling.placement import Survey
from poold.manager.scheduling.plan import ModelSnapshot, Plan, Stop
from poold.manager.scheduling.reconciler import reconcile
from poold.manager.state.records import ModelRecord
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec


def reconcile_canary(
    stable: ModelSnapshot,
    record: ModelRecord,
    instances: Sequence[InstanceReport],
    survey: Callable[[ModelSpec], Survey | None],
) -> Plan:
    if snapshot := canary_snapshot(stable, record, instances, survey):
        return reconcile(snapshot)
    return Plan(stop=[Stop(each, "its canary has ended") for each in instances])


def canary_snapshot(
    stable: ModelSnapshot,
    record: ModelRecord,
    instances: Sequence[InstanceReport],
    survey: Callable[[ModelSpec], Survey | None],
) -> ModelSnapshot | None:
    """None unless it needs engines. It gets the share of the model's replicas that it has of the sessions."""
    canary, candidate = record.running_canary, record.candidate
    if not (canary and candidate) or canary.shares_engines:
        return None
    replicas = min(math.ceil(max(stable.scale.replicas, 1) * canary.percent / 100), candidate.spec.most_replicas)
    return evolve(
        stable,
        record=candidate,
        instances=instances,
        scale=Scale(replicas=replicas, needed_at=0),
        survey=lambda: survey(candidate.spec),
        may_improve=False,
        batch_replicas=0,
    )
