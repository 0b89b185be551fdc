"""What passes between poold and the job in `files.py`.

The job writes JSON lines: any number with "progress", then one with "files" or "problem".
The progress lines stop when a read blocks, so poold can tell that the job has stalled.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple


class FilesJob(NamedTuple):
    name: str | None
    """On the Hub."""
    revision: str | None
    rigour: str
    path: str | None = None
    cache_dir: str | None = None
    fetch: bool = False
    gguf: bool = False
    projector: bool = False
    adapters: Sequence[str] = ()
    only_lists: bool = False
    """Ask the Hub only for the commit and the hashes of its files."""


def send(**message: Any) -> None:
    print(json.dumps(message), flush=True)
