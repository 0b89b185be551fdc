"""The job that looks at a model's files and downloads them."""

import json
import os
import sys
import threading
from pathlib import Path
from typing import Any

from poold.weights import gguf, partials
from poold.weights.folder import ADAPTER_CONFIG, FilesError, Rigour, read_adapter
from poold.weights.jobs.hub import HubGguf, HubModel
from poold.weights.jobs.local import inspect_folder, inspect_gguf
from poold.weights.jobs.messages import FilesJob, send


def _read_adapter(job: FilesJob, source: str) -> dict[str, Any] | None:
    if not source.startswith("/"):
        return HubModel(job._replace(name=source, revision=None)).read_adapter()
    if (config := Path(source) / ADAPTER_CONFIG).exists():
        return read_adapter(config, is_local=True, placeholders=job.rigour == Rigour.PLACEHOLDERS)
    if job.name or job.path:
        raise FilesError("no_adapter", source)
    return None


def _exit_with_poold() -> None:
    os.read(sys.stdin.fileno(), 1)
    partials.remove_own()
    os._exit(1)


def main() -> None:
    job = FilesJob(**json.loads(sys.stdin.readline()))
    threading.Thread(target=_exit_with_poold, daemon=True).start()
    try:
        files: dict[str, Any] = {"adapters": [_read_adapter(job, source) for source in job.adapters]}
        if job.only_lists:
            files |= HubModel(job).listing()
        elif job.path and job.gguf:
            files |= inspect_gguf(Path(job.path), preload=job.fetch)
        elif job.path:
            files |= inspect_folder(Path(job.path), Rigour(job.rigour), preload=job.fetch)
        elif job.name:
            files |= (HubGguf if job.gguf else HubModel)(job).inspect(fetch=job.fetch)
        send(files=files)
    except gguf.BadGguf as error:
        may_arrive = job.path and isinstance(error, gguf.Incomplete)
        send(problem="incomplete_gguf" if may_arrive else "bad_gguf", detail=str(error))
    except FilesError as problem:
        if problem.report["problem"] in ("incomplete", "no_path") and not job.path:
            problem = FilesError("incomplete_on_hub", problem.report["detail"] or "its files in the cache are gone")
        send(**problem.report)
    except OSError as error:
        send(problem="unreadable", detail=f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main()
