"""Takes the models and splits that each daemon's config defines."""

import time
from collections.abc import Callable, Iterable

from poold.domain.messages import SUBMIT_EVERY_S, Submission, SubmissionReply
from poold.manager.definitions import merge
from poold.manager.registry import Change, Registry

_GONE_AFTER_S = 3 * SUBMIT_EVERY_S


class Submissions:
    def __init__(self, registry: Registry, changed: Callable[[], None]) -> None:
        self._registry = registry
        self._changed = changed
        self._heard_at = dict.fromkeys(registry.submissions, time.monotonic())

    async def submit(self, submission: Submission) -> SubmissionReply:
        registry, node = self._registry, submission.node_id
        refused: list[str] = []

        def plan() -> Iterable[Change]:
            if rival := self._rival_of(submission):
                if (rival.models, rival.splits) != (submission.models, submission.splits):
                    refused.append(
                        f"The poold with the state folder {rival.state_dir} has the id {node!r} too, and its models "
                        f"and splits hold instead of those of {submission.origin}. Set another id under [node]."
                    )
                return []
            self._heard_at[node] = time.monotonic()
            changes, refusals = merge(registry, registry.submissions | {node: submission}, time.time())
            refused.extend(refusals.get(node, ()))
            kept = submission if submission.models or submission.splits else None
            return [registry.submissions.change(node, kept), *changes]

        await registry.edit(plan)
        self._changed()
        return SubmissionReply(tuple(refused))

    def _rival_of(self, submission: Submission) -> Submission | None:
        """Daemons on one host have the same id by default, and must not delete each other's models."""
        held = self._registry.submissions.get(submission.node_id)
        if held is None or held.state_dir in (None, submission.state_dir):
            return None
        if held.from_worker and submission.from_worker:
            # A worker submits only once it has won the id.
            return None
        return held if time.monotonic() - self._heard_at.get(held.node_id, 0) < _GONE_AFTER_S else None
