"""The sessions that `poold login` has stored."""

import os
from pathlib import Path

import msgspec

from poold.cli.exits import Exit, Failed
from poold.util.home import expand_home


def stored_logins() -> dict[str, str]:
    """Each session's secret by its router's URL. The last is the latest."""
    try:
        return msgspec.json.decode(_file().read_bytes(), type=dict[str, str])
    except (FileNotFoundError, PermissionError, NotADirectoryError):
        return {}
    except (OSError, msgspec.DecodeError) as error:
        raise Failed(f"{_file()} cannot be read: {error}. Remove it, and sign in again.", Exit.BAD_INPUT) from None


def store_login(url: str, secret: str | None) -> None:
    logins = {each: held for each, held in stored_logins().items() if each != url} | ({url: secret} if secret else {})
    file = _file()
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        (new := file.with_suffix(".new")).touch(0o600)
        new.write_bytes(msgspec.json.encode(logins))
        new.replace(file)
    except OSError as error:
        raise Failed(f"The session cannot be stored in {file}: {error.strerror}.") from None


def _file() -> Path:
    return Path(expand_home(os.environ.get("XDG_CONFIG_HOME") or "~/.config")) / "poold/logins.json"
