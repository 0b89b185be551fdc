"""What a worker stores about an instance, so that the next poold can adopt it."""

from typing import Self

from attrs import define, evolve, field, frozen

from poold import __version__
from poold.domain.errors import Code
from poold.domain.failures import WITHOUT, Retry
from poold.domain.models.level import Level
from poold.domain.models.profile import Profile
from poold.engines.control import Probe
from poold.launchers.base import Handle
from poold.models.instance import Assignment
from poold.net.address import LOOPBACK, Address
from poold.worker.instance.lifecycle import Phase

# A share follows other programs' use, so it varies a little from one start to the next.
_SHARE_DRIFT = 0.02


@frozen(kw_only=True)
class EngineRecord:
    """The engine's process, and what it said at its last start."""

    process: Handle | None = None
    serving: bool = False
    """The process has finished starting."""
    port: int | None = None
    socket: str | None = None
    """The Unix socket on which the engine listens, in place of a port."""
    key: str | None = field(default=None, repr=False)
    version: str | None = None
    context: int | None = None
    probe: Probe | None = None
    slots_at_start: int | None = None
    """The capacity that it was started for, if it cannot run more."""
    slots: int | None = None
    """How many requests it says that it runs at once."""

    @property
    def address(self) -> Address:
        if self.socket:
            return Address(socket=self.socket, key=self.key)
        assert self.port
        return Address(LOOPBACK, self.port, key=self.key)

    @property
    def lacks_probe(self) -> bool:
        return self.probe is not None and self.probe.provisional

    @property
    def warm_up_path(self) -> str | None:
        return (self.probe.warm_up_path or self.probe.path) if self.probe else None


@frozen(kw_only=True)
class SleepRecord:
    depth: Level = Level.SLEEP_1
    """The level that the engine is going to, sleeping at or waking from."""
    residue: dict[str, int] = field(factory=dict)
    """What the engine held in its last sleep, by device."""
    awake_use: dict[str, int] = field(factory=dict)
    """What the engine held just before its last sleep, by device."""
    paused: bool = False
    """The engine keeps requests through its present sleep."""
    woke_from_level2: bool = False
    """This process has answered its probe rightly after a wake from level 2."""
    holds_ram: bool = False
    resident_bytes: int | None = None
    """The engine's host RAM, measured after its last sleep at level 1."""
    level1_failed: bool = False
    has_crashed: bool = False
    """An engine has failed while it fell asleep or woke."""
    level2_failed: bool = False


@frozen(kw_only=True)
class AdapterRecord:
    rank: int = 0
    """The highest rank that this process can load. With 0, its adapters cannot change."""
    given: dict[str, str] = field(factory=dict)
    errors: dict[str, str] = field(factory=dict)
    """Why it has refused some of them."""
    past: tuple[str, ...] = ()
    """Each that it has ever had, as NAME=SOURCE."""

    def changed(self, name: str, source: str | None, error: str | None) -> Self:
        """With no `source`, the adapter is gone. One that was refused counts as given, and is not tried again."""
        before = [f"{name}={self.given[name]}"] if name in self.given else []
        return evolve(
            self,
            given=_with(self.given, name, source),
            errors=_with(self.errors, name, error and f"The adapter {name!r} failed to load. {error}"),
            past=tuple({*self.past, *before}),
        )


def _with(table: dict[str, str], name: str, value: str | None) -> dict[str, str]:
    return {key: each for key, each in (table | {name: value or ""}).items() if each}


@frozen(kw_only=True)
class LastFailure:
    message: str
    code: Code
    retry: Retry
    excerpt: str | None = None
    at: float = 0
    version: str = __version__
    """That of the poold which saw the failure."""

    @staticmethod
    def respell(fields: dict[str, object]) -> dict[str, object]:
        return {"version": "0.1.0"} | fields


@frozen(kw_only=True)
class FailureRecord:
    crashes: int = 0
    last: LastFailure | None = None
    """None once a start has succeeded."""
    remedies: dict[str, str] = field(factory=dict)
    """The engine's corrections of failed starts. Those for memory are dropped when the instance's share changes."""


@define(kw_only=True)
class InstanceRecord:
    """Only its `Instance` changes a record, and only by replacing a field, so a shallow copy is a snapshot."""

    assignment: Assignment
    created_at: float
    """Times are Unix times."""
    gpu_uuids: tuple[str, ...] = ()
    """GPU indices can change over a reboot."""
    unified_memory: bool = False
    """Its GPUs use the host's RAM, so level 1 would free nothing."""
    temporary: bool = False
    """It exists only for one check, so the next poold removes it."""

    phase: Phase = Phase.UNLOADED
    wanted: bool = False
    """It should start although no request waits."""
    leaving: bool = False
    has_run: bool = False
    start_s: float | None = None
    """How long its last start took."""
    last_used: float | None = None
    epoch: int = 0
    """The number of its last start. The members of a group share it."""

    engine: EngineRecord = EngineRecord()
    sleep: SleepRecord = SleepRecord()
    adapters: AdapterRecord = AdapterRecord()
    failures: FailureRecord = FailureRecord()

    @property
    def profile(self) -> Profile:
        assignment = self.assignment
        context = self.engine.context or assignment.allocation.max_model_len
        profile = assignment.spec.profile(assignment.facts, context, self.engine.warm_up_path, self.failures.remedies)
        share = assignment.facts.share_on_gpus if assignment.allocation.gpus else 0
        return evolve(profile, gpu_bytes=round(profile.weights_bytes * share))

    @property
    def slots(self) -> int:
        spec = self.assignment.spec
        return min(spec.capacity, self.engine.slots) if self.engine.slots else spec.slots

    @property
    def is_open(self) -> bool:
        """An older poold started the engine, on a port without a key."""
        has_routes = not (self.assignment.spec.rules.is_foreign or self.assignment.follows)
        return has_routes and self.engine.process is not None and not (self.engine.socket or self.engine.key)

    @property
    def stale_adapters(self) -> list[str]:
        """The names of the adapters that the running engine does not have as its spec says."""
        wanted, given = self.assignment.spec.loras, self.adapters.given
        if not self.adapters.rank or wanted == given:
            return []
        return [name for name in given | wanted if given.get(name) != wanted.get(name)]

    def remedies_for(self, assignment: Assignment) -> dict[str, str]:
        drift = abs(assignment.allocation.fraction - self.assignment.allocation.fraction)
        remedies = self.failures.remedies
        return {flag: value for flag, value in remedies.items() if drift <= _SHARE_DRIFT or value == WITHOUT}

    def forget_process(self) -> Self:
        """Drop what held only for the engine that has ended."""
        self.engine = evolve(self.engine, process=None, socket=None, key=None, serving=False)
        self.sleep = evolve(self.sleep, holds_ram=False, paused=False, woke_from_level2=False)
        self.adapters = AdapterRecord()
        return self
