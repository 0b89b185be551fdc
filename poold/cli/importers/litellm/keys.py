"""Carries LiteLLM's keys and teams over. A key whose limits are not known is left out, so that none gains rights."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from poold.cli.importers.draft import ConfigDraft, Note, claim_among, given, note_rest, refusal
from poold.cli.importers.litellm.groups import ModelGroups
from poold.cli.importers.litellm.limits import CostLimit, amount_in, limits_in, moment_in, strictest
from poold.cli.importers.litellm.records import LiteLlmRecords, Row
from poold.cli.importers.litellm.source import LeftOut
from poold.cli.importers.yaml_file import items, text
from poold.domain.access import ADMIN, ANONYMOUS, FROM_CONFIG, ImportedKey, hash_key
from poold.domain.quotas import Team

_ALL_MODELS = {"*", "all-proxy-models"}
_ALL_INFERENCE = {"llm_api_routes", "openai_routes", "/*"}
_NO_EQUIVALENT = ("max_parallel_requests", "soft_budget", "aliases", "router_settings", "access_group_ids", "policies")
_OF_ITS_TEAM = "all-team-models"


class KeyImport:
    def __init__(self, draft: ConfigDraft, groups: ModelGroups, records: LiteLlmRecords) -> None:
        self._draft, self._groups, self._rows = draft, groups, records.rows
        self._names = {ADMIN, ANONYMOUS, FROM_CONFIG}
        self._teams: dict[str, tuple[str, CostLimit | None]] = {}
        """By LiteLLM's id, the name and the budget of each team that is carried over."""
        self._sharers = Counter(owner for key in self._rows["keys"].values() for owner, _ in self._owners_of(key))

    def run(self) -> None:
        for kind, add in (("teams", self._add_team), ("keys", self._add_key)):
            oldest_first = sorted(self._rows[kind].items(), key=lambda each: (text(each[1].get("created_at")), each[0]))
            for at, row in oldest_first:
                name = text(row.get(f"{kind[:-1]}_alias")).strip() or (at if kind == "teams" else f"key-{at[:8]}")
                note = self._draft.noting(f"{kind[:-1]} {name}")
                try:
                    if row.get("blocked"):
                        raise LeftOut("it is blocked")
                    add(name, self._with_linked_budget(row), note)
                except LeftOut as why:
                    note(f"It is left out, since {why}.")
        for team, budget in self._teams.values():
            if budget:
                self._add_spending(team, budget)

    def add(self, name: str, digest: str | None, fields: dict[str, Any]) -> str:
        """Without a digest, the key has no secret. Raises `LeftOut`."""
        free = claim_among(self._names, name.replace(f"{FROM_CONFIG}:", f"{FROM_CONFIG}-"))
        fields = {"sha256": digest or hash_key(free)[::-1]} | fields
        if problem := refusal({"name": free} | fields, ImportedKey):
            raise LeftOut(problem.rstrip("."))
        self._draft.tables["keys"][free] = fields
        return free

    def _add_team(self, name: str, row: Row, note: Note) -> None:
        teams, limits = self._draft.tables["teams"], limits_in(row, note)
        if name in teams or refusal({"name": name}, Team):
            name = claim_among(set(teams), name)
        fields = given({"models": self._models_of([row], note)} | limits.fields())
        if problem := refusal({"name": name} | fields, Team):
            raise LeftOut(problem.rstrip("."))
        teams[name], self._teams[text(row["team_id"])] = fields, (name, limits.budget)
        _note_unmatched(row, note, "tpd_limit")

    def _add_key(self, name: str, row: Row, note: Note) -> None:
        team, _ = self._teams.get(team_id := text(row.get("team_id")), (None, None))
        if team_id and not team:
            is_known = team_id in self._rows["teams"]
            raise LeftOut("its team is" if is_known else "its team's limits are not known. Add the reply of /team/list")
        if (routes := set(map(text, items(row.get("allowed_routes"))))) and not routes & _ALL_INFERENCE:
            raise LeftOut("it may use only some routes, and a key of poold's may use all of inference")
        if row.get("project_id"):
            raise LeftOut("its project's limits are not known")
        if not team and _OF_ITS_TEAM in items(row.get("models")):
            raise LeftOut("it has the models of a team, and no team")
        if row.get("user_id") and not self._rows["users"]:
            self._draft.noting()("Users' own limits are not known, and no longer hold. Add the reply of /user/list.")
        owners = {owner: self._with_linked_budget(each) for owner, each in self._owners_of(row)}
        shares = [limits_in(each, note).shared_by(self._sharers[owner]) for owner, each in owners.items()]
        if any(
            self._sharers[owner] > 1 and any(each.fields().values()) for owner, each in zip(owners, shares, strict=True)
        ):
            note("It gets an equal share of the limits that its user or organization had for several keys.")
        limits = strictest([limits_in(row, note), *shares])
        models = self._models_of([row, *owners.values()], note)
        of_team = self._draft.tables["teams"].get(team or "", {})
        if models and set(models).isdisjoint(of_team.get("models", models)):
            raise LeftOut("its team has none of its models")
        fields = {"team": team, "models": models, "expires_at": moment_in(row.get("expires"))} | limits.fields()
        if len({each.period for each in limits.budgets}) > 1:
            note("Its budgets become one, with the lowest amount and the longest period.")
        if limits.budget:
            fields["spent"] = limits.budget.spent or None
        elif (tokens := amount_in(row.get("tpd_limit"))) is not None:
            fields["budget"] = {"tokens": tokens, "period": "day"}
        if (free := self.add(name, text(row["token"]).lower(), given(fields))) != name:
            note(f"It is named {free!r}.")
        _note_unmatched(row, note, *["tpd_limit"] * bool(limits.budget))

    def _add_spending(self, team: str, budget: CostLimit) -> None:
        """A team has spent what its keys have, so keys with no budget of their own bring the rest along."""
        keys = [each for each in self._draft.tables["keys"].values() if each.get("team") == team]
        rest = budget.spent - sum(each.get("spent", 0) for each in keys)
        for key in (each for each in keys if "budget" not in each):
            spend = self._rows["keys"].get(key["sha256"], {}).get("spend")
            if isinstance(spend, int | float) and (part := round(min(spend, rest), 9)) > 0:
                key["spent"], rest = part, rest - part
        if (rest := round(rest, 9)) > 0:
            name = self.add(f"{team}-before-import", None, {"team": team, "models": [], "spent": rest})
            self._draft.noting(f"team {team}")(f"The key {name!r} has no secret. It holds what other keys had spent.")

    def _owners_of(self, key: Row) -> Iterator[tuple[tuple[str, ...], Row]]:
        """The rows whose limits several keys may share, and for which poold has no equal."""
        user_id, team_id = text(key.get("user_id")), text(key.get("team_id"))
        team = self._rows["teams"].get(team_id, {})
        if user := self._rows["users"].get(user_id):
            # In a team, only a user's rates hold.
            yield ("user", user_id), {name: user.get(name) for name in ("rpm_limit", "tpm_limit")} if team_id else user
        for member in items(team.get("team_memberships")):
            if isinstance(member, dict) and user_id and member.get("user_id") == user_id:
                yield ("member", team_id, user_id), member
        at = text(key.get("organization_id") or key.get("org_id") or team.get("organization_id"))
        if at:
            yield ("organization", at), self._rows["organizations"].get(at, {"is_unknown": True})

    def _with_linked_budget(self, row: Row) -> Row:
        if row.get("is_unknown"):
            raise LeftOut("its organization's limits are not known. Add the reply of /organization/list")
        linked = row.get("litellm_budget_table") or self._rows["budgets"].get(text(row.get("budget_id")))
        if not isinstance(linked, dict) and row.get("budget_id"):
            raise LeftOut("the limits behind its budget_id are not known. Add the reply of /budget/list")
        own = {name: value for name, value in row.items() if value not in (None, {}, [])}
        return (linked if isinstance(linked, dict) else {}) | own

    def _models_of(self, rows: list[Row], note: Note) -> list[str] | None:
        """What all the rows allow. None allows all."""
        lists = [list(map(text, items(row.get(name)))) for row in rows for name in ("models", "allowed_models")]
        lists = [each for each in lists if each and _ALL_MODELS.isdisjoint(each) and _OF_ITS_TEAM not in each]
        capped = [text(name) for row in rows if isinstance(caps := row.get("model_max_budget"), dict) for name in caps]
        if not lists and not capped:
            return None
        allowed = [
            [] if "no-default-models" in each else self._groups.allowed_by(each)
            for each in lists or [self._groups.names]
        ]
        if lost := [name for each in lists for name in each if not self._groups.allowed_by([name])]:
            note(f"Of its models, {', '.join(lost)} {'are' if lost[1:] else 'is'} not carried over.")
        if capped:
            note(f"It loses {', '.join(capped)}, since poold has no budget for a single model.")
        closed = self._groups.reaching(capped)
        models = [name for name in allowed[0] if all(name in each for each in allowed) and name not in closed]
        if not models:
            raise LeftOut("none of its models is carried over")
        return models


def _note_unmatched(row: Row, note: Note, *further: str) -> None:
    metadata = row["metadata"] if isinstance(row.get("metadata"), dict) else {}
    guards = {name: value for name, value in metadata.items() if re.search("guardrail|allowed_|enforced_", name)}
    note_rest({name: row.get(name) for name in (*_NO_EQUIVALENT, *further)} | guards, note, {})
