"""Which live daemons have a lower protocol number than this manager."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from poold.domain.errors import PoolError, invalid
from poold.manager.cluster.fleet import Fleet
from poold.wire.daemons import DAEMON_GONE_AFTER_S, Submission
from poold.wire.protocol import PROTOCOL
from poold.wire.routes import RouteQuery

_BETWEEN_POLLS_S = 1


class OlderDaemons:
    """Workers state their number in every report, and all daemons in their submissions, which come on a timer.

    A new manager may wait half a minute for a router's submission. Its polls for routes come at once, but have no name.
    A script that calls these routes is no daemon: it has no version and no state folder, and follows no routes.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._submitted_at: dict[tuple[str, str | None], float] = {}
        self._open_polls = 0
        self._polled_at = -math.inf

    def note(self, submission: Submission) -> None:
        daemon = submission.node_id, submission.state_dir
        if submission.protocol < PROTOCOL and submission.state_dir and not submission.from_worker:
            self._submitted_at[daemon] = time.monotonic()
        else:
            self._submitted_at.pop(daemon, None)

    @contextmanager
    def during_poll(self, query: RouteQuery) -> Iterator[None]:
        is_older = 0 < query.protocol < PROTOCOL and query.wait_s > 0
        self._open_polls += is_older
        try:
            yield
        finally:
            if is_older:
                self._open_polls, self._polled_at = self._open_polls - 1, time.monotonic()

    def refusal(self) -> PoolError | None:
        """Why no definition may change now. An older daemon would ignore the fields that it does not know."""
        now = time.monotonic()
        hosts = {node for (node, _), at in self._submitted_at.items() if now - at < DAEMON_GONE_AFTER_S}
        for worker_id, member in self._fleet.members.items():
            if member.report.version and member.report.protocol < PROTOCOL and not member.lost:
                hosts.add(worker_id)
        if not hosts and not self._open_polls and now - self._polled_at > _BETWEEN_POLLS_S:
            return None
        where = ", ".join(sorted(hosts)) or "a router that has not reported its name yet"
        return invalid(f"Definitions cannot change while an older poold runs in the pool. Upgrade poold on {where}.")
