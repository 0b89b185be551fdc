"""The Engine seam: all that poold knows about one kind of server."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import aiohttp
from attrs import evolve, field, fields_dict, frozen

from poold.config.schema import Config
from poold.domain.checks import FieldError
from poold.domain.failures import WITHOUT, EngineFailure, Remedy
from poold.domain.inference import Answer, Call
from poold.domain.models.facts import ModelFacts
from poold.domain.models.instance import Assignment
from poold.domain.models.rules import EngineRules
from poold.domain.models.sizing import Allocation
from poold.domain.models.spec import ModelSpec
from poold.domain.paths import is_listed
from poold.engines.client import EngineClient
from poold.engines.control import Control, Gate

Progress = Callable[[str], None]

# The fields that only some engines take.
_ENGINE_FIELDS = """
    gpu_layers runtime loras kv_cache_tokens tool_parser reasoning_parser revision hosts
    command image health_path stop_command sleep_call wake_call url api_key served_name
"""
_IMPLIED = (("command", "command"), ("url", "remote"))


@frozen(kw_only=True)
class Container:
    """The image that an engine runs in, and what it needs from the host."""

    image: str
    has_program: bool
    """The command begins with its program. Otherwise it holds only the arguments of the image's own."""
    after_entrypoint: Callable[[Sequence[str], Sequence[str]], Sequence[str]] | None = None
    """Given the image's own program and those arguments, it returns the arguments that suit the program."""
    reads: tuple[str, ...] = ()
    """Files and folders. Those that exist are mounted read-only, at the same paths."""
    caches: dict[str, str] = field(factory=dict)
    """Folders that it may write to, by the variables that name them."""
    uses_hub: bool = False
    """It may download from the Hub by itself, and so gets the host's token."""


@frozen
class NativeCommand:
    """What a server's own command line comes to in poold's terms."""

    fields: dict[str, Any]
    """Those of a spec."""
    runtime: dict[str, Any]
    """The keys of a runtime that has the same program."""
    dropped: tuple[str, ...] = ()
    """The flags whose effect is lost."""


@frozen
class Command:
    argv: tuple[str, ...]
    env: dict[str, str] = field(factory=dict)
    """These override the host's environment and the spec's `env`."""
    default_env: dict[str, str] = field(factory=dict)
    launcher: str = "process"


@frozen(kw_only=True)
class Rendezvous:
    """How one member of an engine that spans hosts finds the others."""

    rank: int
    leader: str
    port: int
    own_address: str
    interface: str | None
    """The network interface that has `own_address`."""


@frozen(kw_only=True)
class Preload:
    """How to make a standby for the engines that are run as `python -m module`."""

    name: str
    python: str
    module: str
    script: Path
    """It does the imports. `launchers/fork_server.py` says what it must define."""
    env: dict[str, str]
    default_env: dict[str, str]
    """Both are as in a `Command`, with nothing that depends on a model."""

    @property
    def program(self) -> tuple[str, ...]:
        return self.python, "-m", self.module


@frozen
class Installation:
    """One installed copy of an engine, as `poold doctor` shows it."""

    engine: str
    description: str
    fix: str | None = None
    """Set if the copy cannot be used."""
    required: bool = True
    cuda: int | None = None
    """The major version of CUDA that the driver must support."""


@frozen
class MemoryUse:
    """What an engine has said about its memory on each device, in bytes. A figure that it has not given is None."""

    weights: int | None = None
    left_for_cache: int | None = None
    """What its share left after the weights and the overhead. This is negative if they alone exceed it."""
    tokens: int | None = None
    context: int | None = None
    size_of_tokens: int | None = None
    """What so many `tokens` take in requests of this `context`."""
    ran_short: bool = False
    """The start failed, since too little was left for the cache."""
    fraction: float | None = None
    """The share that the engine was given, if a remedy changed it."""


def is_set(spec: ModelSpec, name: str) -> bool:
    default: Any = fields_dict(ModelSpec)[name].default
    return bool(getattr(spec, name) != (default.factory() if hasattr(default, "factory") else default))


class Engine(EngineRules, Protocol):
    """The class methods are pure, so a manager uses them too. Only a worker makes an instance and does I/O."""

    own_fields: ClassVar[tuple[str, ...]] = ()
    """Which of the fields in `_ENGINE_FIELDS` the engine takes."""
    socket_flag: ClassVar[str | None] = None
    """The flag that gives the engine a Unix socket in place of `--host` and `--port`, if it has one."""
    closes_after_streams: ClassVar[bool] = False
    """It closes a connection after a stream without saying so, which would break the next request on it."""

    @classmethod
    def check(cls, spec: ModelSpec) -> None:
        if not (spec.model_name or spec.model_path or spec.fake or cls.is_foreign):
            hint = next((f'. For {name}, set engine = "{each}"' for name, each in _IMPLIED if is_set(spec, name)), "")
            raise FieldError("model_name", f"is required, unless model_path is set{hint}")
        if spec.memory_gib == 0 and not cls.is_foreign:
            raise FieldError("memory_gib", "must be above 0, not 0. Only a command can do without memory")
        for name in _ENGINE_FIELDS.split():
            if name not in cls.own_fields and is_set(spec, name):
                raise FieldError(name, cls._why_not(name))
        for path in cls.control_paths(spec):
            if is_listed(path, spec.paths):
                raise FieldError("paths", f"must not cover {path}, through which poold controls the server")

    @classmethod
    def takes(cls, field: str) -> bool:
        if cls.is_foreign and field.startswith("fake"):
            return False
        return field in cls.own_fields or field not in _ENGINE_FIELDS.split()

    @classmethod
    def _why_not(cls, field: str) -> str:
        fix = ". Give the image to a runtime in the config, and set runtime" if field == "image" else ""
        return f'is not for engine = "{cls.name}"{"" if cls.is_foreign else fix}'

    @classmethod
    def control_paths(cls, spec: ModelSpec) -> tuple[str, ...]:
        """The routes that change what the server holds, which no client may reach."""
        return ()

    @classmethod
    def native_command(cls, argv: Sequence[str]) -> NativeCommand | None:
        """None unless `argv` starts this engine's server. The caller must still validate the fields."""
        return None

    @classmethod
    def from_config(cls, config: Config, environ: Mapping[str, str]) -> Self:
        return cls()

    def reconfigure(self, config: Config) -> None:
        """Take the settings of a reload."""
        return

    def runtimes(self) -> tuple[str, ...]:
        """The values that a spec's `runtime` can have on this host."""
        return ()

    async def installed(self) -> bool:
        """Whether the host has a program for this engine, and lists it in its report."""
        return True

    async def installations(self) -> list[Installation]:
        return []

    async def inspect(self, spec: ModelSpec) -> ModelFacts:
        """Read the model's size, without downloading its weights."""
        return ModelFacts()

    async def fetch(self, spec: ModelSpec, progress: Progress) -> ModelFacts:
        """Do the part of a start that needs no GPU, such as a download. Long work must keep calling `progress`."""
        return await self.inspect(spec)

    async def download(self, spec: ModelSpec, progress: Progress) -> None:
        """Get the model's files. Unlike `fetch`, this works on a host that lacks the engine's program."""
        await self.fetch(spec, progress)

    @abstractmethod
    async def command(self, spec: ModelSpec, allocation: Allocation, port: int) -> Command:
        """The command that serves `spec.alias` on 127.0.0.1 at `port`."""

    def member_command(self, command: Command, spec: ModelSpec, allocation: Allocation, place: Rendezvous) -> Command:
        """The command, changed for one of several hosts. This is called only if `hosts` is among `own_fields`."""
        return command

    def can_change_adapters(self, spec: ModelSpec, version: str | None) -> bool:
        """Whether the running engine can. Its control is then an `AdapterControl`."""
        return False

    def container(self, spec: ModelSpec) -> Container | None:
        """None if the engine runs on the host itself."""
        return None

    def stop_command(self, spec: ModelSpec, port: int | None, pid: int | None) -> tuple[str, ...]:
        """What stops a server that signals to its command may not reach. `pid` is None if that command has ended."""
        return ()

    async def preload(self, spec: ModelSpec, *, on_gpus: bool) -> Preload | None:
        """None if the engine has no use for a standby. This is called often, and may raise `NoStandby`."""
        return None

    def can_pause(self, version: str | None) -> bool:
        """Whether this version of the engine can sleep with its requests kept. Its control is then a `PauseControl`."""
        return False

    def local_models(self, spec: ModelSpec) -> tuple[ModelSpec, ...]:
        """The spec, and one for each further model that the engine loads from a path."""
        return (spec,)

    async def flags_for(self, assignment: Assignment, remedies: Mapping[str, str], seed: int) -> list[str]:
        """Further flags, which follow from the model's files. `seed` is new at each start, and equal on all hosts."""
        return []

    def lacks_route(self, answer: Answer) -> bool:
        """Whether the engine has refused a request because its model is for another task."""
        return False

    def check_call(self, call: Call, spec: ModelSpec, facts: ModelFacts, remedies: Mapping[str, str]) -> None:
        """Raise `PoolError` for a request that the engine would answer wrongly instead of refusing."""
        return

    def memory_use(self, log: str, remedies: Mapping[str, str]) -> MemoryUse:
        return MemoryUse()

    def on_socket(self, command: Command, path: str) -> Command:
        """The command, changed to listen on a Unix socket. This is called only if there is a `socket_flag`."""
        assert self.socket_flag
        argv = command.argv
        at = next(at for at in reversed(range(len(argv))) if argv[at : at + 3] == ("--host", "127.0.0.1", "--port"))
        return evolve(command, argv=(*argv[:at], self.socket_flag, path, *argv[at + 4 :]))

    def control(self, spec: ModelSpec, url: str, session: aiohttp.ClientSession) -> Control:
        return EngineClient(url, session)

    def gate(self, spec: ModelSpec, facts: ModelFacts, allocation: Allocation, control: Control) -> Gate | None:
        """None if the engine itself makes the requests wait that it has no room for."""
        return None

    def diagnose(self, log: str) -> EngineFailure | None:
        """Find the cause of an exit in what the engine has logged since its launch."""
        return None

    def remedy_for(self, spec: ModelSpec, failure: EngineFailure) -> Remedy | None:
        """What the next start should do differently, after a start that `diagnose` has explained."""
        return failure.remedy

    def corrected_allocation(self, allocation: Allocation, remedies: Mapping[str, str]) -> Allocation:
        """The allocation as it will be with these remedies, for reports and for `command`."""
        return allocation

    def corrected_command(self, command: Command, remedies: Mapping[str, str]) -> Command:
        # If a flag is given twice, the last value holds.
        added = [remedy for remedy in remedies.items() if remedy[1] != WITHOUT]
        return evolve(command, argv=(*command.argv, *chain.from_iterable(added)))
