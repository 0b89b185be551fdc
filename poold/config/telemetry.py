"""The tables `[audit]`, `[log]`, `[webhook]` and `[tracing]`."""

from enum import StrEnum
from urllib.parse import urlsplit

from attrs import field, frozen

from poold.domain import checks
from poold.domain.checks import positive
from poold.domain.events import EventKind


@frozen(kw_only=True)
class AuditConfig:
    enabled: bool = True
    max_mb: float = field(default=100, validator=positive)
    keep: int = field(default=5, validator=checks.between(1, 1000))
    """The number of rotated files to keep."""


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LoggedRequests(StrEnum):
    NONE = "none"
    FAILED = "failed"
    ALL = "all"


@frozen(kw_only=True)
class LogConfig:
    format: LogFormat = LogFormat.TEXT
    level: LogLevel = LogLevel.INFO
    requests: LoggedRequests = LoggedRequests.FAILED


@frozen(kw_only=True)
class WebhookConfig:
    url: str | None = field(default=None, repr=False, validator=checks.http_url)
    headers: dict[str, str] = field(factory=dict, repr=False, validator=checks.http_headers)
    events: tuple[EventKind, ...] = (
        EventKind.WORKER_LOST,
        EventKind.CRASH_LOOP,
        EventKind.START_FAILED,
        EventKind.ROLLED_BACK,
        EventKind.CANARY_FAILED,
        EventKind.STILL_PENDING,
        EventKind.BUDGET_LOW,
        EventKind.BUDGET_SPENT,
    )
    pending_after_s: float = field(default=300, validator=positive)


@frozen(kw_only=True)
class TracingConfig:
    endpoint: str | None = field(default=None, repr=False, validator=checks.http_url)
    """A receiver of OTLP over HTTP."""
    headers: dict[str, str] = field(factory=dict, repr=False, validator=checks.http_headers)
    sample_ratio: float = field(default=1, validator=checks.between(0, 1))

    @property
    def traces_url(self) -> str | None:
        if self.endpoint is None or urlsplit(self.endpoint).path.strip("/"):
            return self.endpoint
        return f"{self.endpoint.rstrip('/')}/v1/traces"
