"""Events of the pool. Each has a sentence that says why it happened."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any

from attrs import frozen

AuditSink = Callable[[dict[str, Any]], None]
"""Takes the audit entry of one call."""


class EventKind(StrEnum):
    PLACED = "placed"
    REMOVED = "removed"
    STARTED = "started"
    SLEPT = "slept"
    WOKE = "woke"
    UNLOADED = "unloaded"
    EVICTED = "evicted"
    CRASHED = "crashed"
    CRASH_LOOP = "crash_loop"
    START_FAILED = "start_failed"
    SERVICE_FAILING = "service_failing"
    SERVICE_RECOVERED = "service_recovered"
    TARGET_SKIPPED = "target_skipped"
    TARGET_RESTORED = "target_restored"
    CACHE_FULL = "cache_full"
    DEVICE_CHANGED = "device_changed"
    ADOPTED = "adopted"
    PENDING = "pending"
    STILL_PENDING = "still_pending"
    SCALED = "scaled"
    MODEL_CHANGED = "model_changed"
    SPLIT_CHANGED = "split_changed"
    TEAM_CHANGED = "team_changed"
    ROLLED_BACK = "rolled_back"
    CANARY_FAILED = "canary_failed"
    ADAPTER_CHANGED = "adapter_changed"
    WEIGHTS_REMOVED = "weights_removed"
    WORKER_JOINED = "worker_joined"
    WORKER_LOST = "worker_lost"
    WORKER_CHANGED = "worker_changed"
    LEADER = "leader"
    BATCH_STARTED = "batch_started"
    BATCH_ENDED = "batch_ended"
    BUDGET_LOW = "budget_low"
    BUDGET_SPENT = "budget_spent"


TROUBLE = frozenset(
    {
        EventKind.CRASHED,
        EventKind.CRASH_LOOP,
        EventKind.START_FAILED,
        EventKind.SERVICE_FAILING,
        EventKind.ROLLED_BACK,
        EventKind.CANARY_FAILED,
        EventKind.WORKER_LOST,
        EventKind.STILL_PENDING,
        EventKind.BUDGET_SPENT,
    }
)
WORTH_A_LOOK = TROUBLE | {EventKind.PENDING, EventKind.CACHE_FULL, EventKind.DEVICE_CHANGED, EventKind.BUDGET_LOW}

# Events tell of the past, and people search for other forms of the word.
_OTHER_FORMS = {
    "slept": "sleep sleeps sleeping asleep",
    "woke": "wake wakes waking woken awake",
    "started": "start starts starting",
    "stopp": "stop stops stopping stopped",
    "evicted": "evicts evicting eviction evictions",
    "unloaded": "unloads unloading",
    "crash": "crashes crashing crashed",
    "fail": "fails failing failed failure failures error errors",
    "placed": "placing placement",
    "removed": "removes removing removal",
    "changed": "changes changing edit edits edited",
    "scaled": "scales scaling",
    "rolled_back": "rollback rollbacks",
    "drain": "drains draining drained",
    "lend": "lent lends lending loan",
    "lost": "lose loses loss",
    "spent": "spend spends spending",
    "worker": "host hosts workers",
    "batch": "batches",
    "split": "splits",
}
_AS_TOLD = {form: told for told, forms in _OTHER_FORMS.items() for form in forms.split()}


def as_told(word: str) -> str:
    """What events say in place of a word in lower case."""
    return _AS_TOLD.get(word, word)


@frozen(kw_only=True)
class PoolEvent:
    number: int = 0
    """Increases with each event of a feed."""
    time: float
    kind: str
    """An `EventKind`, or a kind that only a newer peer knows."""
    message: str
    model: str | None = None
    worker_id: str | None = None
    level: int | None = None
    """The level slept at or woken from."""
    duration_s: float | None = None
