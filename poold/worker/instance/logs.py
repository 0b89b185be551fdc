"""An engine's log file.

The engine writes to it directly, so that logging survives a restart of poold. Everything here blocks.
"""

import os
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from poold.launchers.keys import without_engine_keys

_LAUNCH_MARK = "==> poold launches this engine"
_DIAGNOSIS_BYTES = 256 * 1024
_PAGE_BYTES = 1024 * 1024
_OLD_LOGS_KEPT = 20


class EngineLog:
    def __init__(self, folder: Path, alias: str, instance_id: str) -> None:
        self.path = folder / f"{quote(alias, safe='')[:150]}.{quote(instance_id, safe='')[:50]}.log"

    def mark_launch(self, command: str) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.note(f"{_LAUNCH_MARK} at {time.strftime('%F %T')}: {command!r}")

    def note_failure(self, cause: str) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.note(f"==> ERROR at {time.strftime('%F %T')}: {cause}")

    def note(self, line: str) -> None:
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{line}\n")

    def since_launch(self) -> str:
        data, _ = self._read_from(0, _DIAGNOSIS_BYTES)
        text = data.decode(errors="replace")
        return text.rpartition(_LAUNCH_MARK)[2].partition("\n")[2]

    def lines(self, count: int, offset: int | None) -> tuple[list[str], int]:
        """The last `count` whole lines or all that follow `offset`, and the offset to go on from."""
        data, end = self._read_from(offset or 0, _PAGE_BYTES)
        whole = data[: data.rfind(b"\n") + 1]
        # A progress bar redraws its line, and only its last state matters.
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in whole.decode(errors="replace").split("\n")[:-1]]
        return lines if offset is not None else lines[max(len(lines) - count, 0) :], end - len(data) + len(whole)

    def limit(self, max_bytes: int) -> None:
        """Keep the newest part as a ".1" file. The engine holds the log open, so it is emptied, not renamed."""
        with suppress(OSError), self.path.open("r+b") as file:
            if file.seek(0, os.SEEK_END) > max_bytes / 2:
                file.seek(-(max_bytes // 2), os.SEEK_END)
                with suppress(OSError), Path(f"{self.path}.1").open("wb") as older:
                    shutil.copyfileobj(file, older)
                file.truncate(0)

    def _read_from(self, offset: int, most: int) -> tuple[bytes, int]:
        try:
            with self.path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                start = file.seek(max(offset if offset <= size else 0, size - most))
                data = without_engine_keys(file.read(most))
                return data, start + len(data)
        except OSError:
            return b"", 0


def remove_old_logs(folder: Path, in_use: Collection[Path]) -> None:
    """Keeps the logs of the last few removed instances, since they may explain a failure."""
    with suppress(OSError):
        unused = sorted((path for path in folder.glob("*.log") if path not in in_use), key=os.path.getmtime)
        for path in unused[:-_OLD_LOGS_KEPT]:
            path.unlink()
            Path(f"{path}.1").unlink(missing_ok=True)
