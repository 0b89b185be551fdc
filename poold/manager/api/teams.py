"""The operations on teams."""

from collections.abc import Iterable

from attrs import asdict

from poold.domain.errors import invalid
from poold.domain.quotas import TEAM
from poold.manager.api.doubts import Doubts
from poold.manager.api.spending import Spending
from poold.manager.cluster.controller import Controller
from poold.manager.state.definitions import check_not_from_a_file, put_by_api
from poold.manager.state.registry import Change, Registry
from poold.util.units import plural
from poold.wire import messages as m
from poold.wire.access.roles import CALLER
from poold.wire.access.spending import TeamList, TeamSave, TeamView


class Teams:
    def __init__(self, registry: Registry, controller: Controller, spending: Spending) -> None:
        self._registry = registry
        self._table = registry.teams
        self._controller = controller
        self._spending = spending

    async def put(self, team: TeamSave) -> TeamView:
        await self._registry.edit(lambda: [put_by_api(self._registry, self._table, team.defined(), team.version)])
        return self._views([team.name])[0]

    async def list_teams(self, _: m.Nothing) -> TeamList:
        return TeamList(self._views(sorted(filter(CALLER.get().sees, self._table))))

    async def delete(self, request: m.ByName) -> m.Done:
        def plan() -> Iterable[Change]:
            check_not_from_a_file(self._registry, request.name, self._table.existing(request.name).sources)
            if keys := self._views([request.name])[0].keys:
                raise invalid(
                    f"The team {request.name!r} has {plural(len(keys), 'key')}, such as {keys[0]!r}. "
                    "Move or revoke each first."
                )
            # Their sessions and later keys would lose the team's limits.
            if people := [each.name for each in self._registry.people.values() if each.team == request.name]:
                fix = "Take it out of [oidc] first."
                members = plural(len(people), "member")
                raise invalid(f"The team {request.name!r} has {members}, such as {people[0]!r}. {fix}")
            yield self._table.change(request.name, None)

        await self._registry.edit(plan)
        return m.Done(message=f"{request.name} is deleted. Its usage stays.")

    def _views(self, names: list[str]) -> tuple[TeamView, ...]:
        doubts, members = Doubts(self._registry, self._controller), {name: list[str]() for name in names}
        for key in self._registry.keys.values():
            members.get(key.team or "", []).append(key.name)
        return tuple(
            TeamView(
                **asdict(self._table[name].defined, recurse=False),
                version=self._table[name].version,
                keys=tuple(sorted(members[name])),
                sources=self._registry.describe(self._table[name].sources),
                spending=self._spending.state((TEAM, name)),
                warnings=tuple(doubts.about_team(self._table[name].defined)),
            )
            for name in names
        )
