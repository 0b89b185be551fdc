"""What poold notes beside a commit in the Hub's cache: which files it downloaded, who needs them, and their last use.

The notes lie in the cache itself, so that they hold for all hosts that share it. Every function here blocks.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from poold.util.units import DAY_S

MARKS = ".poold"
NEED_LASTS_S = 7 * DAY_S
"""A host that is gone for good does not keep weights for ever."""


class Marks:
    def __init__(self, repository: Path, commit: str) -> None:
        self.folder = repository / MARKS / commit
        self._files = self.folder / "downloaded"

    def add_downloads(self, names: Iterable[str]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._files.open("a", encoding="utf-8") as file:
            file.writelines(f"{name}\n" for name in names)

    def downloads(self) -> set[str]:
        with suppress(OSError):
            return set(self._files.read_text("utf-8").splitlines())
        return set()

    def last_used(self) -> float | None:
        with suppress(OSError):
            return self._files.stat().st_mtime
        return None

    def note_use(self, at: float) -> None:
        with suppress(OSError):
            if at > (self.last_used() or at):
                os.utime(self._files, (at, at))

    def set_needed(self, node: str, needed: bool) -> None:
        """This does nothing to weights that poold has not downloaded, since they have no folder here."""
        with suppress(OSError):
            self._need_of(node).touch() if needed else self._need_of(node).unlink()

    def is_needed_elsewhere(self, node: str) -> bool:
        others = set(self.folder.glob("needed-by-*")) - {self._need_of(node)}
        return any(time.time() - each.stat().st_mtime < NEED_LASTS_S for each in others)

    def _need_of(self, node: str) -> Path:
        return self.folder / f"needed-by-{quote(node, safe='')}"
