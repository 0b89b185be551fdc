"""Unix sockets for engines, in folders that only this user can enter. These calls block."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

_LONGEST_PATH = 107
_TEMPORARY_PREFIX = "poold-socket-"


def new_socket_path(state_dir: Path, *, alone: bool = False) -> str:
    """Each launch gets a new name, since an engine does not remove a file that is in its way.

    A socket that is `alone` has a folder of its own, which a container can be given.
    """
    folder, name = state_dir.absolute() / "sockets", f"{secrets.token_hex(4)}.sock"
    path = folder / f"{_TEMPORARY_PREFIX}{secrets.token_hex(4)}" / name if alone else folder / name
    if len(os.fsencode(path)) > _LONGEST_PATH:
        return str(Path(tempfile.mkdtemp(prefix=_TEMPORARY_PREFIX, dir="/tmp"), name))
    for each in (folder, path.parent):
        each.mkdir(mode=0o700, exist_ok=True)
        each.chmod(0o700)
    return str(path)


def remove_socket(path: str) -> None:
    with suppress(OSError):
        Path(path).unlink(missing_ok=True)
        if (folder := Path(path).parent).name.startswith(_TEMPORARY_PREFIX):
            folder.rmdir()
