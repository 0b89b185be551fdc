"""vLLM: where it is installed, and its command line."""

import asyncio
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import aiohttp

from poold.config.loading import expand_home
from poold.config.schema import Runtime, VllmConfig
from poold.domain.flags import value_of
from poold.domain.sizing import Allocation, ModelFacts
from poold.domain.spec import ModelSpec
from poold.engines import vllm_log
from poold.engines.base import Command, Control, Failure, Progress, Retry
from poold.engines.model_files import fetch_files, inspect_files
from poold.engines.vllm_control import VllmControl
from poold.engines.vllm_facts import facts_of

_API_SERVER = "vllm.entrypoints.openai.api_server"
_CLI = "vllm.entrypoints.cli.main"
# Finds the package without importing it, which would take seconds.
_FIND_PACKAGE = "import importlib.util as u; s = u.find_spec('vllm'); print(s and s.origin or '')"


class Vllm:
    can_sleep = True

    def __init__(self, config: VllmConfig, environ: Mapping[str, str]) -> None:
        self.config = config
        self._environ = environ
        self._offline: set[str] = set()

    async def installed(self) -> bool:
        try:
            await self._program(self.config)
        except Failure:
            return False
        return True

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        return facts_of(await inspect_files(spec, self._environ), spec.args)

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        runtime = self._runtime(spec)
        await self._program(runtime)
        try:
            files = await fetch_files(spec, self._environ, progress)
        except Failure:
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

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control:
        return VllmControl(spec.alias, url, session)

    def diagnose(self, log: str) -> Failure | None:
        return vllm_log.diagnose(log)

    def _runtime(self, spec: ModelSpec) -> Runtime:
        if spec.runtime is None:
            return self.config
        if spec.runtime not in self.config.runtimes:
            raise Failure(f"This host has no runtime {spec.runtime!r}; add it under [vllm.runtimes].", Retry.NEVER)
        return self.config.runtimes[spec.runtime]

    async def _program(self, runtime: Runtime) -> tuple[str, ...]:
        """All that comes before the model. It is found anew each time, as vLLM may have been upgraded."""
        return await asyncio.to_thread(_find_program, runtime, self._environ)


def _find_program(runtime: Runtime, environ: Mapping[str, str]) -> tuple[str, ...]:
    if runtime.command:
        program = runtime.command[0]
        if not shutil.which(program, path=environ.get("PATH")):
            raise Failure(f"The command {program!r} under [vllm] is not an executable program.", Retry.NEVER)
        return program, *runtime.command[1:], "--model"
    pythons = [runtime.python] if runtime.python else _likely_pythons(environ)
    for python in pythons:
        if package := _package_of(python, environ):
            # The module is gone from newer versions, and where it exists it ignores a positional model.
            has_module = (package / "entrypoints/openai/api_server.py").exists()
            return (python, "-m", _API_SERVER, "--model") if has_module else (python, "-m", _CLI, "serve")
    fix = "install it there, or set python under [vllm] to a Python that has it"
    raise Failure(f"vLLM is not installed for {' or '.join(pythons)}; {fix}.", Retry.NEVER)


def _likely_pythons(environ: Mapping[str, str]) -> list[str]:
    script = shutil.which("vllm", path=environ.get("PATH"))
    beside_script = [str(Path(script).resolve().with_name("python3"))] if script else []
    return list(dict.fromkeys([sys.executable, *beside_script]))


def _package_of(python: str, environ: Mapping[str, str]) -> Path | None:
    try:
        found = subprocess.run(
            [python, "-c", _FIND_PACKAGE], capture_output=True, text=True, timeout=30, env=environ, cwd="/"
        )
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        raise Failure(f"{python} did not start within 30 s.") from None
    origin = found.stdout.strip().rpartition("\n")[2]
    return Path(origin).parent if origin else None


def vllm_command(program: tuple[str, ...], spec: ModelSpec, allocation: Allocation, port: int) -> Command:
    gpus = allocation.gpus
    argv = [*program, expand_home(spec.source), "--served-model-name", spec.alias]
    if spec.loras:
        argv += [] if value_of(spec.args, "--enable-lora") is not None else ["--enable-lora"]
        argv += ["--lora-modules", *(f"{name}={expand_home(path)}" for name, path in spec.loras.items())]
    argv += [
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--gpu-memory-utilization",
        f"{allocation.fraction:g}",
    ]
    if gpus:
        # On a CPU, vLLM refuses to start with sleep mode.
        argv += ["--tensor-parallel-size", str(spec.tensor_parallel_on(len(gpus))), "--enable-sleep-mode"]
    if allocation.max_model_len:
        argv += ["--max-model-len", str(allocation.max_model_len)]
    defaults = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
    if not gpus:
        # Otherwise every engine pins itself to the same cores.
        defaults["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    # Stored responses are never freed, and no route of poold's could read them.
    forced = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_RESPONSES_API_STORE": "0"}
    if (folder := value_of(spec.args, "--download-dir")) and "HF_HUB_CACHE" not in spec.env:
        # vLLM looks there only for the weights, and offline it would miss the files beside them.
        forced["HF_HUB_CACHE"] = folder
    return Command((*argv, *spec.args), forced, defaults)
