"""Works out the mounts with which a container reads the same files as a process on the host would."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from poold.domain.failures import EngineFailure, Retry

# The kernel's limit for one path.
_MOST_LINKS = 40
# A folder may also hold a virtual environment, or be a whole home. No model's files lie deeper, or in these places.
_DEEPEST_LINK = 5
_OF_THE_IMAGE = re.compile(r"(/usr(/local)?)?/(s?bin|lib\w*|etc|proc|sys|dev)(/|$)")


class Mounts:
    """Making one blocks.

    A mount hides the links in its own path, but not those inside it. So each of these is followed as the container will
    follow it, and the host's file is mounted wherever that leads out of the other mounts.
    """

    def __init__(self, writable: Iterable[Path], readable: Iterable[Path]) -> None:
        self.writable = {Path(os.path.normpath(each)): each.resolve() for each in writable}
        self.readable: dict[Path, Path] = {}
        """Both give the host's path for each path in the container."""
        self._left_folders: set[Path] = set()
        paths = [each for each in readable if each not in self.writable]
        before = None
        # A folder's mount replaces those below it, and so may uncover further links.
        while self.readable != before:
            before = dict(self.readable)
            self._cover(paths)

    @property
    def empty_folders(self) -> list[Path]:
        """A path such as a/../b needs a folder at a, although it reads nothing there."""
        mounted = [*self.writable, *self.readable]
        lacking = (each for each in self._left_folders if not self._on_host(each))
        return sorted(each for each in lacking if not any(at.is_relative_to(each) for at in mounted))

    def _cover(self, paths: Iterable[Path]) -> None:
        pending, walked = [(each, each) for each in paths], set()
        while pending:
            path, on_host = pending.pop()
            if not os.path.exists(on_host):  # noqa: PTH110 - Path.exists raises for a name that is too long.
                continue
            at, real = self._follow(path), on_host.resolve()
            if at == at.parent or real == real.parent:
                continue
            if (seen := self._on_host(at)) is None:
                self.readable = {each: src for each, src in self.readable.items() if not each.is_relative_to(at)}
                self.readable[at] = real
            elif seen != real:
                message = f"A container cannot be given {on_host}: its link leads to {at}, where {seen} is mounted"
                raise EngineFailure(f"{message}. Name the model's files by their real paths.", Retry.NEVER)
            if at not in walked:
                walked.add(at)
                pending += [(at / link.relative_to(real), link) for link in _links_in(real)]

    def _follow(self, path: Path) -> Path:
        at, names, links = Path("/"), list(reversed(path.parts)), 0
        while names and links <= _MOST_LINKS:
            if (name := names.pop()) == "..":
                self._left_folders.add(at)
                at = at.parent
            elif (seen := self._on_host(at / name)) and seen.is_symlink():
                names += reversed(seen.readlink().parts)
                links += 1
            else:
                at /= name
        return at

    def _on_host(self, path: Path) -> Path | None:
        """What the container finds at a path, if that is a file of the host."""
        for at in (path, *path.parents):
            if source := self.writable.get(at) or self.readable.get(at):
                return source / path.relative_to(at)
        return None


def _links_in(folder: Path, depth: int = 1) -> Iterator[Path]:
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except (NotADirectoryError, PermissionError, FileNotFoundError):
        return
    for entry in entries:
        if entry.is_symlink():
            if not _OF_THE_IMAGE.match(os.path.realpath(entry)):
                yield Path(entry)
        elif entry.is_dir() and depth < _DEEPEST_LINK and not entry.name.startswith("."):
            yield from _links_in(Path(entry), depth + 1)
