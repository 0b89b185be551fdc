"""The launchers that this poold has."""

from poold.launchers.base import Handle, Launcher
from poold.launchers.process import ProcessLauncher

LAUNCHERS: dict[str, Launcher] = {each.name: each for each in (ProcessLauncher(),)}


def can_adopt(handle: Handle) -> bool:
    """False for a handle that only a newer poold can read."""
    return handle.launcher in LAUNCHERS and handle.version <= LAUNCHERS[handle.launcher].handle_version
