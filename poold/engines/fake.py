"""The built-in fake engine, which is launched and supervised as vLLM is."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from attrs import evolve

from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import Spec
from poold.engines.base import Command
from poold.engines.flags import is_given
from poold.engines.rules import EngineRules, Parallelism
from poold.engines.vllm.command import path_to_guard, vllm_command
from poold.engines.vllm.compatible import VllmCompatible
from poold.engines.vllm.install import Package
from poold.util.own_module import own_module
from poold.util.units import GIB
from poold.weights.files import read_files
from poold.weights.folder import Rigour
from poold.weights.source import ModelSource, Progress

_WEIGHTS_FLAG = "--fake-weights-gib"


class Fake(VllmCompatible):
    """Takes any spec with `fake = true`, and follows the rules of the engine that the spec names.

    With a `model_path`, a fake model is sized from those files, so that a plan can be tried out.
    """

    name = "fake"
    needs_installing = needs_memory = False
    real: ClassVar[type[EngineRules]]
    config: tuple[Sequence[float], Path]
    """The sizes of the host's simulated GPUs in GiB, and the folder that holds their state."""

    @classmethod
    def files(cls, spec: Spec) -> ModelSource:
        source = super().files(spec)
        rigour = Rigour.PLACEHOLDERS if source.rigour is Rigour.FULL else source.rigour
        return evolve(source, exists=spec.model_path is not None, rigour=rigour)

    @classmethod
    def slots(cls, spec: Spec) -> int:
        return spec.fake_capacity or spec.capacity

    @classmethod
    def parallelism(cls, spec: Spec) -> Parallelism:
        return cls.real.parallelism(spec)

    @classmethod
    def tensor_parallel_on(cls, spec: Spec, gpus: int) -> int:
        return cls.real.tensor_parallel_on(spec, gpus)

    @classmethod
    def tensor_split(cls, spec: Spec, gpus: Sequence[int]) -> str | None:
        return cls.real.tensor_split(spec, gpus)

    @classmethod
    def reloads_all_weights(cls, spec: Spec, version: str | None) -> bool:
        return cls.real.reloads_all_weights(spec, version)

    async def inspect(self, spec: Spec) -> ModelFacts:
        return await self._read(spec, None)

    async def fetch(self, spec: Spec, progress: Progress) -> ModelFacts:
        return await self._read(spec, progress)

    async def _read(self, spec: Spec, progress: Progress | None) -> ModelFacts:
        if not (spec.model_path or spec.loras):
            return ModelFacts()
        return await self._facts(spec, await read_files(self.files(spec), self.environ, progress), Package(), progress)

    async def flags_for(
        self, spec: Spec, facts: ModelFacts, allocation: Allocation, remedies: Mapping[str, str], seed: int
    ) -> list[str]:
        flags, gpus = await super().flags_for(spec, facts, allocation, remedies, seed), len(allocation.gpus)
        if not (gpus and facts.weights_bytes) or is_given(spec.args, _WEIGHTS_FLAG):
            return flags
        parts = self.tensor_parallel_on(spec, gpus) * self.parallelism(spec).stages
        weights = max(facts.weights_bytes / parts - facts.offloaded_bytes, 0)
        return [*flags, f"{_WEIGHTS_FLAG}={weights / GIB}"]

    async def command(self, spec: Spec, allocation: Allocation, port: int) -> Command:
        program = [*own_module("poold.engines.fake_server"), f"--fake-delay-ms={spec.fake_delay_ms}"]
        if spec.fake_response is not None:
            program.append(f"--fake-response={spec.fake_response}")
        command = vllm_command(
            (*program, "--model"), spec, allocation, port, self.tensor_parallel_on(spec, len(allocation.gpus))
        )
        command.env.update(path_to_guard({**self.environ, **spec.env}))
        sizes, folder = self.config
        if sizes:
            command.env["POOLD_SIMULATED_GPUS"] = json.dumps({"dir": str(folder), "gib": list(sizes)})
        return command
