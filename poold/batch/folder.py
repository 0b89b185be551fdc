"""The folder that holds uploads and results. Its methods block.

No name in it comes from a client. A leader writes only to files that it has begun itself, so one that has been
replaced without knowing it can spoil nothing.
"""

import os
import secrets
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from poold.util.disk import sync_folder
from poold.wire.batches import CHUNK_BYTES, Segment

_ABANDONED_AFTER_S = 3600


def new_id(prefix: str) -> str:
    """Ids sort by the time at which they were made."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(4)}"


class BatchFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def write(self, name: str, offset: int, data: bytes, *, durable: bool) -> None:
        """This is idempotent."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with os.fdopen(os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            if offset > file.seek(0, os.SEEK_END):
                raise FileNotFoundError(2, "Its beginning is missing. Do all managers share the folder?", name)
            file.seek(offset)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        if durable and not (offset and data):
            sync_folder(self.path)

    def open(self, segment: Segment) -> BinaryIO:
        return (self.path / segment.name).open("rb")

    def read(self, segments: Iterable[Segment], offset: int, size: int = CHUNK_BYTES) -> bytes:
        """Up to `size` bytes, but never from two segments."""
        for segment in segments:
            if offset < segment.size:
                with self.open(segment) as file:
                    return os.pread(file.fileno(), min(size, segment.size - offset), offset)
            offset -= segment.size
        return b""

    def lines(self, segments: Iterable[Segment]) -> Iterator[bytes]:
        for segment in segments:
            with self.open(segment) as file:
                while (left := segment.size - file.tell()) and (line := file.readline(left)):
                    yield line

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(OSError):
                (self.path / name).unlink()

    def remove_abandoned(self, in_use: Collection[str]) -> None:
        """What a crash has left: half an upload, or a file whose record is gone."""
        with suppress(OSError):
            unused = (path for path in self.path.iterdir() if path.name not in in_use)
            self.remove([path.name for path in unused if path.stat().st_mtime < time.time() - _ABANDONED_AFTER_S])
