"""Reads a level-2 sleeper's weights into the page cache while it waits for its GPU, so that its wake finds them there.

The wake reads the same files through the same cache, so this takes no RAM that the wake would not.
"""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from poold.devices.cpu import ram
from poold.models.instance import Assignment
from poold.util.home import expand_home
from poold.util.threads import start_thread
from poold.util.units import MIB
from poold.weights.layout import repository_folder


class Prefetch:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._reading: Future[None] | None = None
        self._stopped = threading.Event()

    def begin(self, assignment: Assignment) -> None:
        spec, size = assignment.spec, assignment.facts.weights_bytes
        if not size or (self._reading and not self._reading.done()):
            return
        if spec.model_path:
            folder = Path(expand_home(spec.model_path))
        elif spec.hub_id and assignment.commit:
            folder = repository_folder(spec.files.cache(self._environ), spec.hub_id) / "snapshots" / assignment.commit
        else:
            return
        self._stopped.clear()
        # Without a thread to spare, the wake reads the files itself.
        with suppress(RuntimeError):
            self._reading = start_thread(self._read, folder, size)

    def end(self) -> None:
        """Two readers would only take the disk from each other."""
        self._stopped.set()

    def _read(self, folder: Path, size: int) -> None:
        # More than this would push the first files out of the cache again. Linux cuts posix_fadvise short, so it reads.
        left, buffer = min(size, ram()[1] // 2), bytearray(8 * MIB)
        # The engine reports a file that cannot be read.
        with suppress(OSError):
            for path in sorted(folder.glob("*.safetensors")):
                with path.open("rb", buffering=0) as file:
                    while left > 0 and not self._stopped.is_set() and (count := file.readinto(buffer)):
                        left -= count
