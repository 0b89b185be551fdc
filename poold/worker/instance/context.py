"""What the instances of one worker share."""

from collections.abc import Callable

from attrs import frozen

from poold.config.schema import Config
from poold.telemetry.events import EventFeed


@frozen(kw_only=True)
class InstanceContext:
    config: Callable[[], Config]
    now: Callable[[], float]
    """Unix time from a monotonic clock."""
    events: EventFeed
    changed: Callable[[str], None]
    """Called with an instance's id when its phase has changed, or what is wanted of it."""
    is_contended: Callable[[], bool]
    """Whether some instance waits for a GPU, so that the end of any request matters."""
