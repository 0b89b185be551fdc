"""A model's files, in a folder or on the Hugging Face Hub."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from attrs import field, frozen

from poold.domain import codec
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.spec import Spec, is_absolute
from poold.util.home import expand_home
from poold.util.own_module import own_module
from poold.util.tasks import within
from poold.util.threads import in_own_thread
from poold.weights.folder import SUPPORT_FILES
from poold.weights.jobs.messages import FilesJob
from poold.weights.layout import repository_folder
from poold.weights.partials import remove_abandoned
from poold.weights.source import ModelSource, OutOfReach, Progress, Unobtainable, hub_cache

_INSPECT_TIMEOUT_S = 30

_PROBLEMS = {
    "no_path": (
        Retry.WHEN_FILES_APPEAR,
        "{source} does not exist or is empty; the model starts once it is there.",
    ),
    "no_adapter": (
        Retry.WHEN_FILES_APPEAR,
        "The adapter {detail} does not exist or has no adapter_config.json; the model starts once it is there.",
    ),
    "incomplete": (Retry.WHEN_FILES_APPEAR, "{source} is not whole: {detail}; the model starts once it is."),
    "incomplete_gguf": (Retry.WHEN_FILES_APPEAR, "{source} {detail}; the model starts once it is whole."),
    "incomplete_on_hub": (Retry.NEVER, "{source!r} is not whole: {detail}."),
    "no_hub_adapter": (
        Retry.NEVER,
        "Hugging Face has no adapter {detail!r} that this host may read; check loras, or set HF_TOKEN in the env.",
    ),
    "unreadable": (Retry.NEVER, "The files of {source} cannot be read: {detail}."),
    "bad_gguf": (Retry.NEVER, "{source} {detail}."),
    "not_found": (
        Retry.NEVER,
        "Hugging Face has no model {source!r} that this host may read ({detail}); "
        "check the id and the revision, or set HF_TOKEN in the model's env if it is private.",
    ),
    "no_revision": (Retry.NEVER, "{source!r} has no such revision; give it a branch, a tag or a whole commit."),
    "gated": (
        Retry.NEVER,
        "{source!r} is a gated model; accept its terms on huggingface.co, and set HF_TOKEN in the model's env.",
    ),
    "offline": (
        Retry.NEVER,
        "{source!r} is not in the Hugging Face cache, and HF_HUB_OFFLINE forbids downloading it; "
        "copy it into the cache, or set model_path.",
    ),
    "unreachable": (
        Retry.SOON,
        "{source!r} cannot be downloaded, as Hugging Face does not answer: {detail}.",
    ),
    "no_room": (Retry.NEVER, "{source!r} is not downloaded: it needs {detail}. `poold weights prune` frees space."),
    "disk": (Retry.SOON, "{source!r} cannot be saved to the Hugging Face cache: {detail}."),
}
_FAILURES: dict[str, type[EngineFailure]] = {
    **dict.fromkeys(("offline", "unreachable", "incomplete_on_hub"), OutOfReach),
    **dict.fromkeys(("no_room", "disk"), Unobtainable),
}


@frozen
class AdapterFiles:
    config: dict[str, Any] = field(factory=dict)
    has_weights: bool = True
    shapes: dict[str, tuple[int, ...]] = field(factory=dict)
    """Those of its tensors, if they have been read."""
    damage: str = ""
    """A clause that names a file, and what is wrong with it."""


@frozen
class ModelFiles:
    weights_bytes: int | None = None
    configs: dict[str, Any] = field(factory=dict)
    """Parsed, by file name. A GGUF file's header is under "gguf"."""
    offline: bool = False
    """The Hub did not answer, so the copy in the cache is used."""
    template: str = ""
    has_mistral_tokenizer: bool = False
    has_pooling: bool = False
    """It is a model of Sentence Transformers."""
    has_projector: bool = False
    parts: tuple[str, ...] = ()
    """The paths of a GGUF model's files, once they are on this host."""
    projector: str | None = None
    commit: str | None = None
    hashes: dict[str, str] = field(factory=dict)
    """Only from `hub_listing`: all files of the commit. A hash that the Hub has not given is empty."""
    missing_bytes: int = 0
    adapters: tuple[AdapterFiles | None, ...] = ()
    """In the order of `loras`. None stands for one that could not be read."""


async def read_files(source: ModelSource, environ: Mapping[str, str], progress: Progress | None = None) -> ModelFiles:
    """With `progress`, the weights are downloaded too."""
    spec = source.spec
    job = FilesJob(
        name=spec.model_name if source.exists else None,
        path=spec.model_path and expand_home(spec.model_path),
        revision=source.revision,
        cache_dir=source.cache_dir,
        fetch=progress is not None,
        gguf=source.gguf,
        rigour=source.rigour,
        projector=source.projector,
        adapters=[expand_home(each) if source.exists or is_absolute(each) else "/" for each in spec.loras.values()],
    )
    if progress is None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_INSPECT_TIMEOUT_S):
                return await _run_job(job, spec, environ, None)
        raise EngineFailure(f"The files of {spec.source} could not be read in {_INSPECT_TIMEOUT_S} s.")
    try:
        return await _run_job(job, spec, environ, progress)
    except BaseException:
        if source.is_from_hub and spec.hub_id:
            # A job that was killed has left its unfinished files.
            with suppress(TimeoutError):
                await within(in_own_thread(remove_abandoned, repository_folder(source.cache(environ), spec.hub_id)), 1)
        raise


async def newest_commit(source: ModelSource, environ: Mapping[str, str]) -> str | None:
    """The commit that the model's revision names on the Hub now, whatever the cache holds."""
    return (await hub_listing(source, environ)).commit if source.is_from_hub else None


async def hub_listing(source: ModelSource, environ: Mapping[str, str]) -> ModelFiles:
    job = FilesJob(source.spec.hub_id, source.revision, source.rigour, only_lists=True)
    return await _run_job(job, source.spec, environ, None)


async def _run_job(job: FilesJob, spec: Spec, environ: Mapping[str, str], progress: Progress | None) -> ModelFiles:
    # The model's PYTHON* and LD_* variables are meant for the engine's Python, and could break this one.
    own_env = {name: value for name, value in spec.env.items() if not name.startswith(("PYTHON", "LD_"))}
    async with started_job("files", job._asdict(), dict(environ) | own_env) as output:
        return await _follow(output, spec, progress)


@asynccontextmanager
async def started_job(module: str, job: object, environ: Mapping[str, str]) -> AsyncIterator[asyncio.StreamReader]:
    """Runs a module of `jobs/` as a child, which is killed at the end."""
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    child = await asyncio.create_subprocess_exec(
        *own_module(f"poold.weights.jobs.{module}"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=quiet | dict(environ),
        start_new_session=True,
        limit=1 << 26,
    )
    assert child.stdin and child.stdout
    try:
        child.stdin.write(json.dumps(job).encode() + b"\n")
        yield child.stdout
    finally:
        # A job takes this as the sign to remove its unfinished files and exit.
        child.stdin.close()
        try:
            with suppress(TimeoutError):
                await within(child.wait(), 0.5)
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        with suppress(TimeoutError):
            await within(child.wait(), 1)


async def _follow(output: asyncio.StreamReader, spec: Spec, progress: Progress | None) -> ModelFiles:
    noise = "no output"
    async for line in output:
        if not line.startswith(b'{"'):
            noise = line.decode(errors="replace").strip() or noise
            continue
        message = json.loads(line)
        if "files" in message:
            return codec.read(message["files"], ModelFiles)
        if "problem" in message:
            retry, sentence = _PROBLEMS[message["problem"]]
            detail = spec.hide_secrets(message["detail"]).rstrip(".")
            failure = _FAILURES.get(message["problem"], EngineFailure)
            raise failure(sentence.format(source=spec.source, detail=detail), retry)
        if progress:
            progress(message["progress"])
    raise EngineFailure(f"Reading the files of {spec.source} failed: {spec.hide_secrets(noise)}")


def cached_models(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The model ids that have weights in this host's Hub cache. A plan leaves only a config there. This blocks."""
    try:
        with os.scandir(hub_cache(environ)) as entries:
            folders = sorted(each.name for each in entries if each.name.startswith("models--") and _has_weights(each))
    except OSError:
        return ()
    return tuple(folder.removeprefix("models--").replace("--", "/") for folder in folders)


def _has_weights(repository: os.DirEntry[str]) -> bool:
    return any(not each.name.endswith(SUPPORT_FILES) for each in Path(repository).glob("snapshots/*/*"))
