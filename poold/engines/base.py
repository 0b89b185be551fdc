"""The Engine seam: all that poold knows about one kind of server."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import aiohttp
from attrs import evolve, field, frozen

from poold.domain.errors import Code
from poold.domain.failures import WITHOUT, EngineFailure, Remedy, Retry
from poold.domain.inference import Answer, Call
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.spec import Spec
from poold.engines.client import EngineClient
from poold.engines.control import Control, Gate
from poold.engines.rules import EngineRules
from poold.weights.source import Progress

RuntimeT = TypeVar("RuntimeT")

IMAGE_ADVICE = "Give the image to a runtime in the config, and set runtime"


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
    writes: tuple[str, ...] = ()
    """Further folders that it may write to."""
    python_path: str | None = None
    """A folder that is mounted, and added to the image's own PYTHONPATH."""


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


class LoggedCause(NamedTuple):
    """What a line of an engine's log says about its exit."""

    pattern: str
    meaning: str
    retry: Retry = Retry.NEVER
    code: Code = Code.ENGINE_FAILED


def runtime_of(spec: Spec, default: RuntimeT, named: Mapping[str, RuntimeT]) -> RuntimeT:
    if spec.runtime and spec.runtime not in named:
        message = f"This host has no runtime {spec.runtime!r}; add it under [{spec.engine}.runtimes]."
        raise EngineFailure(message, Retry.NEVER)
    return named[spec.runtime] if spec.runtime else default


class Engine(EngineRules, ABC):
    """Only a worker makes an instance and does I/O."""

    socket_flag: ClassVar[str | None] = None
    """The flag that gives the engine a Unix socket in place of `--host` and `--port`, if it has one."""
    closes_after_streams: ClassVar[bool] = False
    """It closes a connection after a stream without saying so, which would break the next request on it."""

    def __init__(self, config: Any, environ: Mapping[str, str]) -> None:
        self.config = config
        """The engine's `table`. A reload replaces it."""
        self.environ = environ

    async def installed(self) -> bool:
        """Whether the host has a program for this engine, and lists it in its report."""
        return self.needs_installing

    async def installations(self, is_needed: bool) -> list[Installation]:
        """`is_needed` if the host's config may run a model on the default runtime."""
        return []

    async def inspect(self, spec: Spec) -> ModelFacts:
        """Read the model's size, without downloading its weights."""
        return ModelFacts()

    async def fetch(self, spec: Spec, progress: Progress) -> ModelFacts:
        """Do the part of a start that needs no GPU, such as a download. Long work must keep calling `progress`."""
        return await self.inspect(spec)

    async def download(self, spec: Spec, progress: Progress) -> None:
        """Get the model's files. Unlike `fetch`, this works on a host that lacks the engine's program."""
        await self.fetch(spec, progress)

    @abstractmethod
    async def command(self, spec: Spec, allocation: Allocation, port: int) -> Command:
        """The command that serves `spec.alias` on 127.0.0.1 at `port`."""

    def member_command(self, command: Command, spec: Spec, allocation: Allocation, place: Rendezvous) -> Command:
        """The command, changed for one of several hosts. This is called only if `hosts` is among `own_fields`."""
        return command

    def can_change_adapters(self, spec: Spec, version: str | None) -> bool:
        """Whether the running engine can. Its control is then an `AdapterControl`."""
        return False

    def container(self, spec: Spec) -> Container | None:
        """None if the engine runs on the host itself."""
        return None

    def stop_command(self, spec: Spec, port: int | None, socket: str | None, pid: int | None) -> tuple[str, ...]:
        """What stops a server that signals to its command may not reach. `pid` is None if that command has ended."""
        return ()

    async def preload(self, spec: Spec, *, on_gpus: bool) -> Preload | None:
        """None if the engine has no use for a standby. This is called often, and may raise `NoStandby`."""
        return None

    def can_pause(self, version: str | None) -> bool:
        """Whether this version of the engine can sleep with its requests kept. Its control is then a `PauseControl`."""
        return False

    async def flags_for(
        self, spec: Spec, facts: ModelFacts, allocation: Allocation, remedies: Mapping[str, str], seed: int
    ) -> list[str]:
        """Further flags, which follow from the model's files. `seed` is new at each start, and equal on all hosts."""
        return []

    def lacks_route(self, answer: Answer) -> bool:
        """Whether the engine has refused a request because its model is for another task."""
        return False

    async def check_call(self, call: Call, spec: Spec, facts: ModelFacts, remedies: Mapping[str, str]) -> None:
        """Raise `PoolError` for a request that the engine would answer wrongly instead of refusing."""
        return

    def memory_use(self, log: str, remedies: Mapping[str, str]) -> MemoryUse:
        """What the engine's log says about the memory that its start took."""
        return MemoryUse()

    def takes_socket(self, spec: Spec, *, preferred: bool) -> bool:
        """A container gets a port, since its user may make a socket that poold's cannot open."""
        return preferred and self.socket_flag is not None and not self.container(spec)

    def on_socket(self, command: Command, path: str) -> Command:
        """The command, changed to listen on a Unix socket. This is called only if the engine `takes_socket`."""
        assert self.socket_flag
        argv = command.argv
        at = next(at for at in reversed(range(len(argv))) if argv[at : at + 3] == ("--host", "127.0.0.1", "--port"))
        return evolve(command, argv=(*argv[:at], self.socket_flag, path, *argv[at + 4 :]))

    def takes_key(self, spec: Spec, *, on_socket: bool) -> bool:
        """Whether it gets a key, which keeps the host's other users out. See `with_key`."""
        return False

    def with_key(self, command: Command, key: str) -> Command:
        """The command, changed to refuse all who lack this bearer key. Every user can read its `argv`."""
        return command

    def path_prefix(self, key: str | None) -> str:
        """What comes before each route of an engine that was started with this key."""
        return ""

    def control(self, spec: Spec, url: str, session: aiohttp.ClientSession) -> Control:
        """What warms the running engine up, and detects hangs."""
        return EngineClient(url, session)

    def gate(self, spec: Spec, facts: ModelFacts, allocation: Allocation, control: Control) -> Gate | None:
        """None if the engine itself makes the requests wait that it has no room for."""
        return None

    def diagnose(self, log: str) -> EngineFailure | None:
        """Find the cause of an exit in what the engine has logged since its launch."""
        return None

    def remedy_for(self, spec: Spec, failure: EngineFailure) -> Remedy | None:
        """What the next start should do differently, after a start that `diagnose` has explained."""
        return failure.remedy

    def corrected_allocation(self, allocation: Allocation, remedies: Mapping[str, str]) -> Allocation:
        """The allocation as it will be with these remedies, for reports and for `command`."""
        return allocation

    def corrected_command(self, command: Command, remedies: Mapping[str, str]) -> Command:
        # If a flag is given twice, the last value holds.
        added = [remedy for remedy in remedies.items() if remedy[1] != WITHOUT]
        return evolve(command, argv=(*command.argv, *chain.from_iterable(added)))
