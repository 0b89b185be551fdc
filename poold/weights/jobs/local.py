"""Reads a model's files on this host."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from poold.weights import gguf
from poold.weights.folder import FilesError, Rigour, read_folder
from poold.weights.jobs.messages import send

_READING = "reading the weights from disk"
_READ_BYTES = 16 << 20


def inspect_folder(folder: Path, rigour: Rigour, *, preload: bool) -> dict[str, Any]:
    weights, found = ([folder], {}) if folder.is_file() else read_folder(folder, rigour, must_have_weights=preload)
    size = sum(path.stat().st_size for path in weights)
    if preload:
        preload_weights(weights, size)
    return found | {"weights_bytes": size or None}


def inspect_gguf(path: Path, *, preload: bool, projector: Path | None = None) -> dict[str, Any]:
    if not path.exists():
        raise FilesError("no_path")
    header, parts = gguf.read_model(path)
    files = [*parts, projector] if projector else parts
    size = sum(file.stat().st_size for file in files)
    if preload:
        preload_weights(files, size)
    paths = {
        "parts": list(map(str, parts)),
        "projector": projector and str(projector),
        "has_projector": bool(projector),
    }
    return {"weights_bytes": size, "configs": {"gguf": header}} | paths


def preload_weights(weights: list[Path], size: int) -> None:
    """Read the weights into the page cache now, so that the start holds its GPU for less time."""
    if size > psutil.virtual_memory().available / 2:
        return
    with open(os.devnull, "wb") as sink:  # noqa: PTH123
        for path in weights:
            send(progress=_READING)
            with path.open("rb") as file, suppress(OSError):
                while os.sendfile(sink.fileno(), file.fileno(), None, _READ_BYTES):
                    send(progress=_READING)
