"""LiteLLM's public names as poold's models and splits, with their aliases and fallbacks."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from attrs import define, evolve, field

from poold.cli.importers.draft import ConfigDraft, Note, claim_among
from poold.cli.importers.litellm.deployments import WEIGHTS, Deployment
from poold.domain.checks import shown
from poold.domain.models.wildcards import ANY, closest, is_wildcard, part_matched

_MOST_FALLBACK_GROUPS = 5

_PLACEHOLDER = {"engine": "remote", "url": "http://127.0.0.1:1/v1", "description": "The import has left this out."}


@define(eq=False)
class _Group:
    """The deployments that share a public name."""

    source: str
    """That name."""
    name: str
    """Its model or its split."""
    members: list[str]
    """Its models, in the order in which they stand in for each other."""
    access_groups: set[str]
    copies: list[str] = field(factory=list)
    """A split has no aliases, so each of its further names is a split too."""


class ModelGroups:
    def __init__(
        self, draft: ConfigDraft, deployments: Mapping[str, list[Deployment]], aliases: dict[str, str]
    ) -> None:
        """A name has no deployments if they were all left out."""
        self._draft = draft
        self._models, self._splits = draft.tables["models"], draft.tables["splits"]
        self._deployments = deployments
        self._aliases = {name: target for name, target in aliases.items() if name != target}
        self._groups: dict[str, _Group] = {}
        # Every public name is claimed before poold makes any up. An alias wins over a group of its name.
        self._claimed = {name: draft.claim(name, draft.noting(name), must=True) for name in self._aliases}
        names = {name: draft.claim(name, draft.noting(name), must=True) for name in deployments if ANY not in name}
        for source, found in deployments.items():
            if ANY in source:
                self._add_wildcard(source, found)
            else:
                self._add(source, names[source], found)
        for source in (each for each in names if each not in self._groups):
            if wildcard := closest(self._groups, source):
                note = draft.noting(source)
                note(f"A model that cannot answer holds its name, so that its prompts do not go to {wildcard!r}.")
                draft.put_model(names[source], dict(_PLACEHOLDER), note)
        for source, target in self._aliases.items():
            self._add_alias(self._claimed[source], target, draft.noting(source))

    def add_fallbacks(self, fallbacks: Mapping[str, list[str]]) -> None:
        """`fallbacks["*"]` is for the groups that have none. A fallback's own fallbacks follow it, as in LiteLLM."""
        note = self._draft.noting("fallbacks")
        for name in dict.fromkeys(each for source, targets in fallbacks.items() for each in (source, *targets)):
            if name != ANY and not self._group_for(name):
                note(f"{shown(name)} is no model that is carried over, so it neither has nor is a fallback.")
        own = {self._group_for(name): targets for name, targets in fallbacks.items() if name != ANY}
        for group in self._groups.values():
            chain = [group]
            for each in chain:
                following = map(self._group_for, own.get(each, fallbacks.get(ANY, ())))
                chain += [other for other in dict.fromkeys(following) if other and other not in chain]
            models = [member for each in chain[: _MOST_FALLBACK_GROUPS + 1] for member in each.members]
            for member in group.members:
                self._draft.put_model(member, {"fallbacks": [each for each in models if each != member]}, note)

    def allowed_by(self, entries: Iterable[str]) -> list[str]:
        """The names for a key's `models`. An entry is a name, a pattern or an access group."""
        names: list[str] = []
        for entry in entries:
            pattern = re.compile(".*".join(map(re.escape, re.split(r"\*+", entry))))
            groups = [
                each for each in self._groups.values() if entry in each.access_groups or pattern.fullmatch(each.source)
            ]
            for source in filter(pattern.fullmatch, self._aliases):
                if group := self._group_for(source):
                    names += [self._claimed[source], *self._standing_by(group)]
            if not (groups or ANY in entry or entry in self._aliases):
                groups = list(filter(None, [self._group_for(entry)]))
            for group in (each for each in groups if each.source not in self._aliases):
                names += [group.name, *group.copies, *self._standing_by(group)]
        return list(dict.fromkeys(names))

    def reaching(self, names: list[str]) -> set[str]:
        """Every name with which a key could ask for one of these."""
        groups = set(filter(None, map(self._group_for, names)))
        aliases = (self._claimed[each] for each in self._aliases if self._group_for(each) in groups)
        return {*aliases, *(name for group in groups for name in (group.name, *group.members))}

    @property
    def names(self) -> list[str]:
        """LiteLLM's own, of all that is carried over."""
        return [*self._groups, *self._aliases]

    def _standing_by(self, group: _Group) -> list[str]:
        """A key reaches a remote model as a fallback only if its list names that model, or a split that uses it."""
        serving = self._splits[group.name]["targets"] if group.name in self._splits else [group.name]
        return [each for each in group.members if each not in serving]

    def _group_for(self, name: str) -> _Group | None:
        """A name that only a wildcard serves gets a model of its own, since lists hold only plain names."""
        name = self._aliases.get(name, name)
        is_new = name not in self._deployments and name not in self._groups
        if is_new and (source := closest(filter(is_wildcard, self._deployments), name)):
            found = [_filled_in(each, part_matched(source, name)) for each in self._deployments[source]]
            self._add(name, claim_among(self._draft.names, name), found)
        return self._groups.get(name)

    def _add(self, source: str, name: str, deployments: list[Deployment]) -> None:
        deployments = sorted(deployments, key=lambda each: each.order)
        first = [each for each in deployments if each.order == deployments[0].order]
        by = next((key for key in WEIGHTS if any(each.weights.get(key) for each in first)), None)
        note, members, targets = self._draft.noting(source), [], {}
        for place, each in enumerate(deployments):
            is_alone = place == 0 and len(first) == 1
            alias = name if is_alone else claim_among(self._draft.names, f"{name}@{place + 1}")
            served = None if each.fields["served_name"] == alias else each.fields["served_name"]
            self._draft.put_model(alias, each.fields | {"served_name": served}, note)
            if alias in self._models:
                members.append(alias)
                if place < len(first) and (weight := each.weights.get(by, 0) if by else 1):
                    targets[alias] = weight
        if members:
            if name not in members:
                self._splits[name] = {"targets": targets or {members[0]: 1}}
            access_groups = set.intersection(*(set(each.access_groups) for each in deployments))
            self._groups[source] = _Group(source, name, members, access_groups)

    def _add_wildcard(self, source: str, deployments: list[Deployment]) -> None:
        note = self._draft.noting(source)
        if deployments and not is_wildcard(source):
            note("It is not carried over: a wildcard is a name with one * in it.")
        elif deployments:
            if deployments[1:]:
                note("A wildcard leads to one model, so its first deployment serves and the others are fallbacks.")
            first, *others = sorted(deployments, key=lambda each: each.order)
            first = evolve(first, fields=first.fields | {"aliases": [source]}, order=-1)
            self._add(source, claim_among(self._draft.names, source.replace(ANY, "any")), [first, *others])

    def _add_alias(self, name: str, target: str, note: Note) -> None:
        if (group := self._groups.get(target) or self._group_for(target)) is None:
            note(f"The alias is not carried over, since {shown(target)} is no model that is.")
        elif group.name in self._splits:
            self._splits[name] = dict(self._splits[group.name])
            group.copies.append(name)
        else:
            self._draft.put_model(group.name, {"aliases": [*self._models[group.name].get("aliases", ()), name]}, note)


def _filled_in(deployment: Deployment, part: str) -> Deployment:
    fields: dict[str, Any] = {"served_name": deployment.fields["served_name"].replace(ANY, part)}
    return evolve(deployment, fields=deployment.fields | fields)
