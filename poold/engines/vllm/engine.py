"""vLLM as an `Engine`."""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import aiohttp
from attrs import evolve

from poold.config.schema import Config, Runtime, VllmConfig
from poold.domain.models.rules import Parallelism
from poold.domain.models.sizing import Allocation, ModelFacts
from poold.domain.models.spec import ModelSpec
from poold.engines.base import Command, Engine, Installation, Progress
from poold.engines.control import Control
from poold.engines.errors import EngineFailure, Remedy, Retry
from poold.engines.flags import check_args, value_of
from poold.engines.names import EngineName
from poold.engines.vllm import flags, install
from poold.engines.vllm.command import vllm_command
from poold.engines.vllm.control import VllmControl
from poold.engines.vllm.facts import facts_of
from poold.engines.vllm.log import diagnose
from poold.engines.vllm.remedies import AS_LONG_AS_FITS, FIT_CONTEXT, remedy_for
from poold.engines.weights.files import fetch_files, inspect_files
from poold.util.tasks import within
from poold.util.threads import in_own_thread

_FIND_TIMEOUT_S = 65


class VllmCompatible(Engine):
    """A server with vLLM's routes, flags and log."""

    can_sleep = True
    socket_flag = "--uds"

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control:
        return VllmControl(spec.alias, url, session)

    def diagnose(self, log: str) -> EngineFailure | None:
        return diagnose(log)

    def remedy_for(self, spec: ModelSpec, failure: EngineFailure) -> Remedy | None:
        return remedy_for(spec, failure)

    def corrected_allocation(self, allocation: Allocation, remedies: Mapping[str, str]) -> Allocation:
        return evolve(allocation, max_model_len=AS_LONG_AS_FITS) if FIT_CONTEXT in remedies.items() else allocation

    def corrected_command(self, command: Command, remedies: Mapping[str, str]) -> Command:
        missing = {flag: value for flag, value in remedies.items() if value_of(command.argv, flag) != value}
        return super().corrected_command(command, missing)


class Vllm(VllmCompatible):
    name = EngineName.VLLM
    can_resume_streams = True
    in_every_release = True
    own_fields = ("loras", "runtime")

    @classmethod
    def check(cls, spec: ModelSpec) -> None:
        super().check(spec)
        check_args(spec.args, flags.RESERVED, abbreviated=True)

    @classmethod
    def _why_not(cls, field: str) -> str:
        return 'is only for engine = "llamacpp"'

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

    @classmethod
    def from_config(cls, config: Config, environ: Mapping[str, str]) -> Self:
        engine = cls(config.vllm, environ)
        # Simulated GPUs are for fake models, which need no vLLM.
        engine._required = not config.worker.simulated_gpus
        return engine

    def reconfigure(self, config: Config) -> None:
        self.config = config.vllm

    def runtimes(self) -> tuple[str, ...]:
        return tuple(self.config.runtimes)

    async def installed(self) -> bool:
        try:
            await self._program(self.config)
        except EngineFailure:
            return False
        return True

    async def installations(self) -> list[Installation]:
        named = (self._describe(f"runtime {name}: ", each, True) for name, each in self.config.runtimes.items())
        return await asyncio.gather(self._describe("", self.config, self._required), *named)

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        return facts_of(await inspect_files(spec, self._environ), spec.args)

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        runtime = self._runtime(spec)
        await self._program(runtime)
        try:
            files = await fetch_files(spec, self._environ, progress)
        except EngineFailure:
            if runtime.command and not spec.model_path:
                # A wrapper may have its own source of models.
                return ModelFacts()
            raise
        (self._offline.add if files.offline else self._offline.discard)(spec.source)
        return facts_of(files, spec.args)

    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command:
        program = await self._program(self._runtime(spec))
        command = vllm_command(program, spec, allocation, port)
        if os.sep in program[0]:
            # vLLM runs tools, such as ninja, that are installed beside its Python.
            search = [str(Path(program[0]).parent), self._environ.get("PATH", os.defpath)]
            command.env["PATH"] = spec.env.get("PATH") or os.pathsep.join(search)
        if spec.source in self._offline:
            command.default_env["HF_HUB_OFFLINE"] = "1"
        return command

    def _runtime(self, spec: ModelSpec) -> Runtime:
        if spec.runtime is None:
            return self.config
        if spec.runtime not in self.config.runtimes:
            raise EngineFailure(
                f"This host has no runtime {spec.runtime!r}; add it under [vllm.runtimes].", Retry.NEVER
            )
        return self.config.runtimes[spec.runtime]

    async def _program(self, runtime: Runtime) -> tuple[str, ...]:
        """The program is looked up at each use, since vLLM may have been upgraded."""
        try:
            return await within(in_own_thread(install.find_program, runtime, self._environ), _FIND_TIMEOUT_S)
        except TimeoutError:
            raise EngineFailure(f"The disk that holds vLLM has not answered for {_FIND_TIMEOUT_S} s.") from None

    async def _describe(self, prefix: str, runtime: Runtime, required: bool) -> Installation:
        try:
            program = (await self._program(runtime))[0]
        except EngineFailure as error:
            problem, _, fix = error.message.partition("; ")
            fix = fix[:1].upper() + fix[1:] or "Correct it in the config."
            return Installation("vLLM", f"{prefix}{problem.rstrip('.')}.", fix, required)
        if runtime.command:
            return Installation("vLLM", f"{prefix}run through {program}")
        return Installation("vLLM", f"{prefix}{await in_own_thread(install.version_in, program)} in {program}")
