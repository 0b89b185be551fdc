"""Runs an engine in a Docker or podman container.

The runtime's client stays attached, as a gated process like any other engine's. It writes the log, and its exit is the
container's. The container has a random name, which is stored before the container exists, and poold acts on no other.
"""

import asyncio
import logging
import math
import os
import secrets
import shutil
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Self

import psutil
from attrs import evolve, frozen

from poold.config.schema import ContainersConfig
from poold.engines.base import Container, Progress
from poold.engines.errors import EngineFailure, Retry
from poold.launchers import procfs
from poold.launchers.base import Handle
from poold.launchers.container_flags import env_flags, gpu_flags, mount_flags, own_flags
from poold.launchers.process import Child, ProcessGroup, listeners_at
from poold.launchers.programs import ProgramResult, run_program
from poold.net.address import Address
from poold.util.threads import in_own_thread

log = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 60
# Without a terminal, Docker says nothing while it downloads a layer.
_QUIET_PULL_S = 3600
_REMOVAL_RETRY_S = 0.5
# The host's other variables describe the host, and would be wrong in an image.
_INHERITED = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS")


class ContainerLauncher:
    name: ClassVar[str] = "container"
    handle_version: ClassVar[int] = 1

    async def start(self, argv: Sequence[str], env: Mapping[str, str], log: Path) -> "RunningContainer":
        """`argv` is the runtime's command, then "run", and then that command's arguments."""
        name, at = f"poold-{secrets.token_hex(8)}", argv.index("run")
        argv = [*argv[: at + 1], "--rm", "--name", name, *argv[at + 1 :]]
        running = await in_own_thread(RunningContainer.spawn, argv, env, log)
        running.handle = evolve(running.handle, launcher=self.name, container=name, container_command=tuple(argv[:at]))
        running.environ = env
        return running

    async def adopt(self, handle: Handle, log: Path) -> "RunningContainer | None":
        """A container whose client is gone has no log, and is removed."""
        if running := await in_own_thread(RunningContainer.adopt, handle, log):
            await running.find_processes()
            return running
        await RunningContainer(handle).remove()
        return None


@frozen
class ContainerRuntime:
    command: tuple[str, ...]
    flags: tuple[str, ...]
    environ: Mapping[str, str]

    @classmethod
    async def find(cls, config: ContainersConfig, environ: Mapping[str, str]) -> Self:
        for command in [config.command] if config.command else [("docker",), ("podman",)]:
            if await in_own_thread(shutil.which, command[0], os.X_OK, environ.get("PATH")):
                return cls(command, config.args, environ)
        lacking = f"{config.command[0]!r} was not found" if config.command else "it has neither docker nor podman"
        fix = "install one, or set command under [containers]"
        raise EngineFailure(f"This host has no container runtime, since {lacking}; {fix}.", Retry.NEVER)

    async def pull(self, image: str, progress: Progress) -> None:
        """An image that is on the host is used as it is."""
        found = await run_program(
            [*self.command, "image", "inspect", "--format", "{{.Id}}", image], self.environ, _CALL_TIMEOUT_S
        )
        if found.ok:
            return
        if "--pull=never" in self.flags or ("--pull", "never") in pairwise(self.flags):
            message = (
                f"The image {image} cannot be used, and args under [containers] forbids a pull: {found.last_line}."
            )
            raise EngineFailure(message, Retry.NEVER)
        progress(f"pulling {image}")
        pulled = await run_program(
            [*self.command, "pull", image],
            self.environ,
            _QUIET_PULL_S,
            lambda line: progress(f"pulling {image}: {line[:80]}"),
        )
        if not pulled.ok:
            message = f"The image {image} cannot be pulled: {pulled.last_line}."
            raise EngineFailure(message, Retry.NEVER, excerpt="\n".join(pulled.lines))

    async def run_command(
        self, container: Container, argv: Sequence[str], env: Mapping[str, str], gpus: Sequence[int]
    ) -> tuple[list[str], dict[str, str]]:
        """The argv and the environment for `ContainerLauncher.start`."""
        inherited = {name: value for name, value in self.environ.items() if name.startswith(_INHERITED)}
        env = {**inherited, **env, **container.caches}
        if gpus:
            # The container sees only its own GPUs, numbered from 0.
            del env["CUDA_VISIBLE_DEVICES"]
        else:
            # An image may ask for all GPUs, and gets them where NVIDIA's runtime is the default.
            env["NVIDIA_VISIBLE_DEVICES"] = "void"
        flags, client_env = env_flags(env)
        flags += gpu_flags(gpus, is_podman=bool(gpus) and await self._is_podman())
        flags += await in_own_thread(mount_flags, container)
        if container.has_program:
            flags, argv = [*flags, "--entrypoint", argv[0]], argv[1:]
        words = [*self.command, "run", *own_flags(self.flags), *flags, *self.flags, container.image, *argv]
        return words, {**self.environ, **client_env}

    async def _is_podman(self) -> bool:
        """Some hosts have podman under the name docker."""
        answer = await run_program([*self.command, "--version"], self.environ, _CALL_TIMEOUT_S)
        return "podman" in " ".join(answer.lines).lower()


class RunningContainer(ProcessGroup):
    def __init__(self, identity: Handle, child: Child | None = None) -> None:
        super().__init__(identity, child)
        self.environ: Mapping[str, str] | None = None
        self._first: procfs.Stat | None = None
        """The container's first process. The kernel ends all the others with it."""

    @property
    def session(self) -> int:
        return self._first.session if self._first else self.handle.pid

    async def find_processes(self) -> None:
        answer = await self._call("container", "inspect", "--format", "{{.State.Pid}}")
        if answer.ok and answer.last_line.isdecimal():
            self._first = await in_own_thread(procfs.stat, int(answer.last_line)) or self._first

    def resident_bytes(self) -> int:
        with suppress(psutil.Error):
            if self._first and self._lives():
                others = (procfs.stat(each.pid) for each in psutil.Process(self._first.pid).children(recursive=True))
                return sum(each.resident_bytes for each in (procfs.stat(self._first.pid), *others) if each)
        return 0

    async def until_listening(self, address: Address) -> None:
        """The processes may be root's, so poold cannot see which of them holds the port."""
        await listeners_at(address)
        await self.find_processes()

    async def note_ready(self) -> None:
        """A container's shared memory goes with it."""

    async def terminate(self, grace_s: float) -> None:
        # The first process of a container ignores SIGTERM, unless it has a handler.
        if grace_s and self._first and await in_own_thread(procfs.handles_signal, self._first.pid, signal.SIGTERM):
            await self._call("stop", "-t", str(math.ceil(grace_s)), longer_s=grace_s)
        # The client goes first, since it may not have made the container yet.
        await super().terminate(0)
        await self.remove()

    async def remove(self) -> None:
        if self._first is None:
            await self.find_processes()
        while True:
            # Podman's own removal would first wait for a graceful stop.
            if await in_own_thread(self._lives):
                await self._call("kill")
            removed = await self._call("rm", "--force", "--volumes")
            if not await in_own_thread(self._lives):
                return
            if not removed.ok:
                log.warning("The container %s cannot be removed yet: %s.", self.handle.container, removed.last_line)
            await asyncio.sleep(_REMOVAL_RETRY_S)

    def _lives(self) -> bool:
        now = self._first and procfs.stat(self._first.pid)
        return bool(now and self._first and now.started == self._first.started and not now.gone)

    async def _call(self, *words: str, longer_s: float = 0) -> ProgramResult:
        argv = [*self.handle.container_command, *words, str(self.handle.container)]
        return await run_program(argv, self.environ, _CALL_TIMEOUT_S + longer_s)
