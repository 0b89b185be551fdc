"""A canary's instances. They have the model's own name, and are reconciled like those of a second model."""

import math
from collections.abc import Callable, Sequence

from attrs import evolve

from poold.manager.scheduling.autoscaler import Scale
from poold.manager.scheduling.placement import Survey
from poold.manager.scheduling.reconciler import ModelSnapshot, Plan, Stop, reconcile
from poold.manager.state.records import ModelRecord
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec


def reconcile_canary(
    stable: ModelSnapshot,
    record: ModelRecord,
    instances: Sequence[InstanceReport],
    survey: Callable[[ModelSpec], Survey | None],
) -> Plan:
    """The canary gets the share of the model's replicas that it has of the sessions."""
    canary, candidate = record.canary, record.candidate
    assert canary and candidate
    if canary.ended or canary.shares_engines:
        return Plan(stop=[Stop(each, "its canary has ended") for each in instances])
    replicas = min(math.ceil(max(stable.scale.replicas, 1) * canary.percent / 100), candidate.spec.most_replicas)
    return reconcile(
        evolve(
            stable,
            record=candidate,
            instances=instances,
            scale=Scale(replicas=replicas, needed_at=0),
            survey=lambda: survey(candidate.spec),
            may_improve=False,
            batch_replicas=0,
        )
    )
