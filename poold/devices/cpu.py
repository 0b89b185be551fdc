"""The RAM of a host, which is its one device if it has no GPU."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from poold.devices.sensor import Reading
from poold.domain.gpus import HOST_RAM, HOST_RAM_NAME, Device, DeviceKind
from poold.launchers import procfs


class HostRam:
    def read(self, sessions: Collection[int]) -> list[Reading]:
        total, available = ram()
        by_session: Counter[int] = Counter()
        for process in procfs.in_sessions(sessions) if sessions else ():
            by_session[process.session] += procfs.private_bytes(process.pid)
        device = Device(index=HOST_RAM, name=HOST_RAM_NAME, uuid="ram", kind=DeviceKind.CPU, total_bytes=total)
        return [Reading(device, total - available, by_session)]


def ram(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> tuple[int, int]:
    """Total and available host RAM, within the limits of this process's cgroup and those above it."""
    memory = psutil.virtual_memory()
    total, available = memory.total, memory.available
    for limit_file, used_key in _cgroup_limits(cgroups, membership):
        with suppress(OSError, ValueError):
            limit = int(limit_file.read_text())
            total = min(total, limit)
            stats = dict(line.split() for line in limit_file.with_name("memory.stat").read_text().splitlines())
            available = min(available, limit - int(stats.get(used_key, 0)))
    return total, max(min(available, total), 0)


def _cgroup_limits(cgroups: Path, membership: Path) -> list[tuple[Path, str]]:
    limits: list[tuple[Path, str]] = []
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                if not controllers:
                    limits.append((cgroups / group / "memory.max", "anon"))
                elif "memory" in controllers.split(","):
                    limits.append((cgroups / "memory" / group / "memory.limit_in_bytes", "total_rss"))
    return limits
