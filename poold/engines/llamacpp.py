"""llama.cpp's `llama-server`, which runs GGUF files."""

import asyncio
import re
import shutil
from collections.abc import Mapping, Sequence
from typing import Any

import aiohttp

from poold.config.loading import expand_home
from poold.config.schema import LlamaCppConfig
from poold.domain.errors import Code
from poold.domain.flags import llamacpp_contexts, value_of
from poold.domain.gpus import even_split
from poold.domain.sizing import Allocation, ModelFacts
from poold.domain.spec import ModelSpec
from poold.engines.base import Command, Control, Failure, Probe, Progress, Retry
from poold.engines.client import EngineClient, Refused, json_object
from poold.engines.llamacpp_facts import facts_of
from poold.engines.model_files import fetch_files, inspect_files

# Older builds do not know the word "all".
_ALL_LAYERS = 999

_PROBES: dict[str, dict[str, Any]] = {
    "/v1/completions": {"prompt": "Hello", "max_tokens": 1},
    "/v1/embeddings": {"input": "Hello"},
    "/v1/rerank": {"query": "Hello", "documents": ["Hello"]},
}
_DECODE_CALLS = re.compile(rb"^llamacpp:n_decode_total (\S+)$", re.MULTILINE)

_LOG_PREFIX = re.compile(r"\x1b\[[0-9;]*m|^[\d.]+ [A-Z] ", re.MULTILINE)
_CAUSES = (
    (r"^error: |^error while handling", "llama-server refused its args", Retry.NEVER, Code.ENGINE_FAILED),
    (r"error while loading shared", "llama-server is not installed properly", Retry.NEVER, Code.ENGINE_FAILED),
    (
        r"out of memory|bad_alloc|(failed|unable) to allocate",
        "The engine has too little memory; lower max_model_len or gpu_layers",
        Retry.SOON,
        Code.RESOURCE_INSUFFICIENT,
    ),
    (r"error loading model", "llama-server cannot load the file", Retry.NEVER, Code.ENGINE_FAILED),
    (r"GGML_ASSERT|CUDA error|failed to (load|initialize)", "The engine failed", Retry.SOON, Code.ENGINE_FAILED),
)


class LlamaCpp:
    can_sleep = False

    def __init__(self, config: LlamaCppConfig, environ: Mapping[str, str]) -> None:
        self.config = config
        self._environ = environ

    async def installed(self) -> bool:
        return bool(await asyncio.to_thread(shutil.which, self.config.command[0], path=self._environ.get("PATH")))

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        return facts_of(await inspect_files(spec, self._environ, gguf=True), spec)

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        # A wrong file is wrong on every host, so it is the better thing to report first.
        files = await fetch_files(spec, self._environ, progress, gguf=True)
        if not await self.installed():
            fix = "install llama.cpp, or set command under [llamacpp] to its llama-server"
            raise Failure(f"The program {self.config.command[0]!r} was not found; {fix}.", Retry.NEVER)
        return facts_of(files, spec)

    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command:
        gpus = allocation.gpus
        layers = _ALL_LAYERS if spec.gpu_layers is None else spec.gpu_layers
        argv = [*self.config.command, "--model", expand_home(spec.source), "--alias", spec.alias]
        argv += ["--host", "127.0.0.1", "--port", str(port), "--no-webui", "--no-slots", "--metrics"]
        argv += ["--ctx-size", str((allocation.max_model_len or 0) * llamacpp_contexts(spec.args))]
        argv += ["--n-gpu-layers", str(layers if gpus else 0)]
        if gpus:
            # The process sees only its own GPUs, numbered from 0.
            argv += ["--tensor-split", even_split(range(len(gpus)))]
        # It would keep up to 8 GiB of old prompts in host RAM, which without a GPU is what the ledger counts.
        return Command((*argv, *spec.args), default_env={} if gpus else {"LLAMA_ARG_CACHE_RAM": "0"})

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control:
        return LlamaCppControl(_task_path(spec.args), url, session)

    def diagnose(self, log: str) -> Failure | None:
        lines = [line.strip()[:400] for line in _LOG_PREFIX.sub("", log).splitlines()]
        for pattern, meaning, retry, code in _CAUSES:
            for at, line in enumerate(lines):
                if re.search(pattern, line):
                    return Failure(f"{meaning}: {line}", retry, code, "\n".join(lines[max(at - 3, 0) : at + 5]))
        return None


class LlamaCppControl(EngineClient):
    def __init__(self, task_path: str, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(url, session)
        self._task_path = task_path

    async def version(self) -> str | None:
        try:
            return str(json_object(await self._call("GET", "/props"))["build_info"])
        except (Failure, KeyError):
            return None

    async def warm_up(self) -> Probe | None:
        try:
            return await self.repeat(Probe(path=self._task_path))
        except Refused:
            return None

    async def repeat(self, probe: Probe) -> Probe:
        """Its weights never leave it, so the answer need not be compared."""
        await self._call("POST", probe.path, json=_PROBES[probe.path])
        return probe

    async def work_done(self) -> float | None:
        try:
            return sum(map(float, _DECODE_CALLS.findall(await self._call("GET", "/metrics"))))
        except Failure:
            return None


def _task_path(args: Sequence[str]) -> str:
    if value_of(args, "--rerank", "--reranking") is not None or value_of(args, "--pooling") == "rank":
        return "/v1/rerank"
    return "/v1/completions" if value_of(args, "--embedding", "--embeddings") is None else "/v1/embeddings"
