"""One name for several weighted models."""

import hashlib
import math
import random

from attrs import field, frozen

from poold.domain import checks
from poold.domain.checks import FieldError
from poold.domain.codec import OMIT_IF_EMPTY
from poold.domain.presets import Preset, check_preset


@frozen(kw_only=True)
class Split:
    name: str = field(validator=checks.name)
    targets: dict[str, float] = field(validator=checks.names)
    defaults: Preset = field(factory=dict, validator=check_preset, metadata=OMIT_IF_EMPTY)
    overrides: Preset = field(factory=dict, validator=check_preset, metadata=OMIT_IF_EMPTY)
    """Both are as in a model's spec, and win over the model's own."""

    def __attrs_post_init__(self) -> None:
        if any(weight < 0 for weight in self.targets.values()) or not any(self.targets.values()):
            raise FieldError("targets", "must give each model a weight of 0 or more, and one a weight above 0")
        if self.name in self.targets:
            raise FieldError("targets", "must not hold the split's own name")

    def choose(self, session: str | None) -> str:
        """Weighted rendezvous hashing: all routers agree, and a changed weight moves as few users as it can."""
        weighted = [target for target, weight in self.targets.items() if weight]
        return min(weighted, key=lambda target: -math.log(self._draw(session, target)) / self.targets[target])

    def _draw(self, session: str | None, target: str) -> float:
        if session is None:
            return 1 - random.random()
        seed = f"{self.name}\0{target}\0{session}".encode(errors="surrogateescape")
        return (int.from_bytes(hashlib.blake2b(seed, digest_size=6).digest()) + 1) / (1 << 48)
