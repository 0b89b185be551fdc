"""Which managers and routers of the pool are too old for a definition. Placement checks the workers."""

import math
import time

from attrs import evolve
from yarl import URL

from poold.config.schema import Config, Role
from poold.domain.errors import PoolError, invalid
from poold.domain.models.features import missing_features, own_features
from poold.domain.models.spec import ModelSpec
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.domain.wire.messages import SUBMIT_EVERY_S, Submission
from poold.domain.wire.routes import PROTOCOL, RouteQuery
from poold.manager.cluster.fleet import Fleet

# Every daemon submits its config on a timer, even an empty one, and every router polls the routes.
DAEMON_GONE_AFTER_S = 3 * SUBMIT_EVERY_S
_ROUTER_GONE_AFTER_S = 15


class Versions:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._config = config
        self._fleet = fleet
        self._daemons: dict[str, tuple[float, Submission]] = {}
        self._old_router_seen_at = -math.inf

    def note_daemon(self, submission: Submission) -> None:
        now = time.monotonic()
        self._daemons = {node: each for node, each in self._daemons.items() if now - each[0] < DAEMON_GONE_AFTER_S}
        self._daemons[submission.node_id] = now, evolve(submission, models=(), splits=(), teams=())

    def note_router(self, query: RouteQuery) -> None:
        if query.protocol < PROTOCOL:
            self._old_router_seen_at = time.monotonic()

    def refusal(self, spec: ModelSpec | Split | Team) -> PoolError | None:
        if not (used := missing_features(spec, ())):
            return None
        now = time.monotonic()
        old_router = now - self._old_router_seen_at < _ROUTER_GONE_AFTER_S
        too_old = {
            node
            for node, (seen_at, daemon) in self._daemons.items()
            if now - seen_at < DAEMON_GONE_AFTER_S
            and missing_features(spec, daemon.features)
            and self._may_manage_or_route(daemon, old_router)
        }
        if missing_features(spec, own_features()):
            too_old.add(self._config.node.id)
        if not too_old and not old_router:
            return None
        hosts = ", ".join(sorted(too_old)) or "a router that has not reported its name yet"
        name = spec.alias if isinstance(spec, ModelSpec) else spec.name
        return invalid(f"{name!r} uses the {used}, which needs a newer poold on {hosts}. Upgrade it there first.")

    def _may_manage_or_route(self, daemon: Submission, old_router: bool) -> bool:
        if daemon.roles:
            return daemon.roles != (Role.WORKER,)
        # A daemon of the first release says only whether it has a worker.
        if old_router or not daemon.from_worker:
            return True
        member = self._fleet.members.get(daemon.node_id)
        managers = {URL(url).host for url in self._config.cluster.managers}
        return bool(self._config.manager.etcd and member and URL(member.report.worker_url).host in managers)
