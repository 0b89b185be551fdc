"""The child process that looks at a model's files and downloads them.

The Hub's library reads its settings from the environment when it is imported, cannot be interrupted, and is
large. A process of its own gives each model its own `env`, can be killed when a mount or the network hangs,
and takes its memory with it.

It reads one JSON line, and writes JSON lines: any number with "progress", then one with "files" or "problem".
The progress lines stop when a read blocks, so poold can tell that the job has stalled.
"""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from poold.engines.weights import gguf

_CONFIGS = ("config.json", "sentence_bert_config.json")
_SUPPORT_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")
_OTHER_RUNTIMES = ("onnx/", "openvino/", "original/", "coreml/", "metal/")
_HUB_TIMEOUT_S = 10
# The Hub's library buffers large pieces, so on a slow link a healthy download can write nothing for minutes.
_QUIET_DOWNLOAD_S = 600
_READING = "reading the weights from disk"
_READ_BYTES = 16 << 20


class FilesError(Exception):
    def __init__(self, kind: str, detail: str = "") -> None:
        self.report = {"problem": kind, "detail": detail}


def weight_files(names: Iterable[str]) -> list[str]:
    """The one set of weights that vLLM loads, out of the several that a model may ship."""
    top = sorted(name for name in names if "/" not in name)
    safetensors = [name for name in top if name.endswith(".safetensors")]
    consolidated = [name for name in safetensors if name.startswith("consolidated")]
    sharded = [name for name in safetensors if name not in consolidated]
    pickled = [name for name in top if name.endswith((".bin", ".pt")) and not name.startswith(("training", "optim"))]
    return (consolidated if "params.json" in top else []) or sharded or consolidated or pickled


def _send(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def _read_configs(paths: Iterable[Path]) -> dict[str, Any]:
    configs = {}
    for path in paths:
        try:
            configs[path.name] = json.loads(path.read_bytes())
        except FileNotFoundError:
            pass
        except (ValueError, RecursionError) as error:
            raise FilesError("unreadable", f"{path.name} is not valid JSON ({error})") from None
    return configs


def _inspect_folder(folder: Path, *, preload: bool) -> dict[str, Any]:
    try:
        # An empty folder counts as missing, since that is how a mount point looks before the mount.
        names = [path.name for path in folder.iterdir() if path.exists()] if not folder.is_file() else [folder.name]
    except FileNotFoundError:
        names = []
    if not names:
        raise FilesError("no_path")
    weights = [folder] if folder.is_file() else [folder / name for name in weight_files(names)]
    size = sum(path.stat().st_size for path in weights)
    if preload:
        _preload(weights, size)
    configs = {} if folder.is_file() else _read_configs(folder / name for name in _CONFIGS)
    return {"weights_bytes": size or None, "configs": configs}


def _inspect_gguf(path: Path, *, preload: bool) -> dict[str, Any]:
    if not path.exists():
        raise FilesError("no_path")
    try:
        header, files = gguf.read_model(path)
    except gguf.BadGguf as error:
        raise FilesError("bad_gguf", str(error)) from None
    size = sum(file.stat().st_size for file in files)
    if preload:
        _preload(files, size)
    return {"weights_bytes": size, "configs": {"gguf": header}}


def _preload(weights: list[Path], size: int) -> None:
    """Read the weights into the page cache now, so that the start holds its GPU for less time."""
    import psutil

    if size > psutil.virtual_memory().available / 2:
        return
    with open(os.devnull, "wb") as sink:  # noqa: PTH123
        for path in weights:
            _send(progress=_READING)
            with path.open("rb") as file, suppress(OSError):
                while os.sendfile(sink.fileno(), file.fileno(), None, _READ_BYTES):
                    _send(progress=_READING)


class _HubModel:
    def __init__(self, job: dict[str, Any]) -> None:
        import huggingface_hub.constants

        self._hub = huggingface_hub
        self._id: str = job["name"]
        self._revision: str | None = job["revision"]
        self._cache = Path(job["cache_dir"] or huggingface_hub.constants.HF_HUB_CACHE)
        self._folder = self._cache / f"models--{self._id.replace('/', '--')}"

    def inspect(self, *, fetch: bool) -> dict[str, Any]:
        cached = self._cached_snapshot()
        if cached and (self._hub.constants.HF_HUB_OFFLINE or not fetch):
            return _inspect_folder(cached, preload=fetch)
        if self._hub.constants.HF_HUB_OFFLINE:
            raise FilesError("offline")
        try:
            return self._inspect_online(fetch=fetch)
        except Exception as error:
            if cached and not isinstance(error, FilesError):
                return _inspect_folder(cached, preload=fetch) | {"offline": True}
            raise _hub_problem(error) from None

    def _cached_snapshot(self) -> Path | None:
        """The model's folder in the cache, if all of its weights are there."""
        revision = self._revision or "main"
        with suppress(OSError, IndexError):
            reference = self._folder / "refs" / revision
            snapshot = self._folder / "snapshots" / (reference.read_text() if reference.exists() else revision)
            weights = weight_files(path.name for path in snapshot.iterdir() if path.exists())
            shards = re.search(r"-of-(\d+)\.", weights[0])
            if not shards or len(weights) == int(shards[1]):
                return snapshot
        return None

    def _inspect_online(self, *, fetch: bool) -> dict[str, Any]:
        with ThreadPoolExecutor(4) as pool:
            listing = pool.submit(self._list_files)
            self._wait_for([listing], None)
            names, configs, total = listing.result()
            if fetch:
                support = [
                    each for each in names if each.endswith(_SUPPORT_FILES) and not each.startswith(_OTHER_RUNTIMES)
                ]
                downloads = [pool.submit(self._download, name) for name in support + weight_files(names)]
                self._wait_for(downloads, total)
                _preload([download.result() for download in downloads][len(support) :], total)
        return {"weights_bytes": total or None, "configs": configs}

    def _list_files(self) -> tuple[list[str], dict[str, Any], int]:
        """The names of the model's files, its parsed configs, and the size of its weights."""
        info = self._hub.model_info(self._id, revision=self._revision, files_metadata=True, timeout=_HUB_TIMEOUT_S)
        sizes = {file.rfilename: file.size for file in info.siblings or ()}
        configs = _read_configs(self._download(name) for name in _CONFIGS if name in sizes)
        return list(sizes), configs, sum(sizes[name] or self._size_of(name) for name in weight_files(sizes))

    def _size_of(self, name: str) -> int:
        """Mirrors may leave sizes out of the listing."""
        url = self._hub.hf_hub_url(self._id, name, revision=self._revision)
        return self._hub.get_hf_file_metadata(url, timeout=_HUB_TIMEOUT_S).size or 0

    def _download(self, name: str) -> Path:
        return Path(self._hub.hf_hub_download(self._id, name, revision=self._revision, cache_dir=self._cache))

    def _wait_for(self, calls: list[Future[Any]], total: int | None) -> None:
        on_disk, grew_at = 0, time.monotonic()
        while wait(calls, timeout=0.5).not_done:
            with suppress(OSError):
                if (size := sum(blob.stat().st_size for blob in (self._folder / "blobs").iterdir())) != on_disk:
                    on_disk, grew_at = size, time.monotonic()
            if time.monotonic() - grew_at < _QUIET_DOWNLOAD_S:
                done = (
                    f"downloading: {min(on_disk, total) * 100 // total}% of {total / (1 << 30):.2f} GiB"
                    if total
                    else ""
                )
                _send(progress=done or "asking Hugging Face")


def _hub_problem(error: BaseException) -> FilesError:
    if isinstance(error, FilesError):
        return error
    # The library can wrap a refusal in an error that says "check your connection".
    for cause in (error, error.__cause__):
        if type(cause).__name__ == "GatedRepoError":
            return FilesError("gated")
        if type(cause).__name__ == "HFValidationError":
            return FilesError("not_found", "not a valid id")
        if (status := getattr(getattr(cause, "response", None), "status_code", None)) in (401, 403, 404):
            return FilesError("not_found", f"status {status}")
    if isinstance(error, OSError) and error.filename:
        return FilesError("disk", f"{error.filename}: {error.strerror}")
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return FilesError("disk" if getattr(error, "errno", None) == 28 else "unreachable", detail)


def _exit_with_poold() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    job = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_poold, daemon=True).start()
    try:
        if job["path"]:
            inspect = _inspect_gguf if job["gguf"] else _inspect_folder
            _send(files=inspect(Path(job["path"]), preload=job["fetch"]))
        else:
            _send(files=_HubModel(job).inspect(fetch=job["fetch"]))
    except FilesError as problem:
        _send(**problem.report)
    except OSError as error:
        _send(problem="unreadable", detail=f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
