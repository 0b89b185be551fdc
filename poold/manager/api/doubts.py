"""Warnings about definitions that are accepted, but will most likely not do what their owner meant."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

from poold.domain.access import KeySpec
from poold.domain.checks import did_you_mean
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.manager.cluster.controller import Controller
from poold.manager.scheduling.timetable import Timetable
from poold.manager.state.registry import Registry
from poold.models.spec import ModelSpec

_MOST_NAMED = 5
_MOST_IN_A_REPLY = 20


def first_few(warnings: Iterable[str]) -> tuple[str, ...]:
    return tuple(islice(warnings, _MOST_IN_A_REPLY))


def _payer_of(key: KeySpec) -> str:
    """For a key to which a cost budget applies: whose that is."""
    return f"the key {key.name!r}" if key.budget and key.budget.cost is not None else f"the team {key.team!r}"


class Doubts:
    """Make one for each reply, since it keeps the names that it has looked up."""

    def __init__(self, registry: Registry, controller: Controller) -> None:
        self._registry = registry
        self._fleet = controller.fleet
        self._routes = controller.feed
        self._surveyor = controller.surveyor

    def about_model(self, spec: ModelSpec) -> Iterator[str]:
        """For a definition from the API or from a file."""
        if (record := self._registry.models.get(spec.alias)) and record.rolled_back and record.is_defined_as(spec):
            yield record.rolled_back
        yield from self.about_fallbacks(spec)
        keys = () if spec.price else self._keys_that_count_cost
        if key := next((key for key in keys if key.models is None or spec.alias in self._reached_by(key)), None):
            yield f"{spec.alias!r} has no price, so it counts nothing against the cost budget of {_payer_of(key)}."
        if spec.awake_hours and spec.always_on:
            yield f"{spec.alias!r} is always_on, so its awake_hours have no effect."
        if (spec.awake_hours or spec.always_on) and (clash := self._timetable.clash(spec, time.time())):
            yield clash

    def about_fallbacks(self, spec: ModelSpec) -> Iterator[str]:
        for name in spec.fallbacks:
            if name in self._registry.splits:
                yield f"The fallback {name!r} of {spec.alias!r} is a split, and is skipped. Name that split's models."
            elif name not in self._registry.models and name not in self._specs:
                yield f"The fallback {name!r} of {spec.alias!r} does not exist.{self._hint(name)}"

    def about_split(self, split: Split) -> Iterator[str]:
        missing = [name for name in split.targets if name not in self._specs]
        for name in missing:
            yield f"The target {name!r} of the split {split.name!r} does not exist.{self._hint(name)}"
        serving = []
        for name in (name for name, weight in split.targets.items() if weight and name not in missing):
            spec = self._specs[name]
            why = self._routes.why_down(spec.alias if spec else name)
            if why:
                yield f"The target {name!r} of the split {split.name!r} cannot serve. {why}"
            if not why or (spec and spec.fallbacks):
                serving.append(name)
        if not serving:
            yield f"The split {split.name!r} has no target that can serve, so its requests fail."

    def about_key(self, key: KeySpec) -> Iterator[str]:
        yield from self.about_key_models(key)
        if key.expires_at is not None and key.expires_at <= time.time():
            yield f"The expiry of the key {key.name!r} lies in the past, so the key is refused."
        if self._counts_cost(key):
            yield from self._about_unpriced(_payer_of(key), [key])

    def about_key_models(self, key: KeySpec) -> Iterator[str]:
        for name in key.models or ():
            if name not in self._specs and name not in self._registry.splits:
                hint = " To allow every model, leave models out." if name.lower() == "all" else self._hint(name)
                yield f"The key {key.name!r} may use {name!r}, but the pool has no model {name!r} yet.{hint}"

    def about_team(self, team: Team) -> Iterator[str]:
        if team.budget and team.budget.cost is not None:
            keys = [key for key in self._registry.keys.values() if key.team == team.name]
            yield from self._about_unpriced(f"the team {team.name!r}", keys)

    def about_removal(self, spec: ModelSpec) -> Iterator[str]:
        """After the model has been removed, while its instances may still be leaving."""
        for name in spec.names:
            self._specs.pop(name, None)
        for record in self._registry.splits.values():
            yield from self.about_split(record.defined) if record.defined.targets.keys() & set(spec.names) else ()
        for model in self._registry.models.values():
            yield from self.about_fallbacks(model.defined) if set(model.defined.fallbacks) & set(spec.names) else ()

    def _about_unpriced(self, whose: str, keys: Sequence[KeySpec]) -> Iterator[str]:
        models = self._registry.models
        is_open = not keys or any(key.models is None for key in keys)
        reached = models.keys() if is_open else {alias for key in keys for alias in self._reached_by(key)}
        if free := sorted(alias for alias in reached if not models[alias].defined.price):
            named = ", ".join(map(repr, free[:_MOST_NAMED])) + (" and more" if len(free) > _MOST_NAMED else "")
            yield f"Models with no price count nothing against the cost budget of {whose}: {named}."

    def _counts_cost(self, key: KeySpec) -> bool:
        team = self._registry.teams.get(key.team or "")
        return any(quota and quota.cost is not None for quota in (key.budget, team and team.defined.budget))

    def _reached_by(self, key: KeySpec) -> set[str]:
        splits = self._registry.splits
        names = [
            each for name in key.models or () for each in (splits[name].defined.targets if name in splits else [name])
        ]
        names += [each for name in names if (spec := self._specs.get(name)) for each in spec.fallbacks]
        return {spec.alias for name in names if (spec := self._specs.get(name))}

    @cached_property
    def _keys_that_count_cost(self) -> list[KeySpec]:
        return [key for key in self._registry.keys.values() if self._counts_cost(key)]

    @cached_property
    def _timetable(self) -> Timetable:
        specs = (each.spec for each in self._registry.models.values() if not each.stopped)
        return Timetable(specs, self._surveyor.last, self._fleet.sites.values())

    @cached_property
    def _specs(self) -> dict[str, ModelSpec | None]:
        """By every name of theirs. A model that was started on a worker directly has no spec here."""
        defined = {name: record.defined for record in self._registry.models.values() for name in record.defined.names}
        return dict.fromkeys(self._fleet.models()) | defined

    def _hint(self, name: str) -> str:
        return did_you_mean(name, [*self._specs, *self._registry.splits])
