"""The request and the report of `poold verify`."""

from enum import StrEnum
from typing import Any

from attrs import field, frozen


@frozen(kw_only=True)
class VerifyRequest:
    model: str | None = None
    """The alias of a model on this host. By default, it is the smallest."""
    source: dict[str, Any] | None = None
    """The fields of the spec to use if the host has no such model."""
    changes: dict[str, Any] = field(factory=dict)


class CheckResult(StrEnum):
    OK = "ok"
    FAILED = "failed"
    NOT_CHECKED = "not checked"


@frozen
class Check:
    step: str
    outcome: CheckResult
    detail: str = ""
    seconds: float | None = None


@frozen
class Figure:
    name: str
    measured: int | None
    assumed: int | None
    unit: str = "bytes"


@frozen(kw_only=True)
class VerifyReport:
    setting: dict[str, str]
    """The model, the devices and the versions."""
    checks: tuple[Check, ...]
    figures: tuple[Figure, ...]

    @property
    def passed(self) -> bool:
        return all(each.outcome is not CheckResult.FAILED for each in self.checks)
