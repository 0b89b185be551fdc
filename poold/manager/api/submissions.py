"""Takes the models, splits and teams that each daemon's config defines."""

import time
from collections.abc import Iterable, Iterator
from itertools import chain

from attrs import evolve

from poold.manager.api.doubts import Doubts, first_few
from poold.manager.cluster.controller import Controller
from poold.manager.state.definitions import merge
from poold.manager.state.records import ConfigKeys
from poold.manager.state.registry import Change, Registry
from poold.wire.daemons import DAEMON_GONE_AFTER_S, Submission, SubmissionReply


class Submissions:
    def __init__(self, registry: Registry, controller: Controller) -> None:
        self._registry = registry
        self._controller = controller
        self._heard_at = dict.fromkeys(registry.submissions, time.monotonic())

    async def submit(self, submission: Submission) -> SubmissionReply:
        registry, node = self._registry, submission.node_id
        refused: list[str] = []
        self._controller.older.note(submission)

        def plan() -> Iterable[Change]:
            held = registry.submissions.get(node)
            differs = submission.definitions != (held.definitions if held else ())
            if held and self._is_another_daemon(held, submission):
                if differs:
                    refused.append(
                        f"The poold with the state folder {held.state_dir} has the id {node!r} too, and its models "
                        f"and splits hold instead of those of {submission.origin}. Set another id under [node]."
                    )
                return []
            self._heard_at[node] = time.monotonic()
            if differs and (error := self._controller.older.refusal()):
                refused.append(f"The changes in {submission.origin} are not in effect. {error.message}")
                return []
            changes, refusals = merge(registry, registry.submissions | {node: submission}, time.time())
            refused.extend(refusals.get(node, ()))
            return [registry.submissions.change(node, submission if submission.definitions else None), *changes]

        await registry.edit(lambda: self._follow_keys(submission), essential=True)
        await registry.edit(plan)
        self._controller.reconcile_due()
        return SubmissionReply(tuple(refused), first_few(self._warnings(submission)))

    def _follow_keys(self, submission: Submission) -> Iterator[Change]:
        """A key that has left the last file that held it is revoked, so its batches end."""
        table, batches, ids = self._registry.config_keys, self._registry.batches, submission.key_ids
        daemon = f"{submission.node_id} {submission.state_dir}"
        yield table.change(daemon, ConfigKeys(ids) if ids else None)
        if removed := set(table.get(daemon, ConfigKeys(())).ids).difference(ids):
            removed.difference_update(*(each.ids for other, each in table.items() if other != daemon))
            for batch_id, batch in batches.items():
                if batch.owner.since in removed and batch.view.status in ("validating", "in_progress"):
                    view = evolve(batch.view, status="cancelling", cancelling_at=int(time.time()))
                    yield batches.change(batch_id, evolve(batch, view=view))

    def _warnings(self, submission: Submission) -> Iterator[str]:
        doubts = Doubts(self._registry, self._controller)
        yield from chain.from_iterable(map(doubts.about_model, submission.models))
        yield from chain.from_iterable(map(doubts.about_split, submission.splits))
        yield from chain.from_iterable(map(doubts.about_team, submission.teams))

    def _is_another_daemon(self, held: Submission, new: Submission) -> bool:
        """Daemons on one host share their id by default, and must not delete each other's models."""
        # A worker submits only after the manager has accepted its id, so an earlier worker with that id is gone.
        if held.state_dir in (None, new.state_dir) or (held.from_worker and new.from_worker):
            return False
        return time.monotonic() - self._heard_at.get(held.node_id, 0) < DAEMON_GONE_AFTER_S
