"""Where the Hub's library keeps things in its cache."""

from pathlib import Path

PARTIAL_SUFFIX = ".incomplete"


def repository_folder(cache: Path, repository: str) -> Path:
    return cache / f"models--{repository.replace('/', '--')}"


def snapshot_folder(repository: Path, revision: str | None) -> Path:
    """For a branch, a tag or a commit. This blocks."""
    reference = repository / "refs" / (revision := revision or "main")
    return repository / "snapshots" / (reference.read_text().strip() if reference.exists() else revision)


def blob_lock(repository: Path, digest: str) -> Path:
    return repository.parent / ".locks" / repository.name / f"{digest}.lock"
