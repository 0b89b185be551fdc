"""Paths that begin with a tilde."""

from pathlib import Path


def expand_home(path: str) -> str:
    try:
        return str(Path(path).expanduser())
    except RuntimeError:
        return path
