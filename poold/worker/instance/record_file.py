"""Instance records on disk."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from attrs import AttrsInstance, define, evolve, fields_dict, frozen

from poold.domain import codec
from poold.engines.registry import FORMAT_1_CONTEXT_REMEDY
from poold.launchers.registry import can_adopt
from poold.store.files import DamagedFile, StateFiles
from poold.util.warn_once import WarnOnce
from poold.wire.messages import ByAlias
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import AdapterRecord, EngineRecord, FailureRecord, InstanceRecord, SleepRecord

log = logging.getLogger(__name__)

# The stored format is flat. Each field of a part has its own name there, unless it is named here.
_PARTS: dict[str, type[AttrsInstance]] = {
    "engine": EngineRecord,
    "sleep": SleepRecord,
    "adapters": AdapterRecord,
    "failures": FailureRecord,
}
_STORED_AS = {
    ("engine", "version"): "engine_version",
    ("engine", "slots"): "engine_slots",
    ("adapters", "rank"): "adapter_rank",
    ("adapters", "given"): "adapters",
    ("adapters", "errors"): "adapter_errors",
    ("adapters", "past"): "past_adapters",
    ("failures", "last"): "trouble",
}


@define(kw_only=True)
class StoredRecord(InstanceRecord):
    @staticmethod
    def respell(flat: dict[str, Any]) -> dict[str, Any]:
        if flat.get("engine_fits_context"):
            flat = flat | {"remedies": flat.get("remedies", {}) | dict([FORMAT_1_CONTEXT_REMEDY])}
        return flat | {
            part: {name: flat[key] for name in fields_dict(kind) if (key := _STORED_AS.get((part, name), name)) in flat}
            for part, kind in _PARTS.items()
        }


def _flat(record: InstanceRecord) -> dict[str, Any]:
    written: dict[str, Any] = codec.write(record)
    parts = {part: written.pop(part) for part in _PARTS}
    return written | {_STORED_AS.get((part, name), name): each for part in parts for name, each in parts[part].items()}


class RecordFile:
    def __init__(self, path: Path, files: StateFiles) -> None:
        self._path = path
        self._files = files
        self.failure: str | None = None
        """Why the last save failed, if it did."""
        self._saved: InstanceRecord | None = None
        self._warning = WarnOnce(log, f"{path} is being written again.")

    async def create(self, record: InstanceRecord) -> None:
        """Raises `OSError`."""
        self._saved = evolve(record)
        await self._files.write(self._path, _flat(self._saved))

    async def save(self, record: InstanceRecord) -> None:
        """A failure is only logged, since a full disk must not stop the engine from serving."""
        snapshot = evolve(record)
        if snapshot == self._saved or snapshot.phase is Phase.STOPPED:
            return
        durable = self._saved is None or self._saved.assignment != snapshot.assignment
        self._saved = snapshot
        try:
            await self._files.write(self._path, _flat(snapshot), durable=durable, essential=True)
        except OSError as error:
            self._saved = None
            self.failure = f"{self._path} cannot be written: {error.strerror or 'the disk does not answer'}."
            self._warning.warn(f"{self.failure} A restart may reload that model.")
        else:
            self.failure = None
            self._warning.clear()

    async def remove(self) -> None:
        with suppress(OSError):
            await self._files.remove(self._path)


async def read_records(folder: Path, files: StateFiles) -> list[InstanceRecord]:
    """The oldest record comes first. Raises `StartupError`."""
    paths = await asyncio.to_thread(lambda: list(folder.glob("*.json")))
    records = [record for path in paths if (record := await _read_if_usable(path, files))]
    return sorted(records, key=lambda record: record.created_at)


@frozen
class _OfModel:
    spec: ByAlias


@frozen
class _Outline:
    """What any poold can read of a record."""

    assignment: _OfModel


async def _read_if_usable(path: Path, files: StateFiles) -> InstanceRecord | None:
    """A newer poold may have written it, with an engine, a state or a launcher that this one lacks."""
    with suppress(DamagedFile):
        record = await files.read(path, StoredRecord)
        if record is None or record.engine.process is None or can_adopt(record.engine.process):
            return record
    if outline := await files.read(path, _Outline):
        name = outline.assignment.spec.alias
        log.warning("An instance of %s needs a newer poold. Its record and its engine are left as they are.", name)
    return None
