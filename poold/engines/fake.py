"""The built-in fake engine, which is launched and supervised as vLLM is."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from poold.config.schema import Config
from poold.domain.checks import FieldError
from poold.domain.models.facts import ModelFacts
from poold.domain.models.instance import Assignment
from poold.domain.models.rules import Parallelism, rules_named
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec
from poold.engines.base import Command, Progress
from poold.engines.vllm.command import vllm_command
from poold.engines.vllm.compatible import VllmCompatible
from poold.engines.vllm.flags import is_given
from poold.engines.vllm.install import Package
from poold.util.own_module import own_module
from poold.util.units import GIB

_WEIGHTS_FLAG = "--fake-weights-gib"


class Fake(VllmCompatible):
    """Takes any spec with `fake = true`, and follows the rules of the engine that the spec names.

    With a `model_path`, a fake model is sized from those files, so that a plan can be tried out.
    """

    name = "fake"

    @classmethod
    def check(cls, spec: ModelSpec) -> None:
        if rules_named(spec.engine).is_foreign:
            raise FieldError("fake", f'cannot stand in for engine = "{spec.engine}"')
        rules_named(spec.engine).check(spec)

    @classmethod
    def slots(cls, spec: ModelSpec) -> int:
        return spec.fake_capacity or spec.capacity

    @classmethod
    def parallelism(cls, spec: ModelSpec) -> Parallelism:
        return rules_named(spec.engine).parallelism(spec)

    @classmethod
    def tensor_parallel_on(cls, spec: ModelSpec, gpus: int) -> int:
        return rules_named(spec.engine).tensor_parallel_on(spec, gpus)

    @classmethod
    def tensor_split(cls, spec: ModelSpec, gpus: Sequence[int]) -> str | None:
        return rules_named(spec.engine).tensor_split(spec, gpus)

    @classmethod
    def reloads_all_weights(cls, spec: ModelSpec, version: str | None) -> bool:
        return rules_named(spec.engine).reloads_all_weights(spec, version)

    @classmethod
    def has_files(cls, spec: ModelSpec) -> bool:
        return spec.model_path is not None

    @classmethod
    def needs_memory(cls, spec: ModelSpec) -> bool:
        return False

    @classmethod
    def is_installed(cls, spec: ModelSpec, installed: Sequence[str]) -> bool:
        return True

    def __init__(self, simulated_gib: Sequence[float], folder: Path, environ: Mapping[str, str]) -> None:
        self._gpus = {"dir": str(folder), "gib": list(simulated_gib)} if simulated_gib else None
        self._environ = environ

    @classmethod
    def from_config(cls, config: Config, environ: Mapping[str, str]) -> Self:
        return cls(config.worker.simulated_gpus, config.simulated_gpus_dir, environ)

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        return await self._read(spec, None)

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        return await self._read(spec, progress)

    async def _read(self, spec: ModelSpec, progress: Progress | None) -> ModelFacts:
        if not (spec.model_path or spec.loras):
            return ModelFacts()
        return await self._facts(spec, await self._files(spec, progress), Package(), progress)

    async def flags_for(self, assignment: Assignment, remedies: Mapping[str, str], seed: int) -> list[str]:
        flags, gpus = await super().flags_for(assignment, remedies, seed), len(assignment.allocation.gpus)
        if not (gpus and assignment.facts.weights_bytes) or is_given(assignment.spec.args, _WEIGHTS_FLAG):
            return flags
        spec, facts = assignment.spec, assignment.facts
        parts = spec.tensor_parallel_on(gpus) * self.parallelism(spec).stages
        weights = max((facts.weights_bytes or 0) / parts - facts.offloaded_bytes, 0)
        return [*flags, f"{_WEIGHTS_FLAG}={weights / GIB}"]

    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command:
        program = [*own_module("poold.engines.fake_server"), f"--fake-delay-ms={spec.fake_delay_ms}"]
        if spec.fake_response is not None:
            program.append(f"--fake-response={spec.fake_response}")
        command = vllm_command((*program, "--model"), spec, allocation, port)
        if self._gpus:
            command.env["POOLD_SIMULATED_GPUS"] = json.dumps(self._gpus)
        return command
