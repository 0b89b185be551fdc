"""Which definition of a name holds, when the API and several hosts' files can each have one.

Equal definitions merge. A name keeps its definition for as long as any source still has it, and a different
one is refused meanwhile. Refused ones stay submitted, so that a change rolled out to one file after another
takes hold with the last. A definition is also refused while another has its name or one of its adapters'.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from attrs import evolve

from poold.domain.access import KeyView
from poold.domain.errors import Code, PoolError
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.manager.state.keys import merge_keys
from poold.manager.state.records import API, ModelRecord, SplitRecord, TeamRecord, Versioned, with_api
from poold.manager.state.registry import Change, Registry, Table
from poold.models.spec import ModelSpec
from poold.wire.daemons import Submission

Definition = ModelSpec | Split
Sources = tuple[str, ...]
_RecordT = TypeVar("_RecordT", SplitRecord, TeamRecord)


def merge(
    registry: Registry, submissions: Mapping[str, Submission], now: float
) -> tuple[list[Change], dict[str, list[str]]]:
    """The changes that bring the definitions into line with `submissions`, and the refusals by node."""
    merger = _Merger(registry, submissions, now)
    teams = {*registry.teams, *(team.name for each in submissions.values() for team in each.teams)}
    keys, merger.refusals = merge_keys(registry, submissions, teams, now)
    return [*merger.models_and_splits(), *merger.teams(keys), *keys], merger.refusals


class _Merger:
    def __init__(self, registry: Registry, submissions: Mapping[str, Submission], now: float) -> None:
        self.refusals: dict[str, list[str]] = {}
        self._registry = registry
        self._submissions = submissions
        self._now = now

    def models_and_splits(self) -> Iterator[Change]:
        registry = self._registry
        held: dict[str, ModelRecord | SplitRecord] = {**registry.models, **registry.splits}
        claims = self._claims(Definition, registry.models, registry.splits)
        stays = {name for name in claims if name in held and (API in held[name].sources or claims[name])}
        standing = {
            name
            for name in stays
            if API in held[name].sources or any(map(held[name].is_defined_as, claims[name].values()))
        }
        taken = {name: (name, held[name].sources) for name in stays | (held.keys() - claims.keys())}

        def clash(name: str, claim: Definition) -> str | None:
            return next((each for each in _names(claim) if each in taken and taken[each][0] != name), None)

        # Definitions that stay go first, so that a new model cannot take the name of one of their adapters.
        for name in sorted(claims, key=lambda name: name not in standing):
            offers, record = claims[name], held[name] if name in stays else None
            if name not in standing and (free := [each for each in offers.values() if not clash(name, each)]):
                record = self._defined(record, free[0], [node for node, each in offers.items() if each == free[0]])
            agreeing = tuple(sorted(node for node, claim in offers.items() if record and record.is_defined_as(claim)))
            if record:
                # If every new definition is refused, the old one stays, and belongs to the files that submitted them.
                sources = (API, *agreeing) if API in record.sources else agreeing or tuple(sorted(offers))
                record = record if sources == record.sources else evolve(record, sources=sources)
                taken |= dict.fromkeys(_names(record.defined), (name, sources))
            for node in offers.keys() - set(agreeing):
                contested = clash(name, offers[node]) or name
                self._refuse(node, repr(name), taken[contested][1], contested if taken[contested][0] != name else None)
            yield registry.models.change(name, record if isinstance(record, ModelRecord) else None)
            yield registry.splits.change(name, record if isinstance(record, SplitRecord) else None)

    def teams(self, changes: list[Change]) -> Iterator[Change]:
        """Teams have names of their own. One that no file has any more is the API's for as long as it has keys."""
        table = self._registry.teams
        claims = self._claims(Team, table)
        keys = self._registry.keys | {each.key: each.row for each in changes if each.table is self._registry.keys}
        in_use = {key.team for key in keys.values() if isinstance(key, KeyView)} if claims else set()
        for name, offers in claims.items():
            held = table.get(name)
            from_api = held is not None and (API in held.sources or (not offers and name in in_use))
            stands = held and (from_api or held.defined in offers.values())
            defined = held.defined if held and stands else next(iter(offers.values()), None)
            sources = (API,) * from_api + tuple(sorted(node for node, team in offers.items() if team == defined))
            yield table.change(name, TeamRecord(defined=defined, sources=sources) if defined else None)
            for node in offers.keys() - set(sources):
                self._refuse(node, f"The team {name!r}", sources, None)
            for node in held.sources if held and from_api and API not in held.sources else ():
                refusal = (
                    f"The team {name!r} still has keys, so it stays. Move or revoke them, and run `poold teams rm`."
                )
                self.refusals.setdefault(node, []).append(refusal)

    def _claims(self, kind: Any, *tables: Table[Any]) -> dict[str, dict[str, Any]]:
        """By name and node. A name is left as it is if its entry, or that of one of its files, is set aside."""
        claims: dict[str, dict[str, Any]] = {name: {} for table in tables for name in table}
        for node, submission in self._submissions.items():
            for claim in (each for each in submission.definitions if isinstance(each, kind)):
                claims.setdefault(_names(claim)[0], {})[node] = claim
        unread = self._registry.submissions.set_aside.keys() - self._submissions.keys()
        for table in tables:
            for name in (*table.set_aside, *(name for name, each in table.items() if unread & set(each.sources))):
                claims.pop(name, None)
        return claims

    def _defined(self, held: object, claim: Definition, nodes: list[str]) -> ModelRecord | SplitRecord:
        if isinstance(claim, Split):
            return SplitRecord(defined=claim, sources=())
        by = self._where(sorted(nodes))
        if isinstance(held, ModelRecord):
            return held.redefined(claim, by, self._now)
        return ModelRecord(defined=claim, sources=(), created_at=self._now, changed_by=by)

    def _refuse(self, node: str, what: str, holders: Sources, contested: str | None) -> None:
        why = "defines that name differently. Make them equal, or remove one."
        why = f"uses {contested!r} for another model, adapter or split. Rename one." if contested else why
        refusal = f"{what} from {self._where([node])} is refused, since {self._where(holders)} {why}"
        self.refusals.setdefault(node, []).append(refusal)

    def _where(self, sources: Iterable[str]) -> str:
        return " and ".join(self._submissions[each].place if each in self._submissions else API for each in sources)


def _names(definition: Definition | Team) -> tuple[str, ...]:
    """The definition's own name, and then its further ones."""
    return definition.names if isinstance(definition, ModelSpec) else (definition.name,)


def put_by_api(registry: Registry, table: Table[_RecordT], defined: Any, version: int | None) -> Change:
    """For a split or a team. The API may share a file's definition, but not change it."""
    check_version(defined.name, table.get(defined.name), version)
    if held := table.get(defined.name):
        if held.defined != defined:
            check_not_from_a_file(registry, defined.name, held.sources)
    else:
        table.check_room()
    return table.change(defined.name, table.row_type(defined=defined, sources=with_api(held.sources if held else ())))


def check_version(name: str, held: Versioned | None, expected: object) -> None:
    """Refuses a save that was made from an outdated copy. 0 expects the name to be free, and None expects nothing."""
    if expected not in (None, held.version if held else 0):
        news = f"changed meanwhile: it is at version {held.version}. Read it again" if held else "deleted meanwhile"
        problem = "exists already. Edit it instead" if expected == 0 else f"has been {news}"
        raise PoolError(Code.ALIAS_EXISTS, f"{name!r} {problem}.", param="version")


def check_not_from_a_file(registry: Registry, name: str, sources: Sources) -> None:
    if files := registry.files_among(sources):
        message = f"{name!r} is defined in {' and '.join(files)}. Change it there, and reload that poold."
        raise PoolError(Code.FORBIDDEN, message)


def name_clash(registry: Registry, definition: Definition) -> PoolError | None:
    """Models, their aliases, their adapters and splits are all asked for by `model`, so they share their names."""
    for name in _names(definition):
        if holder := holder_of(registry, name, but=definition):
            return PoolError(Code.ALIAS_EXISTS, f"{name!r} already names {holder}. Choose another name.")
    return None


def holder_of(registry: Registry, name: str, but: Definition | None = None) -> str | None:
    """What has the name, apart from the definition that `but` would replace."""
    if name in registry.models.set_aside:
        return "a model that needs a newer poold"
    if name in registry.splits and not isinstance(but, Split):
        return "a split"
    for alias, record in registry.models.items():
        if name in record.defined.names and not (isinstance(but, ModelSpec) and alias == but.alias):
            kind = "an adapter" if name in record.defined.loras else "an alias"
            return "a model" if name == alias else f"{kind} of {alias!r}"
    return None
