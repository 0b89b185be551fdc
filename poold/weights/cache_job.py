"""The child process that lists the Hub's caches and removes weights from them. `job.py` says why it is a process.

It reads one JSON line, and writes one.
"""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub import CachedRevisionInfo, scan_cache_dir

from poold.weights.folder import SUPPORT_FILES
from poold.weights.marks import Marks
from poold.weights.partials import is_downloading, remove_abandoned


class _Commit:
    def __init__(self, source: str, revision: CachedRevisionInfo, job: dict[str, Any]) -> None:
        self.source, self.commit = source, revision.commit_hash
        # A blob may itself be a link, into the store that all repositories share.
        self.blobs = {file.blob_path.resolve(): file.size_on_disk for file in revision.files}
        self._folder = revision.snapshot_path.parent.parent
        self._marks = Marks(self._folder, self.commit)
        names = {str(file.file_path.relative_to(revision.snapshot_path)) for file in revision.files}
        weights, own = {name for name in names if not name.endswith(SUPPORT_FILES)}, self._marks.downloads()
        self.downloaded = bool(own) and weights <= own
        self.incomplete = not own <= names
        # A plan leaves only a config behind.
        self.is_listed = bool(own or weights)
        self.last_used = self._marks.last_used() or max((file.blob_last_accessed for file in revision.files), default=0)
        self.models = {model for need, models in job["needs"].items() if self.matches(need) for model in models}
        self.in_use = bool(self.models) or self._marks.is_needed_elsewhere(job["node"]) or is_downloading(self._folder)

    def matches(self, need: str) -> bool:
        if not need.startswith("/"):
            return need in (self.source, f"{self.source}@{self.commit}")
        path = Path(need)
        # A model's folder may lie in the cache, or hold links into it.
        targets = [path.resolve(), *(each.resolve() for each in path.glob("*"))]
        return any(
            each in self.blobs or each.is_relative_to(self._folder / "snapshots" / self.commit) for each in targets
        )

    def remove(self) -> None:
        # The scan is repeated, since an earlier removal changes which files only this commit has.
        cache = scan_cache_dir(self._folder.parent)
        own = frozenset(each for each in cache.repos if each.repo_path == self._folder)
        replace(cache, repos=own).delete_revisions(self.commit).execute()
        shutil.rmtree(self._marks.folder, ignore_errors=True)

    def row(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("source", "last_used", "in_use", "downloaded", "incomplete")}
        return fields | {"revision": self.commit, "bytes": sum(self.blobs.values()), "models": sorted(self.models)}


def _size(commits: list[_Commit]) -> int:
    """Commits share the files that have not changed."""
    return sum({blob: size for each in commits for blob, size in each.blobs.items()}.values())


def _to_remove(own: list[_Commit], job: dict[str, Any]) -> list[_Commit]:
    spare = sorted((each for each in own if not each.in_use), key=lambda each: each.last_used)
    if removal := job["removal"]:
        return [
            each
            for each in spare
            if removal["source"] in (None, each.source)
            and each.commit.startswith(removal["revision"] or "")
            and not any(map(each.matches, removal["keep"]))
        ]
    chosen: list[_Commit] = []
    while job["down_to"] is not None and _size([each for each in own if each not in chosen]) > job["down_to"]:
        if not spare:
            # It is no use to clear the way for a download that will be refused.
            return [] if job["for_download"] else chosen
        chosen.append(spare.pop(0))
    return chosen


def main() -> None:
    job = json.loads(sys.stdin.readline())
    folders = [folder for folder in {Path(each).resolve() for each in job["caches"]} if folder.is_dir()]
    if job["removal"] or job["down_to"] is not None:
        for repository in (each for folder in folders for each in folder.glob("models--*")):
            remove_abandoned(repository, resumable_too=bool(job["removal"]))
    caches = list(map(scan_cache_dir, folders))
    commits = [
        _Commit(repository.repo_id, revision, job)
        for cache in caches
        for repository in cache.repos
        for revision in repository.revisions
        if repository.repo_type == "model"
    ]
    own = [each for each in commits if each.downloaded]
    removed = _to_remove(own, job)
    for each in removed:
        each.remove()
    found = {
        "held": [each.row() for each in commits if each.is_listed and each not in removed],
        "removed": [each.row() for each in removed],
        "own_bytes": _size([each for each in own if each not in removed]),
        "needed_bytes": _size([each for each in own if each.in_use]),
    }
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
