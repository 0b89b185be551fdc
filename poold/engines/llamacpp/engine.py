"""llama.cpp as an `Engine`."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import ClassVar

import aiohttp
from attrs import evolve

from poold.domain.errors import Code
from poold.domain.failures import EngineFailure, Retry
from poold.domain.gpus import even_split
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.profile import of_task
from poold.domain.models.spec import Spec
from poold.engines.base import IMAGE_ADVICE, Command, Container, Engine, LoggedCause, runtime_of
from poold.engines.control import Control, Gate
from poold.engines.flags import check_args, paths_in
from poold.engines.llamacpp import flags, overflow
from poold.engines.llamacpp.config import LlamaCppConfig, LlamaCppRuntime
from poold.engines.llamacpp.control import LlamaCppControl
from poold.engines.llamacpp.facts import facts_of, gpu_layers, has_cache, takes_inputs_whole
from poold.engines.llamacpp.gate import CacheGate
from poold.engines.llamacpp.slots import SlotGate
from poold.engines.overflow import Overflow
from poold.engines.rules import NativeCommand
from poold.util.home import expand_home
from poold.util.tasks import within
from poold.util.threads import in_own_thread
from poold.weights.files import ModelFiles, read_files
from poold.weights.source import ModelSource, Progress

_FIND_TIMEOUT_S = 30
# llama-server rounds its context up to a multiple of this.
_CONTEXT_STEP = 256


_LOG_PREFIX = re.compile(r"\x1b\[[0-9;]*m|^[\d.]+ [A-Z] ", re.MULTILINE)
_CAUSES = (
    LoggedCause(r"^error: |^error while handling", "llama-server refused its args"),
    LoggedCause(r"error while loading shared", "llama-server is not installed properly"),
    LoggedCause(
        r"out of memory|bad_alloc|(failed|unable) to allocate",
        "The engine has too little memory; lower max_model_len or gpu_layers",
        Retry.SOON,
        Code.RESOURCE_INSUFFICIENT,
    ),
    LoggedCause(
        r"error loading model.*(unknown model architecture|wrong number of tensors|key not found)",
        "llama-server cannot load the file; upgrade llama.cpp, or replace a file of Ollama's by one from Hugging Face",
    ),
    LoggedCause(r"error loading model", "llama-server cannot load the file"),
    LoggedCause(r"GGML_ASSERT|CUDA error|failed to (load|initialize)", "The engine failed", Retry.SOON),
)


class LlamaCpp(Engine):
    name = "llamacpp"
    own_fields = ("gpu_layers", "runtime", "revision")
    refusals: ClassVar = {
        "loras": "is only for vLLM; for llama.cpp, put --lora in args",
        "image": f'is not for engine = "llamacpp". {IMAGE_ADVICE}',
    }
    without_model = "model_path", "is required: a .gguf file. For one on the Hub, set model_name instead"
    table = LlamaCppConfig
    config: LlamaCppConfig
    # llama-server takes a host that ends in ".sock" for a Unix socket.
    socket_flag = "--host"
    closes_after_streams = takes_spares = can_resume_streams = continues_last_message = True
    default_completion_tokens = None

    @classmethod
    def overflow_in(cls, message: str) -> Overflow | None:
        return overflow.overflow_in(message)

    @classmethod
    def files(cls, spec: Spec) -> ModelSource:
        return evolve(super().files(spec), gguf=True)

    @classmethod
    def start_measures(cls, spec: Spec) -> bool:
        return False

    @classmethod
    def check(cls, spec: Spec) -> None:
        check_args(spec.args, flags.RESERVED, abbreviated=False)

    @classmethod
    def is_default_for(cls, spec: Spec) -> bool:
        if spec.model_path:
            return spec.model_path.lower().endswith(".gguf")
        return re.fullmatch(r".+/(.+:.*|.+[-_.]gguf)", spec.model_name or "", re.IGNORECASE) is not None

    @classmethod
    def native_command(cls, argv: Sequence[str]) -> NativeCommand | None:
        return flags.native_command(argv)

    @classmethod
    def capabilities(
        cls, spec: Spec, facts: ModelFacts, answered: str | None, remedies: Mapping[str, str]
    ) -> tuple[str, ...]:
        args = flags.settings(spec.env, spec.args)
        task = flags.task_path(args).removeprefix("/v1/").replace("completions", "chat")
        tools = facts.template_has_tools and flags.uses_jinja(args)
        return of_task(task, tools=tools, reasoning=facts.thinks, vision=facts.sees_images)

    @classmethod
    def slots(cls, spec: Spec) -> int:
        # More would wait inside llama-server, where priorities do not count and no other replica can take them.
        return min(spec.capacity, flags.slots(flags.settings(spec.env, spec.args)))

    @classmethod
    def tensor_split(cls, spec: Spec, gpus: Sequence[int]) -> str | None:
        return even_split(gpus) if gpus else None

    def __init__(self, config: LlamaCppConfig, environ: Mapping[str, str]) -> None:
        super().__init__(config, environ)
        self._fetched: dict[str, ModelFiles] = {}
        """By launch hash."""

    async def installed(self) -> bool:
        return await self._has_program(self.config)

    async def inspect(self, spec: Spec) -> ModelFacts:
        return self._facts(spec, await self._read(spec, None))

    async def download(self, spec: Spec, progress: Progress) -> None:
        await self._read(spec, progress)

    async def fetch(self, spec: Spec, progress: Progress) -> ModelFacts:
        # The file is checked before the program, since a bad file fails on every host.
        files = await self._read(spec, progress)
        if not await self._has_program(runtime := self._runtime(spec)):
            fix = "install llama.cpp, or set command under [llamacpp] to its llama-server"
            raise EngineFailure(f"The program {runtime.command[0]!r} was not found; {fix}.", Retry.NEVER)
        for each in (spec, spec.at_commit(files.commit)):
            self._fetched[each.launch_hash()] = files
        return self._facts(spec, files)

    def container(self, spec: Spec) -> Container | None:
        runtime = self._runtime(spec)
        if not runtime.image:
            return None
        files, args = self._files(spec), self._args(spec)
        return Container(
            image=runtime.image,
            has_program=bool(_program_of(runtime)),
            reads=(*files.parts, *filter(None, [files.projector]), *paths_in(flags.settings(spec.env, spec.args))),
            uses_hub=flags.downloads(args),
        )

    async def command(self, spec: Spec, allocation: Allocation, port: int) -> Command:
        gpus, files, args = allocation.gpus, self._files(spec), self._args(spec)
        context, header = allocation.max_model_len or 0, files.configs.get("gguf", {})
        argv = [*_program_of(self._runtime(spec)), "--model", files.parts[0], "--alias", spec.alias]
        argv += ["--mmproj", files.projector] if files.projector else []
        argv += ["--host", "127.0.0.1", "--port", str(port), "--no-webui", "--no-slots", "--metrics"]
        argv += ["--ctx-size", str(context * flags.contexts(args))]
        argv += ["--n-gpu-layers", str(gpu_layers(spec, args) if gpus else 0)]
        if gpus:
            # The process sees only its own GPUs, numbered from 0.
            argv += ["--tensor-split", even_split(range(len(gpus)))]
        # By default llama-server keeps up to 8 GiB of old prompts in RAM. It would reuse them for any caller.
        defaults = {"LLAMA_ARG_CACHE_RAM": "0"}
        if context and takes_inputs_whole(header, args):
            defaults |= dict.fromkeys(("LLAMA_ARG_BATCH", "LLAMA_ARG_UBATCH"), str(context + -context % _CONTEXT_STEP))
        if flags.embeds(args) and has_cache(header):
            # Even the inputs of one request would overfill a cache that several slots share.
            defaults["LLAMA_ARG_N_PARALLEL"] = "1"
        return Command((*argv, *spec.args), default_env=defaults)

    def takes_key(self, spec: Spec, *, on_socket: bool) -> bool:
        return not on_socket

    def with_key(self, command: Command, key: str) -> Command:
        return evolve(command, env=command.env | {"LLAMA_API_KEY": key, "LLAMA_ARG_API_PREFIX": self.path_prefix(key)})

    def path_prefix(self, key: str | None) -> str:
        # llama-server asks for no key on /health and /v1/models, so its routes are moved to where nobody finds them.
        return f"/{hashlib.sha256(key.encode()).hexdigest()[:24]}" if key else ""

    def control(self, spec: Spec, url: str, session: aiohttp.ClientSession) -> Control:
        return LlamaCppControl(flags.task_path(self._args(spec)), url, session)

    def gate(self, spec: Spec, facts: ModelFacts, allocation: Allocation, control: Control) -> Gate:
        assert isinstance(control, LlamaCppControl)
        args = self._args(spec)
        is_shared = facts.kv_bytes_per_token and flags.contexts(args) == 1
        gate = CacheGate(control, (allocation.max_model_len or 0) if is_shared else None, flags.output_limit(args))
        return SlotGate(control, gate) if facts.kv_bytes_per_token or not flags.embeds(args) else gate

    def diagnose(self, log: str) -> EngineFailure | None:
        lines = [line.strip()[:400] for line in _LOG_PREFIX.sub("", log).splitlines()]
        for pattern, meaning, retry, code in _CAUSES:
            for at, line in enumerate(lines):
                if re.search(pattern, line):
                    return EngineFailure(f"{meaning}: {line}", retry, code, "\n".join(lines[max(at - 3, 0) : at + 5]))
        return None

    async def _read(self, spec: Spec, progress: Progress | None) -> ModelFiles:
        source = evolve(self.files(spec), projector=not flags.chooses_projector(self._args(spec)))
        return await read_files(source, self.environ, progress)

    def _facts(self, spec: Spec, files: ModelFiles) -> ModelFacts:
        return evolve(facts_of(files, spec, self._args(spec)), commit=files.commit, missing_bytes=files.missing_bytes)

    def _args(self, spec: Spec) -> tuple[str, ...]:
        """All the server's settings as flags. The host's environment and the runtime's command can hold some too."""
        runtime = self.config.runtimes.get(spec.runtime or "", self.config)
        env = spec.env if runtime.image else {**self.environ, **spec.env}
        # The words before the server's name are a wrapper's.
        words = dropwhile(lambda word: not Path(word).name.startswith("llama-server"), runtime.command)
        return flags.settings(env, (*words, *spec.args))

    def _files(self, spec: Spec) -> ModelFiles:
        return self._fetched.get(spec.launch_hash()) or ModelFiles(parts=(expand_home(spec.source),))

    def _runtime(self, spec: Spec) -> LlamaCppRuntime:
        return runtime_of(spec, self.config, self.config.runtimes)

    async def _has_program(self, runtime: LlamaCppRuntime) -> bool:
        if runtime.image:
            return True
        search = in_own_thread(shutil.which, runtime.command[0], os.X_OK, self.environ.get("PATH"))
        with suppress(TimeoutError):
            return bool(await within(search, _FIND_TIMEOUT_S))
        return False


def _program_of(runtime: LlamaCppRuntime) -> tuple[str, ...]:
    """An image has a program of its own, which only another `command` replaces."""
    return () if runtime.image and runtime.command == LlamaCppRuntime().command else runtime.command
