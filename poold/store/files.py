"""Small state files, each replaced whole and marked with its format."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from poold.domain import codec
from poold.domain.errors import PoolError, StartupError
from poold.store.base import FORMAT_VERSION
from poold.store.reserve import DiskReserve
from poold.util.disk import sync_folder
from poold.util.errors import is_disk_full
from poold.util.tasks import within

log = logging.getLogger(__name__)
T = TypeVar("T")

_DEADLINE_S = 10


class DamagedFile(StartupError):
    pass


class StateFiles:
    """Works in one thread, so that files change in the order in which that was asked for."""

    def __init__(self, reserve: DiskReserve | None = None) -> None:
        self._reserve = reserve
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="state-files")

    async def read(self, path: Path, cls: type[T]) -> T | None:
        return await asyncio.wrap_future(self._thread.submit(_read, path, cls))

    async def read_or_set_aside(self, path: Path, cls: type[T]) -> T | None:
        """For a file that poold can start without. A damaged one is renamed, so that nothing overwrites it."""
        try:
            return await self.read(path, cls)
        except DamagedFile:
            aside = path.with_name(f"{path.name}.damaged-{int(time.time())}")
            with suppress(OSError):
                await _wait_for_change(self._thread.submit(os.rename, path, aside))
            log.warning("%s is damaged, so poold starts without its contents. It is set aside as %s.", path, aside.name)
            return None

    async def write(self, path: Path, value: object, *, durable: bool = True, essential: bool = False) -> None:
        """A write that is not durable survives the death of poold, but a power cut may undo it.

        An essential write draws on the reserve if the disk is full.
        """
        write = partial(_write, path, value, durable)
        if essential and self._reserve:
            write = partial(self._reserve.write, write, is_disk_full)
        await _wait_for_change(self._thread.submit(write))

    async def list(self, folder: Path, pattern: str) -> Sequence[Path]:
        return await asyncio.wrap_future(self._thread.submit(lambda: tuple(folder.glob(pattern))))

    async def remove(self, path: Path) -> None:
        await _wait_for_change(self._thread.submit(_remove, path))

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)


async def _wait_for_change(change: Future[None]) -> None:
    """The change continues if its caller is cancelled.

    Its error is then retrieved here, so that asyncio does not log it.
    """
    outcome = asyncio.wrap_future(change)
    outcome.add_done_callback(lambda _: outcome.cancelled() or outcome.exception())
    await within(asyncio.shield(outcome), _DEADLINE_S)


def _read(path: Path, cls: type[T]) -> T | None:
    try:
        data = path.read_bytes()
        if not data.strip(b"\0") and _last_durable(path).exists():
            # After a power cut, some file systems leave an empty or zeroed file where a rename was not synced.
            data = _last_durable(path).read_bytes()
        stored = codec.parse_json(data)
        version = stored["format"]
        if version > FORMAT_VERSION:
            newer = f"was written by a newer poold (format {version}; this one reads {FORMAT_VERSION})"
            raise StartupError(f"{path} {newer}. Upgrade poold, or use another state_dir.")
        return codec.read(stored["data"], cls)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
    except (PoolError, KeyError, TypeError):
        raise DamagedFile(f"{path} is damaged. Restore it from a backup, or move it away.") from None


def _write(path: Path, value: object, durable: bool) -> None:
    data = msgspec.json.encode({"format": FORMAT_VERSION, "data": codec.write(value)})
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not durable:
            with suppress(OSError):
                _last_durable(path).hardlink_to(path)
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)
        _last_durable(path).unlink(missing_ok=True)


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    _last_durable(path).unlink(missing_ok=True)


def _last_durable(path: Path) -> Path:
    return path.with_suffix(".synced")
