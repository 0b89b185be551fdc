"""The audit of changes. An entry is stored in the same commit as its change, so no edit can leave it out."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import msgspec
from attrs import evolve

from poold.domain import codec
from poold.domain.access import KeyView
from poold.domain.models.arguments import without_arguments
from poold.manager.state.records import (
    AccessRecord,
    InviteRecord,
    JoinedHost,
    ModelRecord,
    SplitRecord,
    TeamRecord,
    WorkerRecord,
)
from poold.store.base import Store
from poold.wire.access.audit import AuditedChange, AuditList, AuditQuery
from poold.wire.access.people import Person

TABLE = "audit"
KEPT = 50_000
FROM_A_FILE = "a config file"
_COUNT = f"{TABLE}/count"
_PAGE = 500
_LONGEST_VALUE = 2000

_decode = msgspec.json.Decoder(AuditedChange).decode


class Cause(NamedTuple):
    actor: str = "poold"
    via: str = ""
    verb: str | None = None
    """By default "add", "change" or "remove"."""


BY_POOLD = Cause()


class _Subject(NamedTuple):
    """What the audit tells of a stored row."""

    kind: str
    name: str
    fields: dict[str, Any]
    shown: dict[str, Any] | None = None
    """In place of `fields`, if those hold secrets."""


class ChangeAudit:
    def __init__(self, store: Store) -> None:
        self.listeners: list[Callable[[AuditedChange], None]] = []
        self._store = store
        self._count = 0
        self._causes: dict[object, Cause] = {}

    async def load(self) -> None:
        self._count = int((await self._store.read_keys([_COUNT])).get(_COUNT, 0))

    @contextmanager
    def caused_by(self, cause: Cause) -> Iterator[None]:
        """This holds for the present task alone. What that sets off, such as a rollback, is poold's own doing."""
        task, outer = asyncio.current_task(), self.cause
        self._causes[task] = cause
        try:
            yield
        finally:
            self._causes[task] = outer
            if outer is BY_POOLD:
                del self._causes[task]

    @property
    def cause(self) -> Cause:
        return self._causes.get(asyncio.current_task(), BY_POOLD)

    async def commit(self, entries: dict[str, bytes | None], changes: list[AuditedChange], *, essential: bool) -> None:
        """Store `entries` together with the audit of them. Only one commit may run at a time."""
        count = self._count + len(changes)
        audit: dict[str, bytes | None] = {_COUNT: b"%d" % count} if changes else {}
        for number, change in enumerate(changes, self._count):
            audit[_key_of(number)] = msgspec.json.encode(change)
            if number >= KEPT:
                audit[_key_of(number - KEPT)] = None
        await self._store.commit(entries | audit, essential=essential)
        self._count = count
        for listener, change in product(self.listeners, changes):
            listener(change)

    async def search(self, query: AuditQuery) -> AuditList:
        found: list[AuditedChange] = []
        for end in range(self._count, max(self._count - KEPT, 0), -_PAGE):
            stored = await self._store.read_range(_key_of(max(end - _PAGE, 0)), _key_of(end))
            page = list(map(_decode, stored.values()))
            found[:0] = filter(query.matches, page)
            if len(found) >= query.limit or (page and page[0].time < (query.since or 0)):
                break
        return AuditList(tuple(found[-query.limit :]))


def entry_for(cause: Cause, action: str, subject: str, after: dict[str, Any] | None = None) -> AuditedChange:
    return AuditedChange(
        time=time.time(), actor=cause.actor, via=cause.via, action=action, subject=subject, after=after
    )


def entries_for(cause: Cause, rows: Iterable[tuple[str, object, object]]) -> list[AuditedChange]:
    """`rows` are keys, each with its old and its new row. A subject may move from one key to another."""
    sides: dict[tuple[str, str], list[_Subject | None]] = {}
    for key, *old_and_new in rows:
        for side, row in enumerate(old_and_new):
            if subject := _subject_of(key, row):
                sides.setdefault((subject.kind, subject.name), [None, None])[side] = subject
    entries = []
    for (kind, name), (old, new) in sides.items():
        before, after = old.fields if old else {}, new.fields if new else {}
        changed = [each for each in before | after if before.get(each) != after.get(each)]
        # Nobody has asked for a host to join, or for the pool to stay closed after its last key.
        if (changed or not new) if old else kind not in ("worker", "access"):
            verb = "add" if not old else (cause.verb or "change") if new or kind == "access" else "remove"
            entry = entry_for(cause, f"{kind}.{verb}", name, _shown(new, changed))
            entries.append(evolve(entry, before=_shown(old, changed)))
    return entries


def _subject_of(key: str, row: object) -> _Subject | None:
    brief = codec.write_briefly
    match row:
        case ModelRecord():
            state = {
                "stopped": row.stopped or None,
                "pin": row.pin and brief(row.pin),
                "restarts": row.generation or None,
                "canary": _canary_of(row),
            }
            shown = without_arguments(row.defined.without_secrets())
            return _Subject("model", key, brief(row.defined) | state, brief(shown) | state)
        case SplitRecord() | TeamRecord():
            return _Subject("split" if isinstance(row, SplitRecord) else "team", key, brief(row.defined))
        case KeyView():
            return _Subject("key", row.name, brief(evolve(row, hint="", created_at=0, sources=(), version=1)))
        case Person():
            return _Subject("person", row.name, {"role": row.role, "team": row.team})
        case WorkerRecord():
            fields = brief(row)
            return _Subject("worker", key, {each: fields[each] for each in fields.keys() - {"worker_url", "lost"}})
        case JoinedHost():
            return _Subject("host", key, brief(row))
        case InviteRecord():
            return _Subject("invite", key[:8], brief(row))
        case AccessRecord():
            return _Subject("access", key, {"closed": row.closed or None})
    return None


def _canary_of(record: ModelRecord) -> dict[str, Any] | None:
    if (canary := record.running_canary) is None:
        return None
    shown = codec.write(without_arguments(canary.defined.without_secrets()))
    changes = {name: shown[name] for name in canary.defined.differences_from(record.defined)}
    return {"percent": canary.percent, "mirror": canary.mirror, "changes": changes}


def _shown(subject: _Subject | None, changed: list[str]) -> dict[str, Any] | None:
    if subject is None:
        return None
    fields = subject.shown or subject.fields
    texts = {name: msgspec.json.encode(fields.get(name)).decode() for name in changed}
    return {
        name: fields.get(name) if len(text) <= _LONGEST_VALUE else f"{text[:200]}..." for name, text in texts.items()
    }


def _key_of(number: int) -> str:
    return f"{TABLE}/{number:012d}"
