"""What routers tell the manager about a canary."""

from attrs import field, frozen

from poold.domain.models.figures import Figures
from poold.wire.canaries.admin import AnswerPair


@frozen(kw_only=True)
class CanaryFigures:
    """From a router, what it has seen since its last report. In the store, the sum of all reports."""

    alias: str
    round: str
    stable: Figures = field(factory=Figures)
    canary: Figures = field(factory=Figures)

    def add(self, other: "CanaryFigures") -> "CanaryFigures":
        self.stable.add(other.stable)
        self.canary.add(other.canary)
        return self


@frozen
class CanaryReport:
    figures: CanaryFigures
    pairs: tuple[AnswerPair, ...] = ()
