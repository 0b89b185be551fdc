"""What each kind of device reports. A sensor blocks, and a driver can hang."""

from collections.abc import Collection
from typing import Protocol

from attrs import field, frozen

from poold.domain.gpus import Device
from poold.util.units import plural


@frozen
class Reading:
    """Each text ends a sentence that begins with the device's name."""

    device: Device
    used: int = 0
    by_session: dict[int, int] = field(factory=dict)
    """The part of `used` that could be traced to each of the sessions asked about."""
    unified: bool = False
    """The GPU has no memory of its own, and uses the host's."""
    unusable: str | None = None
    """Why no engine could run on it, with the fix."""
    errors: tuple[str, ...] = ()
    """The hardware errors that the driver shows until the device is reset."""
    error_events: tuple[str, ...] = ()
    """Those that it has announced since this sensor was made. It will not tell a later sensor of them."""


class Sensor(Protocol):
    def read(self, sessions: Collection[int]) -> list[Reading]: ...


class SensorError(Exception):
    pass


def ecc_errors(count: int | None) -> tuple[str, ...]:
    return (f"has had {plural(count, 'uncorrectable ECC error')}",) if count else ()
