"""Arranges the totals of a time by model, GPU, team and split."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from poold.domain.quotas import rounded
from poold.store.history.totals import ALL_MODELS, Total, TotalKind, Totals
from poold.util.units import HOUR_S
from poold.wire.history import report as r
from poold.wire.history.requests import explained
from poold.wire.messages import WorkerView


def report_of(totals: Totals, models: Iterable[str], workers: Iterable[WorkerView]) -> r.PoolReport:
    """The present models and GPUs are listed even if they did nothing."""
    by_model: dict[str, list[Total]] = defaultdict(list, {alias: [] for alias in models})
    by_gpu = defaultdict[tuple[str, int], list[Total]](list)
    by_gpu.update({(worker.worker_id, gpu.index): [] for worker in workers for gpu in worker.gpu_info})
    for each in totals.sums:
        if each.model != ALL_MODELS:
            by_model[each.model].append(each)
        if each.kind in (TotalKind.AWAKE, TotalKind.BUSY, TotalKind.SERVED):
            by_gpu[each.name, int(each.detail)].append(each)
    return r.PoolReport(
        since=totals.since,
        until=totals.until,
        models=tuple(_model(name, sums) for name, sums in sorted(by_model.items())),
        gpus=tuple(_gpu(*place, sums) for place, sums in sorted(by_gpu.items())),
        teams=_teams(each for each in totals.sums if each.model),
        splits=tuple(
            r.TargetFigures(split=each.name, model=each.model, requests=each.requests, failed=each.failed)
            for each in _of(TotalKind.SPLIT, totals.sums)
            if each.model
        ),
        step_s=totals.step_s,
        steps=tuple(
            r.StepFigures(
                began=began, requests=count, failed=failed, awake_gpu_hours=up / HOUR_S, busy_gpu_hours=busy / HOUR_S
            )
            for began, count, failed, up, busy in totals.steps
        ),
    )


def _model(name: str, sums: Sequence[Total]) -> r.ModelFigures:
    served, waits = _of(TotalKind.TEAM, sums), sorted(_of(TotalKind.CAUSE, sums), key=lambda each: -each.seconds)
    return r.ModelFigures(
        model=name,
        requests=sum(each.requests for each in served),
        failed=sum(each.failed for each in served),
        awake_gpu_hours=_hours(TotalKind.AWAKE, sums),
        busy_gpu_hours=_hours(TotalKind.BUSY, sums),
        prompt_tokens=round(sum(each.prompt_tokens for each in served)),
        completion_tokens=round(sum(each.completion_tokens for each in served)),
        cost=rounded(sum(each.cost for each in served)),
        waited=sum(each.requests for each in waits),
        wait_s=round(sum(each.seconds for each in waits), 3),
        waits=tuple(
            r.Waits(
                cause=each.name,
                held_by=each.detail or None,
                why=explained(each.name, each.detail),
                requests=each.requests,
                wait_s=round(each.seconds, 3),
            )
            for each in waits
        ),
        teams=_teams(served),
    )


def _gpu(worker_id: str, index: int, sums: Sequence[Total]) -> r.GpuFigures:
    whole, served = [each for each in sums if each.model == ALL_MODELS], _of(TotalKind.SERVED, sums)
    return r.GpuFigures(
        worker_id=worker_id,
        index=index,
        awake_gpu_hours=_hours(TotalKind.AWAKE, whole),
        busy_gpu_hours=_hours(TotalKind.BUSY, whole),
        requests=sum(each.requests for each in served),
        failed=sum(each.failed for each in served),
        wait_s=round(sum(each.seconds for each in served), 3),
        models=tuple(sorted({each.model for each in sums} - {ALL_MODELS})),
    )


def _teams(sums: Iterable[Total]) -> tuple[r.TeamShare, ...]:
    by_team = defaultdict(list)
    for each in _of(TotalKind.TEAM, sums):
        by_team[each.name].append(each)
    return tuple(
        r.TeamShare(team=team or None, requests=sum(t.requests for t in own), cost=rounded(sum(t.cost for t in own)))
        for team, own in sorted(by_team.items())
    )


def _of(kind: TotalKind, sums: Iterable[Total]) -> list[Total]:
    return [each for each in sums if each.kind == kind]


def _hours(kind: TotalKind, sums: Iterable[Total]) -> float:
    return round(sum(each.seconds for each in _of(kind, sums)) / HOUR_S, 8)
