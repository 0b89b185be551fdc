"""What an admin asks about a canary, and gets back."""

from typing import Any

from attrs import field, frozen

from poold.domain import checks
from poold.models.instance import InstanceReport
from poold.models.spec import ModelSpec
from poold.wire.messages import ModelStatus


@frozen(kw_only=True)
class CanaryRequest:
    alias: str
    changes: dict[str, Any] = field(factory=dict)
    """As for a change of the model. Leave it out to change only the rest of a canary that runs."""
    percent: float | None = field(
        default=None, validator=checks.must_be("above 0 and at most 100", lambda percent: 0 < percent <= 100)
    )
    """Its share of the sessions. A new canary gets 5."""
    mirror: bool | None = None
    """Clients get only the stable version's answers, and the canary gets copies of their requests."""


@frozen
class Spread:
    median: float | None
    p95: float | None


@frozen(kw_only=True)
class SideView:
    status: ModelStatus
    error: str | None
    instances: tuple[InstanceReport, ...]
    requests: int
    failed: int
    cost: float
    wait_s: Spread
    ttft_s: Spread
    duration_s: Spread
    tokens_per_s: Spread
    reply_tokens: Spread


@frozen(kw_only=True)
class CanaryView:
    alias: str
    percent: float
    mirror: bool
    started_at: float
    spec: ModelSpec
    changed: tuple[str, ...]
    """The fields in which `spec` differs from the model's."""
    stable: SideView
    canary: SideView
    confidence: dict[str, float | None]
    """For `failed` and each measure: how sure it is that the two differ, from 0 to 1. Null with too few requests."""
    warnings: tuple[str, ...] = ()


@frozen(kw_only=True)
class AnswerPair:
    """Long texts are shortened."""

    time: float
    request_id: str
    request: str
    stable: str
    canary: str


@frozen
class AnswerPairs:
    pairs: tuple[AnswerPair, ...]
