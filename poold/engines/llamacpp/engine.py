"""llama.cpp as an `Engine`."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Self

import aiohttp

from poold.config.loading import expand_home
from poold.config.schema import Config, LlamaCppConfig
from poold.domain.checks import FieldError
from poold.domain.errors import Code
from poold.domain.gpus import even_split
from poold.domain.models.facts import ModelFacts
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec
from poold.engines.base import Command, Engine, Progress
from poold.engines.control import Control
from poold.engines.errors import EngineFailure, Retry
from poold.engines.flags import check_args
from poold.engines.llamacpp import flags
from poold.engines.llamacpp.control import LlamaCppControl, task_path
from poold.engines.llamacpp.facts import facts_of
from poold.engines.names import EngineName
from poold.engines.weights.files import fetch_files, inspect_files
from poold.util.tasks import within
from poold.util.threads import in_own_thread

# Older builds do not know the word "all".
_ALL_LAYERS = 999
_FIND_TIMEOUT_S = 30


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


class LlamaCpp(Engine):
    name = EngineName.LLAMACPP
    in_every_release = True
    own_fields = ("gpu_layers",)
    # llama-server takes a host that ends in ".sock" for a Unix socket.
    socket_flag = "--host"

    @classmethod
    def start_measures(cls, spec: ModelSpec) -> bool:
        return False

    @classmethod
    def check(cls, spec: ModelSpec) -> None:
        if not (spec.model_path or spec.fake):
            raise FieldError("model_path", "is required, since llama.cpp runs a .gguf file on the worker's host")
        super().check(spec)
        check_args(spec.args, flags.RESERVED, abbreviated=False)

    @classmethod
    def _why_not(cls, field: str) -> str:
        if field == "runtime":
            return "names an install of vLLM, and this model's engine is llama.cpp"
        return "is only for vLLM; for llama.cpp, put --lora in args"

    @classmethod
    def is_default_for(cls, spec: ModelSpec) -> bool:
        return (spec.model_path or "").lower().endswith(".gguf")

    @classmethod
    def slots(cls, spec: ModelSpec) -> int:
        # More would wait inside llama-server, where priorities do not count and no other replica can take them.
        return min(spec.capacity, flags.slots(spec.args))

    @classmethod
    def tensor_split(cls, spec: ModelSpec, gpus: Sequence[int]) -> str | None:
        return even_split(gpus) if gpus else None

    def __init__(self, config: LlamaCppConfig, environ: Mapping[str, str]) -> None:
        self.config = config
        self._environ = environ

    @classmethod
    def from_config(cls, config: Config, environ: Mapping[str, str]) -> Self:
        return cls(config.llamacpp, environ)

    def reconfigure(self, config: Config) -> None:
        self.config = config.llamacpp

    async def installed(self) -> bool:
        search = in_own_thread(shutil.which, self.config.command[0], os.X_OK, self._environ.get("PATH"))
        with suppress(TimeoutError):
            return bool(await within(search, _FIND_TIMEOUT_S))
        return False

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        return facts_of(await inspect_files(spec, self._environ, gguf=True), spec)

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        # The file is checked before the program, since a bad file fails on every host.
        files = await fetch_files(spec, self._environ, progress, gguf=True)
        if not await self.installed():
            fix = "install llama.cpp, or set command under [llamacpp] to its llama-server"
            raise EngineFailure(f"The program {self.config.command[0]!r} was not found; {fix}.", Retry.NEVER)
        return facts_of(files, spec)

    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command:
        gpus = allocation.gpus
        layers = _ALL_LAYERS if spec.gpu_layers is None else spec.gpu_layers
        argv = [*self.config.command, "--model", expand_home(spec.source), "--alias", spec.alias]
        argv += ["--host", "127.0.0.1", "--port", str(port), "--no-webui", "--no-slots", "--metrics"]
        argv += ["--ctx-size", str((allocation.max_model_len or 0) * flags.contexts(spec.args))]
        argv += ["--n-gpu-layers", str(layers if gpus else 0)]
        if gpus:
            # The process sees only its own GPUs, numbered from 0.
            argv += ["--tensor-split", even_split(range(len(gpus)))]
        # By default llama-server keeps up to 8 GiB of old prompts in RAM. Without a GPU, that would exceed its share.
        return Command((*argv, *spec.args), default_env={} if gpus else {"LLAMA_ARG_CACHE_RAM": "0"})

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control:
        return LlamaCppControl(task_path(spec.args), url, session)

    def diagnose(self, log: str) -> EngineFailure | None:
        lines = [line.strip()[:400] for line in _LOG_PREFIX.sub("", log).splitlines()]
        for pattern, meaning, retry, code in _CAUSES:
            for at, line in enumerate(lines):
                if re.search(pattern, line):
                    return EngineFailure(f"{meaning}: {line}", retry, code, "\n".join(lines[max(at - 3, 0) : at + 5]))
        return None
