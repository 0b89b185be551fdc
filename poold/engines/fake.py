"""The built-in fake engine, which is launched and supervised as vLLM is."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import aiohttp

from poold.domain.sizing import Allocation, ModelFacts
from poold.domain.spec import ModelSpec
from poold.engines import vllm_log
from poold.engines.base import Command, Control, Failure, Progress
from poold.engines.model_files import fetch_files, inspect_files
from poold.engines.own_module import own_module
from poold.engines.vllm import vllm_command
from poold.engines.vllm_control import VllmControl
from poold.engines.vllm_facts import facts_of


class Fake:
    """With a `model_path`, a fake model is sized from those files, so that a plan can be tried out."""

    can_sleep = True

    def __init__(self, simulated_gib: Sequence[float], folder: Path, environ: Mapping[str, str]) -> None:
        self._gpus = {"dir": str(folder), "gib": list(simulated_gib)} if simulated_gib else None
        self._environ = environ

    async def installed(self) -> bool:
        return True

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        if not spec.model_path:
            return ModelFacts()
        return facts_of(await inspect_files(spec, self._environ), spec.args)

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        if not spec.model_path:
            return ModelFacts()
        return facts_of(await fetch_files(spec, self._environ, progress), spec.args)

    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command:
        program = [*own_module("poold.engines.fake_server"), f"--fake-delay-ms={spec.fake_delay_ms}"]
        if spec.fake_response is not None:
            program.append(f"--fake-response={spec.fake_response}")
        command = vllm_command((*program, "--model"), spec, allocation, port)
        if self._gpus:
            command.env["POOLD_SIMULATED_GPUS"] = json.dumps(self._gpus)
        return command

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control:
        return VllmControl(spec.alias, url, session)

    def diagnose(self, log: str) -> Failure | None:
        return vllm_log.diagnose(log)
