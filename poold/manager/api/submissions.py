"""Takes the models and splits that each daemon's config defines."""

import time
from collections.abc import Callable, Iterable, Iterator

from attrs import evolve

from poold.domain.models.spec import ModelSpec
from poold.domain.splits import Split
from poold.domain.wire.messages import Submission, SubmissionReply
from poold.manager.cluster.versions import DAEMON_GONE_AFTER_S, Versions
from poold.manager.state.definitions import merge
from poold.manager.state.registry import Change, Registry


class Submissions:
    def __init__(self, registry: Registry, changed: Callable[[], None], versions: Versions | None = None) -> None:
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
                if (other.models, other.splits) != (submission.models, submission.splits):
                    refused.append(
                        f"The poold with the state folder {other.state_dir} has the id {node!r} too, and its models "
                        f"and splits hold instead of those of {submission.origin}. Set another id under [node]."
                    )
                return []
            self._heard_at[node] = time.monotonic()
            models, splits = self._usable_models(submission, refused), self._usable_splits(submission, refused)
            accepted = evolve(submission, models=tuple(models), splits=tuple(splits))
            changes, refusals = merge(registry, registry.submissions | {node: accepted}, time.time())
            refused.extend(refusals.get(node, ()))
            kept = accepted if accepted.models or accepted.splits else None
            return [registry.submissions.change(node, kept), *changes]

        await registry.edit(plan)
        self._changed()
        return SubmissionReply(tuple(refused))

    def _usable_models(self, submission: Submission, refused: list[str]) -> Iterator[ModelSpec]:
        """A model that some daemon is too old for keeps the definition that it has from this node."""
        for spec in submission.models:
            held = self._registry.models.get(spec.alias)
            error = self._versions.refusal(spec) if self._versions and not (held and held.defined == spec) else None
            if error is None:
                yield spec
                continue
            refused.append(error.message)
            if held and submission.node_id in held.sources:
                yield held.defined

    def _usable_splits(self, submission: Submission, refused: list[str]) -> Iterator[Split]:
        for split in submission.splits:
            held = self._registry.splits.get(split.name)
            is_new = not (held and held.defined == split)
            if self._versions and is_new and (error := self._versions.refusal_of_split(split)):
                refused.append(error.message)
                yield from [held.defined] if held and submission.node_id in held.sources else []
            else:
                yield split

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
