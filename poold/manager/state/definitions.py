"""Which definition of a name holds, when the API and several hosts' files can each have one.

Equal definitions merge. A name keeps its definition for as long as any source still has it, and a different
one is refused meanwhile. Refused ones stay submitted, so that a change rolled out to one file after another
takes hold with the last. A definition is also refused while another has its name or one of its adapters'.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import evolve

from poold.domain.errors import Code, PoolError
from poold.domain.models.spec import ModelSpec
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.domain.wire.messages import Submission
from poold.manager.state.records import API, ModelRecord, SplitRecord, TeamRecord
from poold.manager.state.registry import Change, Registry, Table

Definition = ModelSpec | Split
Sources = tuple[str, ...]


def merge(
    registry: Registry, submissions: Mapping[str, Submission], now: float
) -> tuple[list[Change], dict[str, list[str]]]:
    """The changes that bring models and splits into line with `submissions`, and the refusals by node."""
    held: dict[str, ModelRecord | SplitRecord] = {**registry.models, **registry.splits}
    claims: dict[str, dict[str, Definition]] = {name: {} for name in held}
    for node, submission in submissions.items():
        submitted: tuple[Definition, ...] = (*submission.models, *submission.splits)
        for claim in submitted:
            claims.setdefault(_names(claim)[0], {})[node] = claim
    for name in _unreadable(registry, submissions, registry.models, registry.splits):
        claims.pop(name, None)
        held.pop(name, None)
    from_api = {name for name, record in held.items() if API in record.sources}
    standing = {name for name, record in held.items() if name in from_api or record.defined in claims[name].values()}
    taken = {name: (name, record.sources) for name, record in held.items() if name in from_api or claims[name]}
    changes: list[Change] = []
    refusals: dict[str, list[str]] = {}

    def clash(name: str, claim: Definition) -> str | None:
        return next((each for each in _names(claim) if each in taken and taken[each][0] != name), None)

    def where(source: str) -> str:
        return f"{submissions[source].origin} on {source}" if source in submissions else API

    def refuse(node: str, name: str, contested: str) -> None:
        holders = " and ".join(map(where, taken[contested][1]))
        if taken[contested][0] == name:
            why = "defines that name differently. Make them equal, or remove one."
        else:
            why = f"uses {contested!r} for another model, adapter or split. Rename one."
        refusals.setdefault(node, []).append(f"{name!r} from {where(node)} is refused, since {holders} {why}")

    # Definitions that stay go first, so that a new model cannot take the name of one of their adapters.
    for name in sorted(claims, key=lambda name: name not in standing):
        offers = claims[name]
        old = held[name].defined if name in held and (name in from_api or offers) else None
        free = (claim for claim in offers.values() if not clash(name, claim))
        defined = old if name in standing else next(free, old)
        agreeing = tuple(sorted(node for node, claim in offers.items() if claim == defined))
        # If every new definition is refused, the old one stays, and belongs to the files that submitted them.
        sources = (API, *agreeing) if name in from_api else agreeing or tuple(sorted(offers))
        if defined:
            taken |= dict.fromkeys(_names(defined), (name, sources))
        for node in offers.keys() - set(agreeing):
            refuse(node, name, clash(name, offers[node]) or name)
        changes += _stored(registry, name, defined, sources, " and ".join(map(where, sources)), now)
    return [*changes, *_merge_teams(registry, submissions, refusals)], refusals


def _merge_teams(
    registry: Registry, submissions: Mapping[str, Submission], refusals: dict[str, list[str]]
) -> Iterator[Change]:
    """Teams have names of their own. One that no file has any more is the API's for as long as it has keys."""
    claims: dict[str, dict[str, Team]] = {name: {} for name in registry.teams}
    for node, submission in submissions.items():
        for team in submission.teams:
            claims.setdefault(team.name, {})[node] = team
    for name in _unreadable(registry, submissions, registry.teams):
        claims.pop(name, None)
    in_use = {key.team for key in registry.keys.values()} if claims else set()
    for name, offers in claims.items():
        held = registry.teams.get(name)
        from_api = held is not None and (API in held.sources or (not offers and name in in_use))
        stands = held and (from_api or held.defined in offers.values())
        defined = held.defined if held and stands else next(iter(offers.values()), None)
        sources = (API,) * from_api + tuple(sorted(node for node, team in offers.items() if team == defined))
        yield registry.teams.change(name, TeamRecord(defined=defined, sources=sources) if defined else None)
        for node in offers.keys() - set(sources):
            others = " and ".join(submissions[each].origin if each in submissions else API for each in sources)
            refusal = (
                f"The team {name!r} from {submissions[node].origin} is refused, since {others} defines it differently."
            )
            refusals.setdefault(node, []).append(f"{refusal} Make them equal, or remove one.")
        for node in held.sources if held and from_api and API not in held.sources else ():
            refusal = f"The team {name!r} still has keys, so it stays. Move or revoke them, and run `poold teams rm`."
            refusals.setdefault(node, []).append(refusal)


def _unreadable(registry: Registry, submissions: Mapping[str, Submission], *tables: Table[Any]) -> Iterator[str]:
    """The names that stay as they are, since their own entry or that of one of their files is set aside."""
    unread = registry.submissions.set_aside.keys() - submissions.keys()
    for table in tables:
        yield from table.set_aside
        yield from (name for name, record in table.items() if unread.intersection(record.sources))


def _names(definition: Definition) -> tuple[str, ...]:
    """The definition's own name, and then its further ones."""
    return (definition.name,) if isinstance(definition, Split) else definition.names


def _stored(
    registry: Registry, name: str, defined: Definition | None, sources: Sources, by: str, now: float
) -> list[Change]:
    model = registry.models.get(name)
    if not isinstance(defined, ModelSpec):
        model = None
    elif model is None:
        model = ModelRecord(defined=defined, sources=sources, created_at=now, changed_by=by)
    elif (defined, sources) != (model.defined, model.sources):
        model = evolve(model if defined == model.defined else model.redefined(defined, by, now), sources=sources)
    split = SplitRecord(defined=defined, sources=sources) if isinstance(defined, Split) else None
    return [registry.models.change(name, model), registry.splits.change(name, split)]


def check_not_from_a_file(registry: Registry, name: str, sources: Sources) -> None:
    if files := registry.files_among(sources):
        message = f"{name!r} is defined in {' and '.join(files)}. Change it there, and reload that poold."
        raise PoolError(Code.FORBIDDEN, message)


def check_names_free(registry: Registry, spec: ModelSpec) -> None:
    """Models, their aliases, their adapters and splits are all asked for by `model`, so they share their names."""
    for name in spec.names:
        for holder in holders_of(registry, name, but=spec.alias):
            raise PoolError(Code.ALIAS_EXISTS, f"{name!r} already names {holder}. Choose another name.")
        if name in registry.splits:
            raise PoolError(Code.ALIAS_EXISTS, f"{name!r} already names a split. Choose another name.")


def holders_of(registry: Registry, name: str, but: str | None = None) -> Iterator[str]:
    if name in registry.models and name != but:
        yield "a model"
    if name in registry.models.set_aside:
        yield "a model that needs a newer poold"
    for alias, record in registry.models.items():
        if name in record.defined.loras | record.chosen.loras and alias != but:
            yield f"an adapter of {alias!r}"
        if name in record.defined.aliases + record.chosen.aliases and alias != but:
            yield f"an alias of {alias!r}"
