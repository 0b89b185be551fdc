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
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import ClassVar, Self

import psutil
from attrs import evolve, frozen

from poold.config.schema import ContainersConfig
from poold.domain.failures import EngineFailure, Retry
from poold.engines.base import Container
from poold.launchers import procfs
from poold.launchers.base import CannotStop, Handle
from poold.launchers.container_flags import env_flags, mount_flags, own_flags
from poold.launchers.process import Child, ProcessGroup, listeners_at
from poold.launchers.programs import ProgramResult, run_program
from poold.net.address import Address
from poold.util.tasks import restart_on_error
from poold.util.threads import in_own_thread
from poold.weights.source import Progress

log = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 60
# Without a terminal, Docker says nothing while it downloads a layer.
_QUIET_PULL_S = 3600
_RETRY_S = 0.5
_SEARCH_EVERY_S = 2
_RUNTIME_RETURNS_S = 30
# The host's other variables describe the host, and would be wrong in an image.
_INHERITED = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS")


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
        """A container whose client is gone has no log, and is removed. If that fails, it is returned as exited."""
        if running := await in_own_thread(RunningContainer.adopt, handle, log):
            await running.find_processes()
            return running
        abandoned = _AbandonedContainer(handle)
        try:
            await abandoned.remove()
        except CannotStop:
            return abandoned if handle.boot_id == procfs.boot_id() else None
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

    async def pull(self, image: str, progress: Progress, *, for_a_spare: bool = False) -> None:
        """An image that is on the host is used as it is. A spare gets no other, since its size is not known."""
        inspect = "image", "inspect", "--format", "{{.Id}}", image
        if (await self._call(*inspect)).ok:
            return
        # A runtime that is away fails in the same way as one that lacks the image.
        await self._until_answering(progress)
        if (found := await self._call(*inspect)).ok:
            return
        await self._check_answers()
        if for_a_spare:
            raise EngineFailure(f"The image {image} is not on this host, and is not pulled for a spare.", Retry.NEVER)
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
            await self._check_answers()
            message = f"The image {image} cannot be pulled: {pulled.last_line}."
            raise EngineFailure(message, Retry.NEVER, excerpt="\n".join(pulled.lines))

    async def _check_answers(self) -> None:
        answer = await self._call("ps", "--quiet")
        if not answer.ok:
            raise EngineFailure(f"The container runtime does not answer: {answer.last_line}.")

    async def _until_answering(self, progress: Progress) -> None:
        deadline = time.monotonic() + _RUNTIME_RETURNS_S
        while time.monotonic() < deadline:
            with suppress(EngineFailure):
                return await self._check_answers()
            progress("waiting for the container runtime")
            await asyncio.sleep(_RETRY_S)
        return await self._check_answers()

    async def run_command(
        self, container: Container, argv: Sequence[str], env: Mapping[str, str], device_flags: Sequence[str]
    ) -> tuple[list[str], dict[str, str]]:
        """The argv and the environment for `ContainerLauncher.start`."""
        passed = (*_INHERITED, "HF_TOKEN") if container.uses_hub else _INHERITED
        inherited = {name: value for name, value in self.environ.items() if name.startswith(passed)}
        env = {**inherited, **env, **container.caches}
        if container.python_path:
            before = env.get("PYTHONPATH") or await self._variable_of(container.image, "PYTHONPATH")
            env["PYTHONPATH"] = ":".join(filter(None, (before, container.python_path)))
        flags, client_env = env_flags(env)
        flags += device_flags
        flags += await in_own_thread(mount_flags, container)
        if container.has_program:
            flags, argv = [*flags, "--entrypoint", argv[0]], argv[1:]
        elif container.after_entrypoint:
            argv = container.after_entrypoint(await self._listed_in(container.image, "Entrypoint"), argv)
        words = [*self.command, "run", *own_flags(self.flags), *flags, *self.flags, container.image, *argv]
        return words, {**self.environ, **client_env}

    async def _variable_of(self, image: str, name: str) -> str:
        return next(iter(await self._listed_in(image, "Env", name + "=")), "").partition("=")[2]

    async def _listed_in(self, image: str, field: str, beginning: str = "") -> Sequence[str]:
        """The items of a list in the image's config."""
        each_word = "{{range .Config." + field + "}}{{println .}}{{end}}"
        found: list[str] = []
        answer = await self._call("image", "inspect", "--format", each_word, image, on_line=found.append)
        return [each for each in found if each.startswith(beginning)] if answer.ok else ()

    async def is_podman(self) -> bool:
        """Some hosts have podman under the name docker."""
        answer = await self._call("--version")
        return "podman" in " ".join(answer.lines).lower()

    async def _call(self, *words: str, on_line: Progress | None = None) -> ProgramResult:
        return await run_program([*self.command, *words], self.environ, _CALL_TIMEOUT_S, on_line)


class RunningContainer(ProcessGroup):
    def __init__(self, handle: Handle, child: Child | None = None) -> None:
        super().__init__(handle, child)
        self.environ: Mapping[str, str] | None = None
        self._first: procfs.Stat | None = None
        """The container's first process. The kernel ends all the others with it."""
        self._search: asyncio.Task[None] | None = None

    @property
    def session(self) -> int:
        return self._first.session if self._first else self.handle.pid

    async def find_processes(self) -> bool:
        """False if the runtime has not said where they are."""
        answer = await self._call("container", "inspect", "--format", "{{.State.Pid}}")
        if found := answer.ok and answer.last_line.isdecimal():
            self._first = await in_own_thread(procfs.stat, int(answer.last_line)) or self._first
        return found

    def watch(self, on_exit: Callable[[], None]) -> None:
        super().watch(on_exit)
        if self._child is None and self._first is None:
            self._search = asyncio.create_task(self._keep_looking())

    def unwatch(self) -> None:
        super().unwatch()
        if self._search:
            self._search.cancel()

    @restart_on_error
    async def _keep_looking(self) -> None:
        """The container was adopted while its runtime was away, so its memory is not counted yet."""
        while not await self.find_processes():
            await asyncio.sleep(_SEARCH_EVERY_S)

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

    async def share(self, folder: str) -> str:
        """A running container takes no further mounts, so it gets a copy."""
        inside = f"/poold-{secrets.token_hex(8)}"
        staged = await in_own_thread(tempfile.mkdtemp)
        try:
            await in_own_thread(_copy_files, Path(folder), Path(staged, "files"))
            argv = [*self.handle.container_command, "cp", f"{staged}/files", f"{self.handle.container}:{inside}"]
            copied = await run_program(argv, self.environ, _CALL_TIMEOUT_S)
        except OSError as error:
            copied = ProgramResult(False, [str(error)])
        finally:
            await in_own_thread(shutil.rmtree, staged, True)
        if not copied.ok:
            log.warning("%s cannot be copied into %s: %s.", folder, self.handle.container, copied.last_line)
        # The folder itself may be mounted. If it is not, the engine refuses it.
        return inside if copied.ok else folder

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
        # Podman's own removal would first wait for a graceful stop.
        if await in_own_thread(self._lives):
            await self._call("kill")
        removed = await self._call("rm", "--force", "--volumes")
        if not await self._is_gone():
            raise CannotStop(f"the container {self.handle.container} cannot be removed yet: {removed.last_line}")

    async def _is_gone(self) -> bool:
        if self._first:
            return not await in_own_thread(self._lives)
        name = str(self.handle.container)
        argv = [*self.handle.container_command, "ps", "--all", "--format", "{{.Names}}", "--filter", f"name={name}"]
        listed = await run_program(argv, self.environ, _CALL_TIMEOUT_S)
        return listed.ok and name not in listed.lines

    def _lives(self) -> bool:
        now = self._first and procfs.stat(self._first.pid)
        return bool(now and self._first and now.started == self._first.started and not now.gone)

    async def _call(self, *words: str, longer_s: float = 0) -> ProgramResult:
        argv = [*self.handle.container_command, *words, str(self.handle.container)]
        return await run_program(argv, self.environ, _CALL_TIMEOUT_S + longer_s)


class _AbandonedContainer(RunningContainer):
    """Its client has ended, and that pid may be another process's by now."""

    def watch(self, on_exit: Callable[[], None]) -> None:
        self.exited = True

    async def terminate(self, grace_s: float) -> None:
        await self.remove()


def _copy_files(folder: Path, copy: Path) -> None:
    """Links become files, which any user in the container may read. Subfolders hold only a training's checkpoints."""
    copy.mkdir()
    copy.chmod(0o755)
    for file in filter(Path.is_file, folder.iterdir()):
        shutil.copyfile(file, copy / file.name).chmod(0o644)
