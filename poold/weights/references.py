"""What a spec refers to, and where on the disk such a reference leads.

A reference is a path, a Hub id, or one commit of that as in `org/name@commit`.
"""

import os
import re
import shlex
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from poold.domain.models.spec import Spec, is_absolute
from poold.util.home import expand_home

_SEPARATORS = re.compile(r"""[\s=,:;"'\[\]{}()<>|&]+""")
_IN_CACHE = re.compile(r"(?:^|/)models--([^/]+)(?:/snapshots/([0-9a-f]{40}))?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MOST_ENTRIES = 10_000


def references_in(spec: Spec) -> set[str]:
    """All that poold would not download again by itself: a path, and whatever else the spec's words may mean."""
    found = set()
    adapters = filter(is_absolute, spec.loras.values())
    for text in (spec.model_path or "", *adapters, *spec.command, *spec.args, *spec.env.values()):
        for word in _words_in(re.sub(r"\$HOME\b|\$\{HOME\}", "~", text)):
            if is_absolute(word) or _HUB_ID.fullmatch(word):
                found.add(word)
            # The path may be relative, begin with a variable, or be one inside a container.
            if place := _IN_CACHE.search(word):
                found.add("@".join(filter(None, [place[1].replace("--", "/"), place[2]])))
    return found


def _words_in(text: str) -> Iterator[str]:
    """A word may be a flag with its value, a list, JSON, or a line for a shell, and a path may hold spaces."""
    words = [text, text.partition("=")[2], *re.findall(r'"([^"]*)"', text)]
    with suppress(ValueError):
        words += shlex.split(text) if " " in text else ()
    yield from (*words, *_SEPARATORS.split(text))


def targets_of(reference: str) -> set[Path]:
    """Where a path leads, and where the links in and below it lead. This blocks."""
    if not is_absolute(reference):
        return set()
    path = Path(expand_home(reference))
    links = (each for each in islice(_entries_below(path), _MOST_ENTRIES) if each.is_symlink())
    return {Path(os.path.realpath(each)) for each in (path, *links)}


def _entries_below(path: Path) -> Iterator[os.DirEntry[str]]:
    """The nearest first. A folder that holds the cache does not refer to all that is in it."""
    folders = deque([str(path)])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                yield entry
                if entry.is_dir(follow_symlinks=False) and not entry.name.startswith("models--"):
                    folders.append(entry.path)
