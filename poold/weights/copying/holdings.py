"""The files of a model that this host holds whole, each with its hash. Every function here blocks."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from poold.domain.models.weights import DIGEST, OfferedFile, WeightsOffer, WeightsWish
from poold.util.home import expand_home
from poold.weights import gguf
from poold.weights.folder import SUPPORT_FILES, FilesError, Rigour, read_folder
from poold.weights.layout import repository_folder, snapshot_folder
from poold.weights.quantisations import model_files, projector_file

_NOT_WHOLE = OSError, ValueError, FilesError, gguf.BadGguf


class HeldFiles(NamedTuple):
    folder: Path
    offer: WeightsOffer


def in_cache(caches: Iterable[Path], wish: WeightsWish) -> HeldFiles | None:
    """A blob is named by the Hub's hash of it. A commit with a file that is no link to a blob is not offered."""
    for cache in caches:
        with suppress(*_NOT_WHOLE):
            snapshot, names = _whole_snapshot(cache, wish)
            files = tuple(_described(snapshot, name, (snapshot / name).readlink().name) for name in names)
            refs = snapshot.parent.parent / "refs"
            branches = tuple(name for name in _names_in(refs) if (refs / name).read_text().strip() == snapshot.name)
            if all(DIGEST.fullmatch(each.digest) for each in files):
                return HeldFiles(snapshot, WeightsOffer(commit=snapshot.name, branches=branches, files=files))
    return None


def is_in_cache(cache: Path, wish: WeightsWish) -> bool:
    with suppress(*_NOT_WHOLE):
        return bool(_whole_snapshot(cache, wish))
    return False


def paths_at(source: str) -> tuple[Path, list[str]] | None:
    """The folder of a model at a path, and its files there."""
    path = Path(expand_home(source))
    with suppress(*_NOT_WHOLE):
        if path.is_dir():
            read_folder(path, Rigour.PLACEHOLDERS)
            return path, _names_in(path)
        parts = gguf.read_model(path)[1] if path.suffix.lower() == ".gguf" else [path]
        if path.is_file():
            # The first part comes last, so that the model appears only when it is whole.
            return path.parent, [each.name for each in reversed(parts)]
    return None


def at_path(source: str) -> HeldFiles | None:
    """This reads every file, since nothing else knows their hashes."""
    if not (found := paths_at(source)):
        return None
    (folder, names), files = found, []
    with suppress(*_NOT_WHOLE):
        for name in names:
            with (folder / name).open("rb") as file:
                files.append(_described(folder, name, hashlib.file_digest(file, "sha256").hexdigest()))
        return HeldFiles(folder, WeightsOffer(files=tuple(files), is_folder=Path(expand_home(source)).is_dir()))
    return None


def _whole_snapshot(cache: Path, wish: WeightsWish) -> tuple[Path, list[str]]:
    """The weights come last, since their presence is what makes a commit count as whole."""
    snapshot = snapshot_folder(repository_folder(cache, wish.repository), wish.revision)
    names = _names_in(snapshot)
    if wish.gguf:
        parts = model_files(names, wish.source.partition(":")[2])
        gguf.read_model(snapshot / parts[0])
        return snapshot, [*filter(None, [projector_file(names)]), *parts]
    if not (weights := read_folder(snapshot, Rigour.PLACEHOLDERS)[0]):
        raise FilesError("no_path")
    support = [name for name in names if name.endswith(SUPPORT_FILES)]
    return snapshot, [*support, *(str(each.relative_to(snapshot)) for each in weights)]


def _names_in(folder: Path) -> list[str]:
    """Without hidden files, such as `.git` and `.env`."""
    names = (str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())
    return sorted(name for name in names if "/." not in f"/{name}")


def _described(folder: Path, name: str, digest: str) -> OfferedFile:
    status = (folder / name).stat()
    return OfferedFile(name=name, size=status.st_size, digest=digest, changed_at=status.st_mtime)
