"""The job that lists the Hub's caches and removes weights from them. It answers with one line of JSON."""

import hashlib
import json
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import CachedFileInfo, CachedRevisionInfo, scan_cache_dir

from poold.weights.folder import SUPPORT_FILES
from poold.weights.marks import Marks
from poold.weights.partials import is_downloading, remove_abandoned
from poold.weights.references import targets_of

_targets_of = cache(targets_of)


class _Commit:
    def __init__(self, source: str, revision: CachedRevisionInfo, job: dict[str, Any]) -> None:
        self.source, self.commit = source, revision.commit_hash
        self._revision, self._folder = revision, revision.snapshot_path.parent.parent
        self._marks = Marks(self._folder, self.commit)
        files = {str(file.file_path.relative_to(revision.snapshot_path)): file for file in revision.files}
        marked = self._marks.downloads()
        self._own = [file for name, file in files.items() if name in marked]
        self._blobs, self.own_blobs = _blobs_of(revision.files), _blobs_of(self._own)
        self.downloaded, self.incomplete = bool(_weights_among(marked)), not _weights_among(marked) <= files.keys()
        # A plan leaves only a config behind.
        self.is_listed = bool(_weights_among([*marked, *files]))
        self.last_used = self._marks.last_used() or max((file.blob_last_accessed for file in revision.files), default=0)
        self.models = {model for need, models in job["needs"].items() if self.matches(need) for model in models}
        self.in_use = bool(self.models) or self._marks.is_needed_elsewhere(job["node"]) or is_downloading(self._folder)

    def matches(self, reference: str) -> bool:
        if not (targets := _targets_of(reference)):
            return reference.lower() in (self.source.lower(), f"{self.source}@{self.commit}".lower())
        snapshot = self._revision.snapshot_path
        is_inside = any(each.is_relative_to(snapshot) for each in targets)
        return is_inside or not targets.isdisjoint([*self._blobs, self._folder, snapshot.parent])

    def remove(self) -> None:
        """Only the files that poold downloaded, as it downloaded them."""
        folder, snapshot = self._folder, self._revision.snapshot_path
        has_links = any(file.file_path.is_symlink() for file in self._revision.files)
        linked = _blobs_linked(folder)
        for file in self._own:
            if _is_untouched(file.file_path, folder, has_links=has_links):
                file.file_path.unlink()
        # The library also frees a blob's place in the store that all repositories share.
        replace(scan_cache_dir(folder.parent).delete_revisions(), blobs=linked - _blobs_linked(folder)).execute()
        for notes in (self._marks.folder, folder / ".no_exist" / self.commit):
            shutil.rmtree(notes, ignore_errors=True)
        _remove_empty(snapshot)
        for name in () if snapshot.exists() else self._revision.refs:
            (folder / "refs" / name).unlink(missing_ok=True)
        if not any(snapshot.parent.iterdir()):
            _remove_empty(folder)

    def row(self, *, is_removed: bool = False) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("source", "last_used", "in_use", "downloaded", "incomplete")}
        size = sum((self.own_blobs if is_removed else self._blobs).values())
        return fields | {"revision": self.commit, "bytes": size, "models": sorted(self.models)}


def _weights_among(names: Iterable[str]) -> set[str]:
    return {name for name in names if not name.endswith(SUPPORT_FILES)}


def _blobs_of(files: Iterable[CachedFileInfo]) -> dict[Path, int]:
    """A blob may itself be a link, into the store that all repositories share."""
    return {file.blob_path.resolve(): file.size_on_disk for file in files}


def _blobs_linked(folder: Path) -> frozenset[Path]:
    links = filter(Path.is_symlink, folder.glob("snapshots/*/**/*"))
    return frozenset(folder / "blobs" / each.readlink().name for each in links)


def _is_untouched(file: Path, folder: Path, *, has_links: bool) -> bool:
    """An editor replaces a link by a file, or writes through it. A blob is named by the hash of what was downloaded."""
    is_weights = not file.name.endswith(SUPPORT_FILES)
    if not file.is_symlink():
        return is_weights and not has_links
    blob = file.parent / file.readlink()
    if is_weights:
        return blob.parent.resolve() == folder / "blobs"
    data = file.read_bytes()
    as_in_git = hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False)
    return blob.name in (hashlib.sha256(data).hexdigest(), as_in_git.hexdigest())


def _remove_empty(folder: Path) -> None:
    for each in (*sorted(folder.rglob("*"), reverse=True), folder):
        with suppress(OSError):
            each.rmdir()


def _size(commits: list[_Commit]) -> int:
    """Commits share the files that have not changed."""
    return sum({blob: size for each in commits for blob, size in each.own_blobs.items()}.values())


def _to_remove(own: list[_Commit], job: dict[str, Any]) -> list[_Commit]:
    spare = [each for each in own if not each.in_use]
    if removal := job["removal"]:
        return [
            each
            for each in spare
            if removal["source"] in (None, each.source)
            and each.commit.startswith(removal["revision"] or "")
            and not any(map(each.matches, removal["keep"]))
        ]
    spare.sort(key=lambda each: (any(map(each.matches, job.get("last", ()))), each.last_used))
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
    commits = [
        _Commit(repository.repo_id, revision, job)
        for scan in map(scan_cache_dir, folders)
        for repository in scan.repos
        for revision in repository.revisions
        if repository.repo_type == "model"
    ]
    own = [each for each in commits if each.downloaded]
    removed = _to_remove(own, job)
    for each in removed:
        each.remove()
    found = {
        "held": [each.row() for each in commits if each.is_listed and each not in removed],
        "removed": [each.row(is_removed=True) for each in removed],
        "own_bytes": _size([each for each in own if each not in removed]),
        "needed_bytes": _size([each for each in own if each.in_use]),
    }
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main()
