"""The launchers that this poold has."""

from poold.launchers.base import Handle, Launcher
from poold.launchers.container import ContainerLauncher
from poold.launchers.process import ProcessLauncher
from poold.launchers.standby import Standby

# A forked engine does not depend on its standby, so it is adopted as a plain process.
LAUNCHERS: dict[str, Launcher] = dict.fromkeys((ProcessLauncher.name, Standby.name), ProcessLauncher())
LAUNCHERS[ContainerLauncher.name] = ContainerLauncher()


def can_adopt(handle: Handle) -> bool:
    """False for a handle that only a newer poold can read."""
    return handle.launcher in LAUNCHERS and handle.version <= LAUNCHERS[handle.launcher].handle_version
