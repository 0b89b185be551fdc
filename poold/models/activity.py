"""What an instance is doing, in the one word that the dashboard and the timeline show."""

from poold.domain.models.level import Level
from poold.models.instance import InstanceReport, Status

AWAKE, WAKING, STARTING, PAUSED = "awake", "waking", "starting", "paused"
SLEEP_1, SLEEP_2, UNLOADED = "sleep1", "sleep2", "unloaded"
STOPPING, FAILING, FAILED = "stopping", "failing", "failed"

_BY_LEVEL = {Level.ACTIVE: AWAKE, Level.SLEEP_1: SLEEP_1, Level.SLEEP_2: SLEEP_2}


def activity_of(instance: InstanceReport) -> str:
    if instance.leaving:
        return STOPPING
    if instance.status is Status.STARTING and instance.pid is None and instance.rivals:
        # Its start has not begun, and a spare may wait long for a quiet moment.
        return UNLOADED
    if instance.status is not Status.RUNNING:
        return FAILED if instance.status is Status.ERROR else STARTING
    if instance.is_failing:
        return FAILING
    if instance.detail == WAKING:
        return WAKING
    return PAUSED if instance.paused_requests else _BY_LEVEL.get(instance.sleep_level, UNLOADED)
