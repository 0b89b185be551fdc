"""Disk space that is held back, so that what must not be lost can still be written on a full disk."""

import logging
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from poold.util.units import MIB
from poold.util.warn_once import WarnOnce

log = logging.getLogger(__name__)
T = TypeVar("T")

RESERVE_FILE = "reserve"
_SIZE = 8 * MIB
_STEP = 32 * 1024
_BLOCK = 4096


class DiskReserve:
    """A file of zeros that shrinks to make room. Every call blocks, and may come from any thread."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / RESERVE_FILE
        self._lock = threading.Lock()
        self._warning = WarnOnce(log, f"The disk of {folder} has room again.")

    def fill(self) -> None:
        """Grow to the full size, or to a quarter of the space that is left on a small disk."""
        with self._lock, suppress(OSError):
            held = self._size()
            wanted = min(_SIZE, (held + shutil.disk_usage(self._path.parent).free) // 4)
            self._grow_to(wanted)
            if wanted >= held:
                self._warning.clear()

    def write(self, attempt: Callable[[], T], is_full: Callable[[Exception], bool]) -> T:
        """Call `attempt`, and call it again with more room for as long as it fails for lack of room."""
        try:
            return attempt()
        except Exception as error:
            if not is_full(error):
                raise
        with self._lock:
            self._warning.warn(
                f"No space left on device for {self._path.parent}. Records, revocations and usage now draw on a "
                "small reserve. Make room there."
            )
            held, lent = self._size(), _STEP
            try:
                while True:
                    with suppress(OSError):
                        os.truncate(self._path, max(held - lent, 0))
                    try:
                        return attempt()
                    except Exception as error:
                        if lent >= held or not is_full(error):
                            raise
                    lent *= 2
            finally:
                # A write needs most of its room only for a moment. Logs would take that room if it stayed free.
                with suppress(OSError):
                    self._grow_to(held)

    def _size(self) -> int:
        with suppress(OSError):
            return self._path.stat().st_size
        return 0

    def _grow_to(self, size: int) -> None:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            at, step = self._size(), MIB
            while at < size and step >= _BLOCK:
                try:
                    os.posix_fallocate(descriptor, at, min(step, size - at))
                    at += step
                except OSError:
                    step //= 2
        finally:
            os.close(descriptor)
