"""vLLM as an `Engine`."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import ClassVar

from poold.domain.checks import FieldError
from poold.domain.failures import EngineFailure, NoStandby
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import Spec, is_absolute, is_hub_id
from poold.engines.base import IMAGE_ADVICE, Command, Container, Installation, Preload, runtime_of
from poold.engines.control import Control, Gate
from poold.engines.flags import check_args, flags_in, is_given, paths_in
from poold.engines.rules import NativeCommand, Parallelism
from poold.engines.vllm import flags, install
from poold.engines.vllm.command import GUARD_FOLDER, native_command, path_to_guard, vllm_command, vllm_environment
from poold.engines.vllm.compatible import VllmCompatible
from poold.engines.vllm.config import Runtime, VllmConfig
from poold.engines.vllm.control import VllmControl
from poold.engines.vllm.gate import AdapterGate
from poold.engines.vllm.names import Flag, Url, Variable
from poold.util.home import expand_home
from poold.util.tasks import within
from poold.util.threads import in_own_thread
from poold.weights.files import read_files
from poold.weights.source import Progress

_FIND_TIMEOUT_S = 65
_RELOADS_DRAFTS_FROM = (0, 36)
# On a CPU, an older vLLM applies an adapter to the base model's requests in the same batch.
_MASKS_ADAPTERS_FROM = (0, 36)


class Vllm(VllmCompatible):
    name = "vllm"
    can_resume_streams = True
    own_fields = ("loras", "runtime", "kv_cache_tokens", "tool_parser", "reasoning_parser", "revision", "hosts")
    refusals: ClassVar = {
        "gpu_layers": 'is only for engine = "llamacpp"',
        "image": f'is not for engine = "vllm". {IMAGE_ADVICE}',
    }
    table = VllmConfig
    table_variables: ClassVar = {"POOLD_VLLM_PYTHON": "python"}
    config: VllmConfig

    @classmethod
    def check(cls, spec: Spec) -> None:
        check_args(spec.args, flags.RESERVED, abbreviated=True)
        if spec.hosts > 1:
            check_args(spec.args, flags.FOR_SEVERAL_HOSTS, abbreviated=False)
            if flags.copies(spec.args) > 1:
                raise FieldError("args", "must not ask for data parallelism beside hosts. Set min_replicas instead")
            if (gpus := (spec.tensor_parallel_size or 0) * cls.parallelism(spec).groups) % spec.hosts:
                raise FieldError("hosts", f"must divide the {gpus} GPUs that the parallel sizes ask for")

    @classmethod
    def control_paths(cls, spec: Spec) -> tuple[str, ...]:
        moves = Url.SLEEP.path, Url.WAKE_UP, Url.PAUSE, Url.RESUME, Url.COLLECTIVE_RPC
        return *moves, Url.LOAD_ADAPTER, Url.UNLOAD_ADAPTER

    @classmethod
    def native_command(cls, argv: Sequence[str]) -> NativeCommand | None:
        return native_command(argv)

    @classmethod
    def parallelism(cls, spec: Spec) -> Parallelism:
        # A pipeline needs far less of the network between hosts than tensor parallelism does.
        one_for_each_host = not is_given(spec.args, *flags.STAGES) and (spec.tensor_parallel_size or 1) % spec.hosts
        return Parallelism(spec.hosts if one_for_each_host else flags.stages(spec.args), flags.copies(spec.args))

    @classmethod
    def tensor_parallel_on(cls, spec: Spec, gpus: int) -> int:
        return spec.tensor_parallel_size or max(gpus * spec.hosts // cls.parallelism(spec).groups, 1)

    @classmethod
    def reloads_all_weights(cls, spec: Spec, version: str | None) -> bool:
        reloads_draft = flags.drafts_from_own_weights(spec.args) and install.release_of(version) >= _RELOADS_DRAFTS_FROM
        return not _has_adapters(spec) and (reloads_draft or not flags.speculates(spec.args))

    def __init__(self, config: VllmConfig, environ: Mapping[str, str]) -> None:
        super().__init__(config, environ)
        self._offline: set[str] = set()
        self._last_found: dict[tuple[str | None, tuple[str, ...]], install.Package] = {}

    async def installed(self) -> bool:
        try:
            await self._package(self.config)
        except EngineFailure:
            return False
        return True

    async def installations(self, is_needed: bool) -> list[Installation]:
        named = (self._describe(f"runtime {name}: ", each, True) for name, each in self.config.runtimes.items())
        return list(chain(*await asyncio.gather(self._describe("", self.config, is_needed), *named)))

    async def inspect(self, spec: Spec) -> ModelFacts:
        try:
            package = await self._package(self._runtime(spec))
        except EngineFailure:
            # A model can be planned before vLLM is installed.
            package = install.Package()
        return await self._read(spec, package, None)

    async def fetch(self, spec: Spec, progress: Progress) -> ModelFacts:
        return await self._read(spec, await self._package(self._runtime(spec)), progress)

    async def download(self, spec: Spec, progress: Progress) -> None:
        await self._facts(spec, await read_files(self.files(spec), self.environ, progress), install.Package(), progress)

    async def _read(self, spec: Spec, package: install.Package, progress: Progress | None) -> ModelFacts:
        try:
            files = await read_files(self.files(spec), self.environ, progress)
        except EngineFailure as failure:
            if self._runtime(spec).command and not spec.model_path:
                # A wrapper may have its own source of models.
                return ModelFacts(advice=(f"{failure.message} It is left to vLLM's command to find the model.",))
            raise
        if progress:
            (self._offline.add if files.offline else self._offline.discard)(spec.source)
        return await self._facts(spec, files, package, progress)

    async def command(self, spec: Spec, allocation: Allocation, port: int) -> Command:
        program = (await self._package(self._runtime(spec))).program
        command = vllm_command(program, spec, allocation, port, self.tensor_parallel_on(spec, len(allocation.gpus)))
        if not self._runtime(spec).image:
            command.env.update(path_to_guard({**self.environ, **spec.env}))
            command.env.update({} if spec.env.get("PATH") else self._search_path(program[0]))
        if spec.source in self._offline:
            command.default_env["HF_HUB_OFFLINE"] = "1"
        return command

    def gate(self, spec: Spec, facts: ModelFacts, allocation: Allocation, control: Control) -> Gate | None:
        is_safe = allocation.gpus or install.release_of(facts.engine_version) >= _MASKS_ADAPTERS_FROM
        assert isinstance(control, VllmControl)
        return AdapterGate(spec.alias, control) if _has_adapters(spec) and not is_safe else None

    def container(self, spec: Spec) -> Container | None:
        runtime, environ = self._runtime(spec), {**self.environ, **spec.env}
        if not runtime.image:
            return None
        source = self.files(spec)
        cache = Path(expand_home(environ.get("XDG_CACHE_HOME") or "~/.cache"))
        kept = {Variable.CACHE_ROOT: cache / "vllm", "FLASHINFER_WORKSPACE_BASE": cache / "flashinfer-containers"}
        return Container(
            image=runtime.image,
            has_program=bool(runtime.command),
            after_entrypoint=_after_entrypoint,
            reads=(*(expand_home(each) for each in source.names if is_absolute(each)), *paths_in(spec.args)),
            caches={
                "HF_HUB_CACHE": str(source.cache(self.environ)),
                **{name: expand_home(environ.get(name) or str(folder)) for name, folder in kept.items()},
            },
            # An adapter from the Hub can be added while the engine runs.
            uses_hub=bool(spec.loras) or not all(map(is_absolute, source.names)) or _names_repository(spec.args),
            python_path=GUARD_FOLDER,
        )

    async def preload(self, spec: Spec, *, on_gpus: bool) -> Preload | None:
        runtime = self._runtime(spec)
        if not self.config.standby or runtime.image or spec.hosts > 1:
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
            env=forced | self._search_path(python) | path_to_guard(self.environ),
            default_env=defaults,
        )

    def _search_path(self, program: str) -> dict[str, str]:
        """vLLM runs tools, such as ninja, that are installed beside its Python."""
        search = str(Path(program).parent), self.environ.get("PATH", os.defpath)
        return {"PATH": os.pathsep.join(search)} if os.sep in program else {}

    def _runtime(self, spec: Spec) -> Runtime:
        return runtime_of(spec, self.config, self.config.runtimes)

    async def _package(self, runtime: Runtime) -> install.Package:
        """The program is looked up at each use, since vLLM may have been upgraded."""
        if runtime.image:
            return install.Package(install.up_to_the_model(runtime.command))
        try:
            package = await within(in_own_thread(install.find_package, runtime, self.environ), _FIND_TIMEOUT_S)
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
        missing = await in_own_thread(install.missing_build_tools, program, self.environ)
        return [
            Installation("vLLM", f"{prefix}{version} in {program}", cuda=package.cuda),
            # On a CPU, --enforce-eager needs no compiler.
            *(Installation("compiler", prefix + what, f"{fix}.", package.cuda is not None) for what, fix in missing),
        ]


def _has_adapters(spec: Spec) -> bool:
    return bool(spec.loras) or is_given(spec.args, Flag.ENABLE_LORA)


def _after_entrypoint(entrypoint: Sequence[str], argv: Sequence[str]) -> Sequence[str]:
    """An image's own program is known only once the image is there."""
    return *install.up_to_the_model(tuple(entrypoint))[len(entrypoint) :], *argv[1:]


def _names_repository(args: Sequence[str]) -> bool:
    """A model's own code may name one too."""
    values = (value.rpartition("=")[2] for _, value in flags_in(args))
    return is_given(args, Flag.TRUST_REMOTE_CODE) or any("/" in each and is_hub_id(each) for each in values)
