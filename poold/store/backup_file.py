"""A backup is a zip file. Its comment names the store, and it holds that store's entries and the files of batches."""

import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec

from poold.domain.errors import StartupError
from poold.store.base import FORMAT_VERSION
from poold.store.errors import newer_format

ENTRIES = "store.jsonl"
"""Each line is an object with some of the entries."""
BATCH_FILES = "files/"


class _Label(msgspec.Struct):
    format: int
    store_id: str


class BackupWriter:
    def __init__(self, archive: ZipFile, member: ExitStack) -> None:
        self._archive = archive
        self._member = member
        self._open: tuple[str, IO[bytes]] | None = None

    def append(self, store_id: str, name: str, data: bytes) -> None:
        if self._open is None or self._open[0] != name:
            self._member.close()
            self._archive.comment = msgspec.json.encode(_Label(FORMAT_VERSION, store_id))
            self._open = name, self._member.enter_context(self._archive.open(name, "w", force_zip64=True))
        self._open[1].write(data)


@contextmanager
def writing_backup(path: Path) -> Iterator[BackupWriter]:
    """Only its owner can read the file. It replaces an older one only once it is whole."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".poold-backup-") as folder:
            (draft := Path(folder) / "draft").touch(0o600)
            with draft.open("wb") as file:
                with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive, ExitStack() as member:
                    yield BackupWriter(archive, member)
                os.fsync(file)
            draft.replace(path)
    except OSError as error:
        raise StartupError(f"The backup {path} cannot be written: {error.strerror}.") from None


class BackupReader:
    def __init__(self, path: Path) -> None:
        """Checks the whole file, so that a damaged one changes nothing. Raises `StartupError`."""
        self._path = path
        try:
            with ZipFile(path) as archive:
                label = msgspec.json.decode(archive.comment, type=_Label)
                if label.format > FORMAT_VERSION:
                    raise newer_format(f"The backup {path}", label.format)
                if archive.testzip() or not label.store_id.isalnum():
                    raise BadZipFile
                with archive.open(ENTRIES) as lines:
                    parts = (msgspec.json.decode(line, type=dict[str, str]) for line in lines)
                    self.entries = {key: value.encode() for part in parts for key, value in part.items()}
        except OSError as error:
            raise StartupError(f"The backup {path} cannot be read: {error.strerror}.") from None
        except (BadZipFile, KeyError, EOFError, zlib.error, msgspec.DecodeError):
            raise StartupError(f"{path} is damaged, or was not made by `poold backup`. Nothing was changed.") from None
        self.store_id = label.store_id

    def unpack_files(self, folder: Path) -> None:
        """A file that is there already is the same one, or has grown since."""
        with ZipFile(self._path) as archive:
            for member in (each for each in archive.infolist() if each.filename.startswith(BATCH_FILES)):
                target = folder / Path(member.filename).name
                if not target.exists() or target.stat().st_size < member.file_size:
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                    target.touch(0o600)
                    with archive.open(member) as source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
