"""Any HTTP server as an `Engine`. poold sends it only its health check, its sleep and wake calls, and requests."""

import asyncio
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

import aiohttp
from attrs import evolve

from poold.domain.checks import FieldError
from poold.domain.errors import shortage
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.level import Level
from poold.domain.models.parts import ServerCall
from poold.domain.models.spec import Spec
from poold.engines import sglang
from poold.engines.base import Command, Container, Engine
from poold.engines.client import EngineClient
from poold.engines.control import Control
from poold.engines.overflow import Overflow
from poold.util.errors import is_shortage
from poold.util.home import expand_home
from poold.util.threads import in_own_thread
from poold.weights.folder import Rigour
from poold.weights.source import ModelSource, Progress

_HEALTH_RETRY_S = 0.1
# In a shell's script, ${key} is a variable.
_PLACEHOLDER = re.compile(r"(?!(?<=\$)\{(?:key|socket)\})\{(\w+)\}")


class AnyServer(Engine):
    name = "command"
    is_foreign = True
    needs_installing = needs_memory = False
    telltale = "command"
    own_fields = ("command", "image", "health_path", "stop_command", "sleep_call", "wake_call", "served_name")

    @classmethod
    def check(cls, spec: Spec) -> None:
        if not (spec.command and spec.command[0]):
            raise FieldError("command", 'is required: a list such as ["my-server", "--port", "{port}"]')
        if spec.memory_gib is None and spec.gpu_memory_utilization is None:
            fix = "Give what it takes of each GPU, or 0 if it uses none; gpu_memory_utilization will do too"
            raise FieldError("memory_gib", f"is required, since poold cannot size a command. {fix}")
        if spec.memory_gib == 0 and (spec.gpu_id or spec.exclusive or spec.tensor_parallel_size):
            raise FieldError("memory_gib", "must be above 0 beside gpu_id, exclusive or tensor_parallel_size")
        if spec.args:
            raise FieldError("args", "does not reach a command. Put the server's own flags in command")
        if (spec.sleep_call is None) != (spec.wake_call is None):
            raise FieldError("wake_call" if spec.sleep_call else "sleep_call", "is missing. Give both calls or neither")
        for name in ("command", "stop_command"):
            if any("\0" in word for word in getattr(spec, name)):
                raise FieldError(name, "must not hold a NUL character")
            if "key" in _placeholders(*getattr(spec, name)):
                raise FieldError(name, "must not hold {key}, since every user of the host can read it. Put it in env")
        if {"port", "socket"} <= _placeholders(*spec.command, *spec.env.values()):
            raise FieldError("command", "must use {port} or {socket}, but not both")

    @classmethod
    def takes(cls, field: str) -> bool:
        return field != "args"

    @classmethod
    def control_paths(cls, spec: Spec) -> tuple[str, ...]:
        return tuple(unquote(call.path.partition("?")[0]) for call in (spec.sleep_call, spec.wake_call) if call)

    @classmethod
    def sleeps(cls, spec: Spec) -> bool:
        return spec.sleep_call is not None

    @classmethod
    def overflow_in(cls, message: str) -> Overflow | None:
        return sglang.overflow_in(message)

    @classmethod
    def files(cls, spec: Spec) -> ModelSource:
        return ModelSource(spec, spec.model_path is not None, rigour=Rigour.NONE)

    async def inspect(self, spec: Spec) -> ModelFacts:
        if spec.model_path and not await in_own_thread(Path(expand_home(spec.model_path)).exists):
            message = f"{spec.model_path} does not exist; the model starts once it is there."
            raise EngineFailure(message, Retry.WHEN_FILES_APPEAR)
        return ModelFacts()

    async def fetch(self, spec: Spec, progress: Progress) -> ModelFacts:
        program, path = _argv(spec, spec.command, {})[0], {**self.environ, **spec.env}.get("PATH")
        if not spec.image and not await in_own_thread(shutil.which, program, os.X_OK, path):
            fix = "give its whole path, or add its folder to PATH in env"
            fix = "give each word of the command as an item of its own" if " " in program else fix
            raise EngineFailure(f"The program {program!r} was not found, or is not executable; {fix}.", Retry.NEVER)
        return await self.inspect(spec)

    async def command(self, spec: Spec, allocation: Allocation, port: int) -> Command:
        values = {"port": str(port), "model": _model_of(spec)}
        env = {name: _filled(text, values) for name, text in spec.env.items() if _placeholders(text)}
        env |= {"PORT": str(port)} if port and "PORT" not in spec.env else {}
        return Command(_argv(spec, spec.command, values), env, {"PYTHONUNBUFFERED": "1"})

    def takes_socket(self, spec: Spec, *, preferred: bool) -> bool:
        return "socket" in _placeholders(*spec.command, *spec.env.values())

    def on_socket(self, command: Command, path: str) -> Command:
        argv = tuple(_filled(word, {"socket": path}) for word in command.argv)
        return evolve(command, argv=argv, env=_filled_env(command, {"socket": path}))

    def takes_key(self, spec: Spec, *, on_socket: bool) -> bool:
        return "key" in _placeholders(*spec.env.values())

    def with_key(self, command: Command, key: str) -> Command:
        return evolve(command, env=_filled_env(command, {"key": key}))

    def container(self, spec: Spec) -> Container | None:
        if not spec.image:
            return None
        reads = (expand_home(spec.model_path),) if spec.model_path else ()
        caches = {"HF_HUB_CACHE": str(self.files(spec).cache(self.environ))}
        uses_hub = bool(spec.model_name) or not spec.model_path
        return Container(image=spec.image, has_program=True, reads=reads, caches=caches, uses_hub=uses_hub)

    def stop_command(self, spec: Spec, port: int | None, socket: str | None, pid: int | None) -> tuple[str, ...]:
        if pid is None and any("{pid}" in word for word in spec.stop_command):
            # The pid may be another process's by now.
            return ()
        return _argv(spec, spec.stop_command, {"port": str(port), "socket": str(socket), "pid": str(pid)}, on_host=True)

    def control(self, spec: Spec, url: str, session: aiohttp.ClientSession) -> Control:
        return _ServerControl(spec, url, session)


def _argv(spec: Spec, words: Sequence[str], values: Mapping[str, str], *, on_host: bool = False) -> tuple[str, ...]:
    argv = [_filled(word, {"model": _model_of(spec), **values}) for word in words]
    if argv and argv[0].startswith("~") and (on_host or not spec.image):
        argv[0] = expand_home(argv[0])
    return tuple(argv)


def _model_of(spec: Spec) -> str:
    return expand_home(spec.model_path) if spec.model_path else spec.source


def _placeholders(*texts: str) -> set[str]:
    return {name for text in texts for name in _PLACEHOLDER.findall(text)}


def _filled(text: str, values: Mapping[str, str]) -> str:
    """Other braces stay, since an argument may be JSON."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), text)


def _filled_env(command: Command, values: Mapping[str, str]) -> dict[str, str]:
    return {name: _filled(text, values) for name, text in command.env.items()}


class _ServerControl(EngineClient):
    def __init__(self, spec: Spec, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(url, session)
        self._spec = spec

    async def sleep(self, level: Level) -> None:
        await self._post(self._spec.sleep_call)

    async def wake(self, level: Level) -> None:
        await self._post(self._spec.wake_call)
        while not await self.healthy():
            await asyncio.sleep(_HEALTH_RETRY_S)

    async def is_sleeping(self) -> bool:
        raise EngineFailure("A command's server cannot be asked whether it sleeps.")

    async def _post(self, call: ServerCall | None) -> None:
        assert call
        await self._call("POST", call.path, json=call.body, headers=call.headers)

    async def _check_health(self) -> None:
        if self._spec.health_path:
            await self._call("GET", self._spec.health_path)
            return
        url, connector = urlsplit(self._url), self._session.connector
        path = connector.path if isinstance(connector, aiohttp.UnixConnector) else None
        opening = asyncio.open_unix_connection(path) if path else asyncio.open_connection(url.hostname, url.port)
        try:
            _, writer = await opening
        except OSError as error:
            if is_shortage(error):
                raise shortage(error) from None
            raise EngineFailure(f"Nothing listens on {path or url.netloc}.") from None
        writer.close()
