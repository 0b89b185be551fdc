"""vLLM as an `Engine`."""

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Self

import aiohttp
import msgspec
from attrs import evolve

from poold.config.loading import expand_home
from poold.config.schema import Config, Runtime, VllmConfig
from poold.domain.endpoints import RESPONSES
from poold.domain.errors import invalid
from poold.domain.inference import Call
from poold.domain.models.facts import ModelFacts
from poold.domain.models.profile import of_task
from poold.domain.models.rules import Parallelism
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec, is_absolute, is_hub_id
from poold.engines.base import Command, Container, Engine, Installation, MemoryUse, NativeCommand, Preload, Progress
from poold.engines.control import Control
from poold.engines.errors import EngineFailure, NoStandby, Remedy, Retry
from poold.engines.flags import check_args, paths_in, value_of
from poold.engines.names import EngineName
from poold.engines.vllm import flags, install
from poold.engines.vllm.command import native_command, vllm_command, vllm_environment
from poold.engines.vllm.control import TASKS, VllmControl
from poold.engines.vllm.facts import facts_of
from poold.engines.vllm.log import diagnose
from poold.engines.vllm.memory import memory_use
from poold.engines.vllm.parsers import REASONING_FLAG, parser_flags, parses_tools, with_parsers
from poold.engines.vllm.remedies import AS_LONG_AS_FITS, FIT_CONTEXT, remedy_for
from poold.engines.weights.files import ModelFiles, fetch_files, hub_cache, inspect_files
from poold.util.tasks import within
from poold.util.threads import in_own_thread

_FIND_TIMEOUT_S = 65
_PINS_EXACTLY_FROM = (0, 35)
# An older vLLM may ignore the mode of a sleep, and abort the requests.
_PAUSES_FROM = (0, 32)


class VllmCompatible(Engine):
    """A server with vLLM's routes, flags and log."""

    can_sleep = True
    socket_flag = "--uds"
    _environ: Mapping[str, str]

    @classmethod
    def pins_exactly(cls, version: str | None) -> bool:
        return _release(version) >= _PINS_EXACTLY_FROM

    @classmethod
    def start_measures(cls, spec: ModelSpec) -> bool:
        return not flags.cache_bytes(spec.args)

    @classmethod
    def capabilities(
        cls, spec: ModelSpec, facts: ModelFacts, answered: str | None, remedies: Mapping[str, str]
    ) -> tuple[str, ...]:
        # Of a model whose files have not been read, only its flags tell.
        tools = parses_tools(
            spec, facts if spec.fake or facts.weights_bytes else evolve(facts, needs_tool_parser=True), remedies
        )
        reasoning = facts.thinks or flags.is_given([*spec.args, *parser_flags(spec, facts, remedies)], REASONING_FLAG)
        task = TASKS.get(answered, "") if answered else facts.task
        return of_task(task, tools=tools, reasoning=reasoning, vision=facts.sees_images)

    def can_pause(self, version: str | None) -> bool:
        return _release(version) >= _PAUSES_FROM

    def local_models(self, spec: ModelSpec) -> tuple[ModelSpec, ...]:
        source = flags.draft_model(spec.args)
        return (spec, _draft_spec(spec, source)) if source and is_absolute(source) else (spec,)

    def flags_for(self, spec: ModelSpec, facts: ModelFacts, remedies: Mapping[str, str]) -> list[str]:
        return parser_flags(spec, facts, remedies)

    def check_call(self, call: Call, spec: ModelSpec, facts: ModelFacts, remedies: Mapping[str, str]) -> None:
        # On its other routes, vLLM itself refuses such a request.
        if call.endpoint is RESPONSES and not parses_tools(spec, facts, remedies) and _forces_a_tool(call.body):
            message = f"{spec.alias!r} runs without a tool parser, so it cannot be made to call a tool."
            raise invalid(f"{message} Set its tool_parser, or leave out tool_choice.", "tool_choice")

    def memory_use(self, log: str, remedies: Mapping[str, str]) -> MemoryUse:
        return evolve(memory_use(log), fraction=float(remedies.get("--gpu-memory-utilization", 0)) or None)

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control:
        return VllmControl(spec.alias, url, session)

    def diagnose(self, log: str) -> EngineFailure | None:
        return diagnose(log)

    def remedy_for(self, spec: ModelSpec, failure: EngineFailure) -> Remedy | None:
        return remedy_for(spec, failure)

    def corrected_allocation(self, allocation: Allocation, remedies: Mapping[str, str]) -> Allocation:
        if "--gpu-memory-utilization" in remedies:
            # The size was worked out for a larger share.
            allocation = evolve(allocation, cache_bytes=None)
        return evolve(allocation, max_model_len=AS_LONG_AS_FITS) if FIT_CONTEXT in remedies.items() else allocation

    def corrected_command(self, command: Command, remedies: Mapping[str, str]) -> Command:
        missing = {flag: value for flag, value in remedies.items() if value_of(command.argv, flag) != value}
        return super().corrected_command(command, missing)

    async def _facts(
        self, spec: ModelSpec, files: ModelFiles, package: install.Package, progress: Progress | None
    ) -> ModelFacts:
        """With `progress`, a draft model is downloaded too."""
        draft = None
        if source := flags.draft_model(spec.args):
            draft = await self._files(_draft_spec(spec, source), progress)
        facts = facts_of(files, spec.args, draft, has_adapters=bool(spec.loras))
        return evolve(with_parsers(facts, spec, files, package), engine_version=package.version)

    async def _files(self, spec: ModelSpec, progress: Progress | None) -> ModelFiles:
        return await (fetch_files(spec, self._environ, progress) if progress else inspect_files(spec, self._environ))


def _release(version: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,4}", version or "")[:2]))


class _ToolChoice(msgspec.Struct):
    tool_choice: str | dict[str, Any] | None = None


def _forces_a_tool(body: bytes) -> bool:
    try:
        choice = msgspec.json.decode(body, type=_ToolChoice).tool_choice
    except (ValueError, RecursionError):
        return False
    return choice.get("mode") != "auto" if isinstance(choice, dict) else choice == "required"


def _draft_spec(spec: ModelSpec, source: str) -> ModelSpec:
    if not (is_absolute(source) or is_hub_id(source)):
        raise EngineFailure(f"The draft model {source!r} is neither an absolute path nor a Hub id.", Retry.NEVER)
    args = ("--download-dir", folder) if (folder := value_of(spec.args, "--download-dir")) else ()
    name, path = (None, source) if is_absolute(source) else (source, None)
    return ModelSpec(alias=spec.alias, model_name=name, model_path=path, args=args, env=spec.env)


class Vllm(VllmCompatible):
    name = EngineName.VLLM
    can_resume_streams = True
    in_every_release = True
    own_fields = ("loras", "runtime", "kv_cache_tokens", "tool_parser", "reasoning_parser")

    @classmethod
    def check(cls, spec: ModelSpec) -> None:
        super().check(spec)
        check_args(spec.args, flags.RESERVED, abbreviated=True)

    @classmethod
    def _why_not(cls, field: str) -> str:
        return 'is only for engine = "llamacpp"' if field == "gpu_layers" else super()._why_not(field)

    @classmethod
    def control_paths(cls, spec: ModelSpec) -> tuple[str, ...]:
        return "/sleep", "/wake_up", "/pause", "/resume", "/collective_rpc"

    @classmethod
    def native_command(cls, argv: Sequence[str]) -> NativeCommand | None:
        return native_command(argv)

    @classmethod
    def parallelism(cls, spec: ModelSpec) -> Parallelism:
        return Parallelism(flags.stages(spec.args), flags.copies(spec.args))

    @classmethod
    def tensor_parallel_on(cls, spec: ModelSpec, gpus: int) -> int:
        return spec.tensor_parallel_size or max(gpus // spec.tensor_groups, 1)

    @classmethod
    def reloads_all_weights(cls, spec: ModelSpec) -> bool:
        return not (spec.loras or flags.loads_other_weights(spec.args))

    def __init__(self, config: VllmConfig, environ: Mapping[str, str]) -> None:
        self.config = config
        self._environ = environ
        self._offline: set[str] = set()
        self._required = True
        self._last_found: dict[tuple[str | None, tuple[str, ...]], install.Package] = {}

    @classmethod
    def from_config(cls, config: Config, environ: Mapping[str, str]) -> Self:
        engine = cls(config.vllm, environ)
        # A host needs no vLLM if its config has only other engines' models, or simulated GPUs for fake ones.
        is_used = not config.models or any(spec.rules is cls and not spec.runtime for spec in config.models.values())
        engine._required = is_used and not config.worker.simulated_gpus
        return engine

    def reconfigure(self, config: Config) -> None:
        self.config = config.vllm

    def runtimes(self) -> tuple[str, ...]:
        return tuple(self.config.runtimes)

    async def installed(self) -> bool:
        try:
            await self._package(self.config)
        except EngineFailure:
            return False
        return True

    async def installations(self) -> list[Installation]:
        named = (self._describe(f"runtime {name}: ", each, True) for name, each in self.config.runtimes.items())
        return list(chain(*await asyncio.gather(self._describe("", self.config, self._required), *named)))

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        try:
            package = await self._package(self._runtime(spec))
        except EngineFailure:
            # A model can be planned before vLLM is installed.
            package = install.Package()
        return await self._read(spec, package, None)

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        return await self._read(spec, await self._package(self._runtime(spec)), progress)

    async def _read(self, spec: ModelSpec, package: install.Package, progress: Progress | None) -> ModelFacts:
        try:
            files = await self._files(spec, progress)
        except EngineFailure:
            if self._runtime(spec).command and not spec.model_path:
                # A wrapper may have its own source of models.
                return ModelFacts()
            raise
        if progress:
            (self._offline.add if files.offline else self._offline.discard)(spec.source)
        return await self._facts(spec, files, package, progress)

    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command:
        program = (await self._package(self._runtime(spec))).program
        command = vllm_command(program, spec, allocation, port)
        if not (spec.env.get("PATH") or self._runtime(spec).image):
            command.env.update(self._search_path(program[0]))
        if spec.source in self._offline:
            command.default_env["HF_HUB_OFFLINE"] = "1"
        return command

    def container(self, spec: ModelSpec) -> Container | None:
        runtime, environ = self._runtime(spec), {**self._environ, **spec.env}
        if not runtime.image:
            return None
        sources = (spec.model_path, flags.draft_model(spec.args), *spec.loras.values())
        compiled = Path(environ.get("XDG_CACHE_HOME") or "~/.cache", "vllm")
        return Container(
            image=runtime.image,
            has_program=bool(runtime.command),
            reads=(*(expand_home(each) for each in sources if each and is_absolute(each)), *paths_in(spec.args)),
            caches={
                "HF_HUB_CACHE": value_of(spec.args, "--download-dir") or str(hub_cache(environ)),
                "VLLM_CACHE_ROOT": expand_home(environ.get("VLLM_CACHE_ROOT") or str(compiled)),
            },
        )

    async def preload(self, spec: ModelSpec, *, on_gpus: bool) -> Preload | None:
        runtime = self._runtime(spec)
        if not self.config.standby or runtime.image:
            return None
        if runtime.command:
            raise NoStandby("its runtime is a command, and not a Python")
        package = self._last_found.get((runtime.python, runtime.command)) or await self._package(runtime)
        if not package.program:
            return None
        python, _, module, _ = package.program
        forced, defaults = vllm_environment(on_gpus=on_gpus)
        return Preload(
            name=spec.runtime or "default",
            python=python,
            module=module,
            script=Path(__file__).with_name("preload.py"),
            env=forced | self._search_path(python),
            default_env=defaults,
        )

    def _search_path(self, program: str) -> dict[str, str]:
        """vLLM runs tools, such as ninja, that are installed beside its Python."""
        search = str(Path(program).parent), self._environ.get("PATH", os.defpath)
        return {"PATH": os.pathsep.join(search)} if os.sep in program else {}

    def _runtime(self, spec: ModelSpec) -> Runtime:
        if spec.runtime is None:
            return self.config
        if spec.runtime not in self.config.runtimes:
            raise EngineFailure(
                f"This host has no runtime {spec.runtime!r}; add it under [vllm.runtimes].", Retry.NEVER
            )
        return self.config.runtimes[spec.runtime]

    async def _package(self, runtime: Runtime) -> install.Package:
        """The program is looked up at each use, since vLLM may have been upgraded."""
        if runtime.image:
            return install.Package((*runtime.command, "--model"))
        try:
            package = await within(in_own_thread(install.find_package, runtime, self._environ), _FIND_TIMEOUT_S)
        except EngineFailure:
            self._last_found[runtime.python, runtime.command] = install.Package()
            raise
        except TimeoutError:
            raise EngineFailure(f"The disk that holds vLLM has not answered for {_FIND_TIMEOUT_S} s.") from None
        self._last_found[runtime.python, runtime.command] = package
        return package

    async def _describe(self, prefix: str, runtime: Runtime, required: bool) -> list[Installation]:
        try:
            package = await self._package(runtime)
        except EngineFailure as error:
            problem, _, fix = error.message.partition("; ")
            fix = fix[:1].upper() + fix[1:] or "Correct it in the config."
            return [Installation("vLLM", f"{prefix}{problem.rstrip('.')}.", fix, required)]
        if runtime.image:
            return [Installation("vLLM", f"{prefix}run in the image {runtime.image}")]
        program = package.program[0]
        if runtime.command:
            return [Installation("vLLM", f"{prefix}run through {program}")]
        version = await in_own_thread(install.version_in, program)
        missing = await in_own_thread(install.missing_build_tools, program, self._environ)
        return [
            Installation("vLLM", f"{prefix}{version} in {program}", cuda=package.cuda),
            # On a CPU, --enforce-eager needs no compiler.
            *(Installation("compiler", prefix + what, f"{fix}.", package.cuda is not None) for what, fix in missing),
        ]
