"""Takes the models, splits and teams that each daemon's config defines."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from attrs import evolve

from poold.domain.models.features import DefinitionT
from poold.domain.models.spec import ModelSpec
from poold.domain.wire.messages import Submission, SubmissionReply
from poold.manager.api.doubts import Doubts
from poold.manager.cluster.fleet import Fleet
from poold.manager.cluster.versions import DAEMON_GONE_AFTER_S, Versions
from poold.manager.scheduling.placement import Survey
from poold.manager.state.definitions import merge
from poold.manager.state.registry import Change, Registry, Table

_MOST_WARNINGS = 20


class Submissions:
    def __init__(
        self,
        registry: Registry,
        changed: Callable[[], None],
        versions: Versions | None = None,
        fleet: Fleet | None = None,
        survey: Callable[[ModelSpec], Survey] = lambda _: Survey(),
    ) -> None:
        self._survey = survey
        self._fleet = fleet
        self._versions = versions
        self._registry = registry
        self._changed = changed
        self._heard_at = dict.fromkeys(registry.submissions, time.monotonic())

    async def submit(self, submission: Submission) -> SubmissionReply:
        registry, node = self._registry, submission.node_id
        refused: list[str] = []
        if self._versions:
            self._versions.note_daemon(submission)

        def plan() -> Iterable[Change]:
            if other := self._same_id_as(submission):
                if (other.models, other.splits, other.teams) != (
                    submission.models,
                    submission.splits,
                    submission.teams,
                ):
                    refused.append(
                        f"The poold with the state folder {other.state_dir} has the id {node!r} too, and its models "
                        f"and splits hold instead of those of {submission.origin}. Set another id under [node]."
                    )
                return []
            self._heard_at[node] = time.monotonic()
            accepted = evolve(
                submission,
                models=self._usable(node, {each.alias: each for each in submission.models}, registry.models, refused),
                splits=self._usable(node, {each.name: each for each in submission.splits}, registry.splits, refused),
                teams=self._usable(node, {each.name: each for each in submission.teams}, registry.teams, refused),
            )
            changes, refusals = merge(registry, registry.submissions | {node: accepted}, time.time())
            refused.extend(refusals.get(node, ()))
            kept = accepted if accepted.models or accepted.splits or accepted.teams else None
            return [registry.submissions.change(node, kept), *changes]

        await registry.edit(plan)
        self._changed()
        return SubmissionReply(tuple(refused), tuple(islice(self._warnings(submission), _MOST_WARNINGS)))

    def _usable(
        self, node: str, offers: Mapping[str, DefinitionT], table: Table[Any], refused: list[str]
    ) -> tuple[DefinitionT, ...]:
        """A definition that some daemon is too old for stays as this node last had it."""
        usable = []
        for name, offer in offers.items():
            held = table.get(name)
            if self._versions and not (held and held.defined == offer) and (error := self._versions.refusal(offer)):
                refused.append(error.message)
                usable += [held.defined] if held and node in held.sources else []
            else:
                usable.append(offer)
        return tuple(usable)

    def _warnings(self, submission: Submission) -> Iterator[str]:
        if self._fleet:
            doubts = Doubts(self._registry, self._fleet, self._survey)
            yield from chain.from_iterable(map(doubts.about_rollback, submission.models))
            yield from chain.from_iterable(map(doubts.about_hours, submission.models))
            yield from chain.from_iterable(map(doubts.about_fallbacks, submission.models))
            yield from chain.from_iterable(map(doubts.about_split, submission.splits))
            yield from chain.from_iterable(map(doubts.about_team, submission.teams))

    def _same_id_as(self, submission: Submission) -> Submission | None:
        """Another live daemon with this id.

        Daemons on one host share it by default, and must not delete each other's models.
        """
        held = self._registry.submissions.get(submission.node_id)
        if held is None or held.state_dir in (None, submission.state_dir):
            return None
        if held.from_worker and submission.from_worker:
            # A worker submits only after the manager has accepted its id, so the other daemon is gone.
            return None
        return held if time.monotonic() - self._heard_at.get(held.node_id, 0) < DAEMON_GONE_AFTER_S else None
