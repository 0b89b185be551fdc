"""The messages that only daemons send to each other."""

from attrs import field, frozen

from poold.domain import checks
from poold.domain.access import ImportedKey
from poold.domain.quotas import Team
from poold.domain.splits import Split
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.wire.term import Term

# Daemons submit again on a timer, since the manager may have a new store. An unchanged submission writes nothing.
SUBMIT_EVERY_S = 30
DAEMON_GONE_AFTER_S = 3 * SUBMIT_EVERY_S


@frozen(kw_only=True)
class Submission:
    """All that one daemon's config file and command line define."""

    node_id: str = field(validator=checks.name)
    origin: str
    state_dir: str | None = None
    """This distinguishes two daemons that run on one host with the same id."""
    from_worker: bool = False
    protocol: int = 0
    models: tuple[ModelSpec, ...] = ()
    splits: tuple[Split, ...] = ()
    teams: tuple[Team, ...] = ()
    keys: tuple[ImportedKey, ...] = ()
    key_ids: tuple[str, ...] = ()
    """Of its `api_keys`."""

    @property
    def place(self) -> str:
        """For messages, as in "/etc/poold/poold.toml on gpu-1"."""
        return f"{self.origin} on {self.node_id}"

    @property
    def definitions(self) -> tuple[ModelSpec | Split | Team | ImportedKey, ...]:
        return *self.models, *self.splits, *self.teams, *self.keys


@frozen
class SubmissionReply:
    refused: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@frozen(kw_only=True)
class HeartbeatReply:
    status: str = "ok"
    term: Term
    heartbeat_interval_s: float | None = None
    """The manager's interval. A worker uses it if its own is longer."""
    warning: str | None = None
    takes_changes: bool = False
    """The next reports may leave out the instances that have not changed."""


@frozen(kw_only=True)
class Orders:
    """A manager's orders for one worker. Orders are idempotent."""

    term: Term
    stop: tuple[str, ...] = ()
    assign: tuple[Assignment, ...] = ()
    load: tuple[str, ...] = ()
    """The instances to start or wake, with their crash counts reset."""
    reasons: dict[str, str] = field(factory=dict)
    """Why each instance in `stop` is stopped."""
    spec_hashes: dict[str, str] = field(factory=dict)
    """By assignment id. A worker's own hash differs if the worker has skipped a field that it does not know."""


@frozen(kw_only=True)
class CrashPardon:
    alias: str
    crash: str


@frozen(kw_only=True)
class TokenQuery:
    alias: str
    ran_s: float


@frozen
class TokenEstimate:
    tokens: int | None = None
    """None if the engine has no counter to go by."""


@frozen
class HeldLeases:
    by_instance: dict[str, int]
