"""The report on what the models and the GPUs did."""

from typing import Any

from attrs import frozen

from poold.wire.views import TimeRange


@frozen(kw_only=True)
class ReportQuery(TimeRange):
    """By default, the last seven days."""

    advice: bool = True
    """Advice takes a call to every host."""


@frozen(kw_only=True)
class Waits:
    cause: str
    held_by: str | None
    why: str
    requests: int
    wait_s: float


@frozen(kw_only=True)
class TeamShare:
    team: str | None
    requests: int
    cost: float


@frozen(kw_only=True)
class ModelFigures:
    model: str
    requests: int
    failed: int
    """Those that got an error. A client that left is no failure."""
    awake_gpu_hours: float
    busy_gpu_hours: float
    """With at least one request in the engine."""
    prompt_tokens: int
    completion_tokens: int
    cost: float
    waited: int
    wait_s: float
    waits: tuple[Waits, ...]
    """The longest first."""
    teams: tuple[TeamShare, ...]


@frozen(kw_only=True)
class GpuFigures:
    """An hour counts once, however many models shared the GPU in it."""

    worker_id: str
    index: int
    awake_gpu_hours: float
    busy_gpu_hours: float
    requests: int
    failed: int
    wait_s: float
    models: tuple[str, ...]


@frozen(kw_only=True)
class TargetFigures:
    split: str
    model: str
    requests: int
    failed: int


@frozen(kw_only=True)
class StepFigures:
    began: float
    requests: int
    failed: int
    awake_gpu_hours: float
    busy_gpu_hours: float


@frozen(kw_only=True)
class Advice:
    kind: str
    models: tuple[str, ...]
    message: str
    evidence: str
    command: str


@frozen(kw_only=True)
class PoolReport:
    since: float
    until: float
    """Both are widened to whole hours where only hourly totals are left."""
    models: tuple[ModelFigures, ...]
    gpus: tuple[GpuFigures, ...]
    teams: tuple[TeamShare, ...]
    splits: tuple[TargetFigures, ...]
    step_s: int
    steps: tuple[StepFigures, ...]
    """Those in which nothing happened are left out."""
    advice: tuple[Advice, ...] = ()
    warnings: tuple[str, ...] = ()


@frozen
class Tuning:
    settings: dict[str, dict[str, Any]]
    """Those of the leading manager's settings that a simulation needs, by table."""
