"""Reads and downloads a model's files on the Hugging Face Hub."""

import errno
import io
import os
import re
import shutil
import time
from collections.abc import Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from poold.util.units import GIB
from poold.weights import gguf, partials
from poold.weights.folder import (
    ADAPTER_CONFIG,
    SUPPORT_FILES,
    FilesError,
    Rigour,
    read_adapter,
    read_folder,
    read_model,
)
from poold.weights.jobs.local import inspect_folder, inspect_gguf, preload_weights
from poold.weights.jobs.messages import FilesJob, send
from poold.weights.layout import repository_folder, snapshot_folder
from poold.weights.marks import Marks
from poold.weights.quantisations import model_files, projector_file

_OTHER_RUNTIMES = ("onnx/", "openvino/", "original/", "coreml/", "metal/")
_SHA1 = re.compile("[0-9a-f]{40}")
_SHA256 = re.compile("[0-9a-f]{64}")
_HUB_TIMEOUT_S = 10
# The Hub's library buffers large pieces, so on a slow link a healthy download can write nothing for minutes.
_QUIET_DOWNLOAD_S = 600
_HEADER_PIECE_BYTES = 4 << 20
_MOST_HEADER_PIECES = 16


class HubModel:
    def __init__(self, job: FilesJob) -> None:
        # A job for files on this host saves the time of this import.
        import huggingface_hub.constants

        assert job.name
        self._hub: Any = huggingface_hub
        self._is_offline = huggingface_hub.constants.HF_HUB_OFFLINE
        self._id = job.name
        self._revision = job.revision
        self._cache = Path(job.cache_dir or huggingface_hub.constants.HF_HUB_CACHE)
        self._folder = repository_folder(self._cache, self._id)
        # Whether the Hub's own files are weights at all is left to the engine.
        self._rigour = Rigour.NONE if job.rigour == Rigour.NONE else Rigour.PLACEHOLDERS
        self._commit: str | None = None
        """What the Hub has resolved the revision to. All files come from it, even if the branch moves meanwhile."""
        self._hashes: dict[str, str] = {}
        """The Hub's SHA-256 of each large file."""
        self._listed: dict[str, str] = {}
        """Every file, with the hash that names its blob. That is empty where the Hub or a mirror withholds it."""

    def inspect(self, *, fetch: bool) -> dict[str, Any]:
        cached = self._cached_snapshot()
        if cached and (self._is_offline or not fetch):
            return inspect_folder(cached, self._rigour, preload=fetch) | {"commit": cached.name}
        if self._is_offline:
            with suppress(OSError):
                if any(self._snapshot().iterdir()):
                    read_folder(self._snapshot(), self._rigour)
            raise FilesError("offline")
        try:
            return self._inspect_online(fetch=fetch)
        except Exception as error:
            if cached and not isinstance(error, FilesError):
                return inspect_folder(cached, self._rigour, preload=fetch) | {"offline": True, "commit": cached.name}
            raise _hub_problem(error) from None

    def listing(self) -> dict[str, Any]:
        """The commit is None if the Hub may not be asked, or does not say."""
        if not self._is_offline:
            try:
                self._sizes()
            except Exception as error:
                raise _hub_problem(error) from None
        return {"commit": self._commit, "hashes": self._listed}

    def read_adapter(self) -> dict[str, Any] | None:
        """Only a clear refusal is a problem here. The engine downloads the adapter."""
        try:
            return read_adapter(self._download(ADAPTER_CONFIG), is_local=False)
        except Exception as error:
            if _hub_problem(error).report["problem"] in ("not_found", "gated"):
                raise FilesError("no_hub_adapter", self._id) from None
        return None

    def _cached_snapshot(self) -> Path | None:
        """The model's folder in the cache, if all of its weights are there."""
        with suppress(OSError, FilesError):
            if read_folder(snapshot := self._snapshot(), self._rigour)[0]:
                return snapshot
        return None

    def _snapshot(self) -> Path:
        return snapshot_folder(self._folder, self._commit or self._revision)

    def _inspect_online(self, *, fetch: bool) -> dict[str, Any]:
        with ThreadPoolExecutor(4) as pool:
            listing = pool.submit(self._list_files)
            self._wait_for([listing], None)
            names, weights, found = listing.result()
        total = sum(weights.values())
        if fetch:
            wanted = (each for each in names if each.endswith(SUPPORT_FILES) and not each.endswith(".md"))
            paths = self._fetch(weights, [each for each in wanted if not each.startswith(_OTHER_RUNTIMES)])
            if paths:
                read_folder(self._snapshot(), self._rigour)
            preload_weights(paths, total)
        return found | {"weights_bytes": total or None} | self._state_of(weights)

    def _list_files(self) -> tuple[list[str], dict[str, int], dict[str, Any]]:
        """The names of the model's files, the sizes of its weights, and the fields of `ModelFiles`."""
        sizes = self._sizes()
        weights, found = read_model(sizes, self._download, self._rigour)
        return list(sizes), {name: sizes[name] or self._size_of(name) for name in weights}, found

    def _missing(self, weights: dict[str, int]) -> dict[str, int]:
        return {name: size for name, size in weights.items() if self._size_in_cache(name) < size}

    def _size_in_cache(self, name: str) -> int:
        """0 for a link to a blob that the Hub does not have under this name."""
        if not (path := self._snapshot() / name).exists():
            return -1
        blob = path.readlink().name if path.is_symlink() else ""
        return 0 if _SHA256.fullmatch(blob) and blob != self._hashes.get(name, blob) else path.stat().st_size

    def _state_of(self, weights: dict[str, int]) -> dict[str, Any]:
        return {"commit": self._commit, "missing_bytes": sum(self._missing(weights).values())}

    def _fetch(self, weights: dict[str, int], support: Collection[str] = ()) -> list[Path]:
        """Download what is missing, and return the paths of the weights."""
        missing, total = self._missing(weights), sum(weights.values())
        partials.remove_abandoned(self._folder)
        cut_short = {name for name in missing if self._size_in_cache(name) >= 0}
        if missing:
            self._check_room(sum(missing.values()))
            if self._commit:
                Marks(self._folder, self._commit).add_downloads(missing)
        whole_blobs = _size(self._folder.glob("blobs/*")) - _size(partials.partial_files(self._folder))
        others = whole_blobs - total + sum(missing.values())
        with ThreadPoolExecutor(4) as pool:
            downloads = [pool.submit(self._download, name, name in cut_short) for name in (*support, *weights)]
            self._wait_for(downloads, total, others)
        paths = [download.result() for download in downloads][len(support) :]
        if self._commit and self._commit != (branch := self._revision or "main"):
            # The library writes this only for a download by name. It finds the commit while the Hub is out of reach.
            with suppress(OSError):
                (reference := self._folder / "refs" / branch).parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(self._commit)
        return paths

    def _check_room(self, size: int) -> None:
        self._cache.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(self._cache).free):
            raise FilesError("no_room", f"{size / GIB:.2f} GiB, and {self._cache} has {free / GIB:.2f} free")

    def _sizes(self) -> dict[str, int | None]:
        info = self._hub.model_info(self._id, revision=self._revision, files_metadata=True, timeout=_HUB_TIMEOUT_S)
        self._commit = info.sha if _SHA1.fullmatch(info.sha or "") else None
        large = (file for file in info.siblings or () if file.lfs and _SHA256.fullmatch(file.lfs.sha256))
        self._hashes = {file.rfilename: file.lfs.sha256 for file in large}
        blobs = {file.rfilename: "" if file.lfs else str(file.blob_id) for file in info.siblings or ()}
        self._listed = {name: sha if _SHA1.fullmatch(sha) else "" for name, sha in blobs.items()} | self._hashes
        return {file.rfilename: file.size for file in info.siblings or ()}

    def _size_of(self, name: str) -> int:
        """Mirrors may leave sizes out of the listing."""
        return self._hub.get_hf_file_metadata(self._url_of(name), timeout=_HUB_TIMEOUT_S).size or 0

    def _url_of(self, name: str) -> str:
        return str(self._hub.hf_hub_url(self._id, name, revision=self._commit or self._revision))

    def _download(self, name: str, again: bool = False) -> Path:
        options = {"revision": self._commit or self._revision, "cache_dir": self._cache, "force_download": again}
        is_new = self._size_in_cache(name) < 0
        path = Path(self._hub.hf_hub_download(self._id, name, **options))
        if is_new and self._commit:
            Marks(self._folder, self._commit).add_downloads([name])
        return path

    def _wait_for(self, calls: list[Future[Any]], total: int | None, others: int = 0) -> None:
        """`others` is the size of the repository's cached files that are not part of `total`."""
        on_disk, grew_at = 0, time.monotonic()
        while wait(calls, timeout=0.5).not_done:
            with suppress(OSError):
                if (size := max(_size(self._folder.glob("blobs/*")) - others, 0)) != on_disk:
                    on_disk, grew_at = size, time.monotonic()
            if time.monotonic() - grew_at < _QUIET_DOWNLOAD_S:
                done = total and f"downloading: {min(on_disk, total) * 100 // total}% of {total / GIB:.2f} GiB"
                send(progress=done or "asking Hugging Face")


def _size(files: Iterable[Path]) -> int:
    """A download may rename its file meanwhile, and a link may dangle."""
    total = 0
    for file in files:
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


class HubGguf(HubModel):
    """One quantisation of a repository, named as in `org/repo:Q4_K_M`."""

    def __init__(self, job: FilesJob) -> None:
        repository, _, self._wanted = (job.name or "").partition(":")
        super().__init__(job._replace(name=repository))
        self._takes_projector = job.projector

    def inspect(self, *, fetch: bool) -> dict[str, Any]:
        try:
            if self._is_offline:
                raise FilesError("offline")
            return self._inspect_online(fetch=fetch)
        except gguf.BadGguf:
            raise
        except Exception as error:
            problem = _hub_problem(error)
        if problem.report["problem"] not in ("bad_gguf", "disk"):
            with suppress(FilesError, OSError):
                self._commit = None
                snapshot = self._snapshot()
                parts, projector = self._choose([str(each.relative_to(snapshot)) for each in snapshot.rglob("*")])
                return inspect_gguf(
                    snapshot / parts[0], preload=fetch, projector=snapshot / projector if projector else None
                ) | {"commit": snapshot.name}
        raise problem

    def _choose(self, names: Collection[str]) -> tuple[list[str], str | None]:
        return model_files(names, self._wanted), projector_file(names) if self._takes_projector else None

    def _inspect_online(self, *, fetch: bool) -> dict[str, Any]:
        sizes = self._sizes()
        parts, projector = self._choose(sizes)
        names = [*parts, projector] if projector else parts
        weights = {name: sizes[name] or self._size_of(name) for name in names}
        if not fetch and self._missing(weights):
            header = gguf.model_header(self._metadata(parts[0]))
            found = {
                "weights_bytes": sum(weights.values()),
                "configs": {"gguf": header},
                "has_projector": bool(projector),
            }
        else:
            paths = self._fetch(weights)
            found = inspect_gguf(paths[0], preload=fetch, projector=paths[-1] if projector else None)
        return found | self._state_of(weights)

    def _metadata(self, name: str) -> dict[str, Any]:
        """Reads little more than the header, whose length is known only once it has been read."""
        url, head = self._url_of(name), io.BytesIO()
        options = {"headers": self._hub.utils.build_hf_headers(), "follow_redirects": True, "timeout": _HUB_TIMEOUT_S}
        with self._hub.get_session().stream("GET", url, **options) as reply:
            self._hub.utils.hf_raise_for_status(reply)
            for piece in islice(reply.iter_bytes(_HEADER_PIECE_BYTES), _MOST_HEADER_PIECES):
                head.seek(0, os.SEEK_END)
                head.write(piece)
                head.seek(0)
                with suppress(gguf.CutShort):
                    return gguf.read_metadata(head)
        head.seek(0)
        return gguf.read_metadata(head)


def _hub_problem(error: BaseException) -> FilesError:
    if isinstance(error, FilesError):
        return error
    # The library can wrap a refusal in an error that says "check your connection".
    for cause in (error, error.__cause__):
        if type(cause).__name__ == "GatedRepoError":
            return FilesError("gated")
        if type(cause).__name__ == "RevisionNotFoundError":
            return FilesError("no_revision")
        if type(cause).__name__ == "HFValidationError":
            return FilesError("not_found", "not a valid id")
        if (status := getattr(getattr(cause, "response", None), "status_code", None)) in (401, 403, 404):
            return FilesError("not_found", f"status {status}")
    if isinstance(error, OSError) and error.filename:
        return FilesError("disk", f"{error.filename}: {error.strerror}")
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return FilesError("disk" if getattr(error, "errno", None) == errno.ENOSPC else "unreachable", detail)
