"""Events of the pool. Each has a sentence that says why it happened."""

import re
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
    "slept": "sleep asleep",
    "woke": "wake waking woken awake",
    "evicted": "eviction",
    "fail": "failure failures error",
    "placed": "placement",
    "registered": "add adding added",
    "removed": "removal",
    "changed": "edit",
    "rolled_back": "rollback",
    "lend": "lent loan",
    "lost": "lose losing loss",
    "spent": "spend",
    "worker": "host",
}
_AS_TOLD = {form: told for told, forms in _OTHER_FORMS.items() for form in forms.split()}
_INFLECTED = re.compile(r"([a-z]{4,}?)(?:(?<=(.))\2)?(?:ing|ed|es)|([a-z]{3,})s")


def as_told(word: str) -> str:
    """What events say in place of a word in lower case: another word, or its stem."""
    stem = found[1] or found[3] if (found := _INFLECTED.fullmatch(word)) else word
    return _AS_TOLD.get(word) or _AS_TOLD.get(stem, stem)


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
