"""The audit log: one JSON line for each call. It never holds prompts or secrets."""

import asyncio
import logging
import os
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec

from poold.config.telemetry import AuditConfig
from poold.util.tasks import restart_on_error
from poold.util.units import MIB
from poold.util.warn_once import WarnOnce

log = logging.getLogger(__name__)


_FLUSH_AFTER_S = 0.25
_MOST_WAITING = 30_000


class AuditLog:
    """Entries gather in memory and are written by a thread, so that a slow or full disk delays no request."""

    def __init__(self, path: Path, config: AuditConfig) -> None:
        self._path = path
        self.config = config
        self._waiting: list[dict[str, Any]] = []
        self._writer: asyncio.Task[None] | None = None
        self._warning = WarnOnce(log, "The audit log is being written again.")

    def record(self, entry: dict[str, Any]) -> None:
        if not self.config.enabled:
            return
        if len(self._waiting) > _MOST_WAITING:
            self._warning.warn(f"The disk of {self._path} is too slow, so audit lines are being lost.")
            return
        entry["time"] = int(time.time() * 1000) / 1000
        self._waiting.append(entry)
        if self._writer is None:
            self._writer = asyncio.create_task(self._write_until_done())

    async def close(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer], timeout=5)

    @restart_on_error
    async def _write_until_done(self) -> None:
        while self._waiting:
            await asyncio.sleep(_FLUSH_AFTER_S)
            entries, self._waiting = self._waiting, []
            try:
                await asyncio.to_thread(self._append, entries)
            except OSError as error:
                self._warning.warn(f"Audit lines are being lost: {self._path}: {error.strerror}.")
            else:
                self._warning.clear()
        self._writer = None

    def _append(self, entries: list[dict[str, Any]]) -> None:
        lines = _lines_of(entries)
        if self._path.exists() and self._path.stat().st_size + len(lines) > self.config.max_mb * MIB:
            self._rotate()
        with open(self._path, "ab", buffering=0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            end = file.tell()
            if file.write(lines) < len(lines):
                # A partial line would corrupt the next line too.
                file.truncate(end)
                raise OSError(0, "the disk is full")

    def _rotate(self) -> None:
        files = [self._path, *(Path(f"{self._path}.{age}") for age in range(1, self.config.keep + 1))]
        for newer, older in reversed(list(pairwise(files))):
            if newer.exists():
                newer.replace(older)


def _lines_of(entries: list[dict[str, Any]]) -> bytes:
    encode = msgspec.json.Encoder().encode_lines
    try:
        return encode(entries)
    except UnicodeError:
        return encode([{key: _printable(value) for key, value in entry.items()} for entry in entries])


def _printable(value: object) -> object:
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
