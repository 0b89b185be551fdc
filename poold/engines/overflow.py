"""An engine's refusal of a request that does not fit into its context."""

import re
from typing import NamedTuple


class Overflow(NamedTuple):
    context: int
    prompt: int = 0
    """0 if the engine has not counted it. It may be too low, unless `is_exact`."""
    is_exact: bool = True
    blames_output: bool = False
    """The output limit is what does not fit."""

    def lowered(self, limit: int) -> int:
        """The next output limit to try, or 0 if none would help."""
        if not self.blames_output or self.prompt >= self.context:
            return 0
        if limit > self.context and not self.prompt:
            return self.context
        room = self.context - self.prompt
        return room if self.prompt and self.is_exact and room < limit else min(limit, self.context) // 2


def number_in(message: str, pattern: str) -> int:
    """The number that stands for `#` in the pattern, or 0 if the message does not have it."""
    found = re.search(pattern.replace("#", r"(\d{1,9})"), message)
    return int(found[found.lastindex]) if found and found.lastindex else 0
