"""Which definition of a name holds, when the API and several hosts' files can each have one.

Equal definitions merge. A name keeps its definition for as long as any source still has it, and a different
one is refused meanwhile. Refused ones stay submitted, so that a change rolled out to one file after another
takes hold with the last.
"""

from collections.abc import Iterator, Mapping
from typing import TypeVar

from attrs import evolve

from poold.domain.errors import Code, PoolError
from poold.domain.messages import Submission
from poold.domain.spec import ModelSpec
from poold.domain.splits import Split
from poold.manager.records import API, ModelRecord, SplitRecord
from poold.manager.registry import Change, Registry

Definition = TypeVar("Definition", ModelSpec, Split)


def _settle(
    current: Definition | None, from_api: bool, claims: Mapping[str, Definition]
) -> tuple[Definition | None, tuple[str, ...]]:
    if not from_api and current not in claims.values():
        current = next(iter(claims.values()), None)
    agreeing: tuple[str, ...] = tuple(sorted(node for node, claim in claims.items() if claim == current))
    return current, (API, *agreeing) if from_api else agreeing


def merge(
    registry: Registry, submissions: Mapping[str, Submission], now: float
) -> tuple[list[Change], dict[str, list[str]]]:
    """The changes that bring models and splits into line with `submissions`, and the refusals by node."""
    changes: list[Change] = []
    refusals: dict[str, list[str]] = {}
    model_claims: dict[str, dict[str, ModelSpec]] = {}
    split_claims: dict[str, dict[str, Split]] = {}
    for node, submission in submissions.items():
        for spec in submission.models:
            model_claims.setdefault(spec.alias, {})[node] = spec
        for split in submission.splits:
            split_claims.setdefault(split.name, {})[node] = split

    def where(source: str) -> str:
        return f"{submissions[source].origin} on {source}" if source in submissions else API

    def refuse(name: str, claimants: Mapping[str, object], holders: tuple[str, ...]) -> None:
        for node in claimants.keys() - set(holders):
            refusals.setdefault(node, []).append(
                f"{name!r} from {where(node)} is refused, since {' and '.join(map(where, holders))} "
                "defines that name differently. Make them equal, or remove one."
            )

    taken: dict[str, tuple[str, ...]] = {
        name: split.sources for name, split in registry.splits.items() if API in split.sources or name in split_claims
    }
    for alias in registry.models | model_claims:
        record, claims = registry.models.get(alias), model_claims.get(alias, {})
        if record is None and alias in taken:
            refuse(alias, claims, taken[alias])
            continue
        defined, sources = _settle(record.defined if record else None, bool(record and API in record.sources), claims)
        refuse(alias, claims, sources)
        if defined is None:
            changes.append(registry.models.change(alias, None))
            continue
        taken[alias] = sources
        if record is None:
            record = ModelRecord(defined=defined, sources=sources, created_at=now)
        elif (defined, sources) != (record.defined, record.sources):
            record = evolve(record.redefined(defined), sources=sources)
        changes.append(registry.models.change(alias, record))
    for name in registry.splits | split_claims:
        held, offers = registry.splits.get(name), split_claims.get(name, {})
        if held is None and name in taken:
            refuse(name, offers, taken[name])
            continue
        split_now, sources = _settle(held.defined if held else None, bool(held and API in held.sources), offers)
        refuse(name, offers, sources)
        changes.append(
            registry.splits.change(name, SplitRecord(defined=split_now, sources=sources) if split_now else None)
        )
    return changes, refusals


def check_not_from_a_file(registry: Registry, name: str, sources: tuple[str, ...]) -> None:
    if files := registry.describe(source for source in sources if source != API):
        message = f"{name!r} is defined in {' and '.join(files)}. Change it there, and reload that poold."
        raise PoolError(Code.FORBIDDEN, message)


def check_names_free(registry: Registry, spec: ModelSpec) -> None:
    """Models, their adapters and splits are all asked for by `model`, so they share their names."""
    for name in (spec.alias, *spec.loras):
        for holder in holders_of(registry, name, but=spec.alias):
            raise PoolError(Code.ALIAS_EXISTS, f"{name!r} already names {holder}. Choose another name.")
        if name in registry.splits:
            raise PoolError(Code.ALIAS_EXISTS, f"{name!r} already names a split. Choose another name.")


def holders_of(registry: Registry, name: str, but: str | None = None) -> Iterator[str]:
    if name in registry.models and name != but:
        yield "a model"
    for alias, record in registry.models.items():
        if name in record.defined.loras and alias != but:
            yield f"an adapter of {alias!r}"
