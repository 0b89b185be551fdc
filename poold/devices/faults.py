"""The hardware errors that keep GPUs out of service, until a reset ends them or an operator clears them."""

from contextlib import suppress
from pathlib import Path

from attrs import evolve, field, frozen

from poold.devices.sensor import Reading
from poold.launchers import procfs
from poold.store.files import StateFiles


@frozen
class _Stored:
    """By the GPUs' UUIDs. A reboot resets every GPU."""

    boot_id: str
    events: dict[str, tuple[str, ...]] = field(factory=dict)
    cleared: dict[str, tuple[str, ...]] = field(factory=dict)


class Faults:
    def __init__(self, files: StateFiles, path: Path) -> None:
        self._files = files
        self._path = path
        self._state = self._saved = _Stored("")
        self._shown: dict[str, tuple[str, ...]] = {}

    async def open(self) -> None:
        stored, boot_id = await self._files.read_or_set_aside(self._path, _Stored), procfs.boot_id()
        self._state = self._saved = stored if stored and stored.boot_id == boot_id else _Stored(boot_id)

    def of(self, reading: Reading) -> str | None:
        """Take in the reading, and return the first of its GPU's errors that has not been cleared."""
        state, uuid = self._state, reading.device.uuid
        events = reading.error_events or state.events.get(uuid, ())
        self._shown[uuid] = shown = *events, *reading.errors
        # After a reset, the same error would be a new one.
        cleared = tuple(each for each in state.cleared.get(uuid, ()) if each in shown)
        self._state = evolve(
            state, events=_with(state.events, uuid, events), cleared=_with(state.cleared, uuid, cleared)
        )
        return next((each for each in shown if each not in cleared), None)

    def clear(self, uuid: str) -> None:
        self._state = evolve(self._state, cleared=_with(self._state.cleared, uuid, self._shown.get(uuid, ())))

    async def save(self) -> None:
        """On a full disk, the next call tries again."""
        if (state := self._state) != self._saved:
            with suppress(OSError):
                await self._files.write(self._path, state, essential=True)
                self._saved = state


def _with(errors: dict[str, tuple[str, ...]], uuid: str, own: tuple[str, ...]) -> dict[str, tuple[str, ...]]:
    return {key: each for key, each in (errors | {uuid: own}).items() if each}
