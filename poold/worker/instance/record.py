"""What a worker stores about an instance, so that the next poold can adopt it."""

from attrs import define, field, frozen

from poold.domain.errors import Code
from poold.domain.failures import WITHOUT, Remedy, Retry
from poold.domain.models.instance import Assignment, Level
from poold.domain.models.profile import Profile
from poold.engines.control import Probe
from poold.engines.registry import FORMAT_1_CONTEXT_REMEDY
from poold.launchers.base import Handle
from poold.net.address import LOOPBACK, Address
from poold.worker.instance.driver import Slept, Started
from poold.worker.instance.lifecycle import Phase

# A share follows other programs' use, so it varies a little from one start to the next.
_SHARE_DRIFT = 0.02


@frozen(kw_only=True)
class LastFailure:
    message: str
    code: Code
    retry: Retry
    excerpt: str | None = None
    at: float = 0


@define(kw_only=True)
class InstanceRecord:
    """Only its `Instance` changes a record. Times are Unix times."""

    assignment: Assignment
    created_at: float
    gpu_uuids: tuple[str, ...] = ()
    """GPU indices can change over a reboot."""
    unified_memory: bool = False
    """Its GPUs use the host's RAM, so level 1 would free nothing."""
    temporary: bool = False
    """It exists only for one check, so the next poold removes it."""

    phase: Phase = Phase.UNLOADED
    depth: Level = Level.SLEEP_1
    """The level that the engine is going to, sleeping at or waking from."""
    wanted: bool = False
    """It should start although no request waits."""
    leaving: bool = False
    has_run: bool = False
    start_s: float | None = None
    """How long its last start took."""
    last_used: float | None = None

    process: Handle | None = None
    serving: bool = False
    """The process has finished starting."""
    port: int | None = None
    socket: str | None = None
    """The Unix socket on which the engine listens, in place of a port."""
    engine_version: str | None = None
    slots_at_start: int | None = None
    engine_slots: int | None = None
    context: int | None = None
    """As the engine gave it at its last start."""
    probe: Probe | None = None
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

    epoch: int = 0
    """The number of its last start. The members of a group share it."""

    adapter_rank: int = 0
    """The highest rank that this process can load. With 0, its adapters cannot change."""
    adapters: dict[str, str] = field(factory=dict)
    """The adapters that it has been given."""
    adapter_errors: dict[str, str] = field(factory=dict)
    """Why it has refused some of them."""
    past_adapters: tuple[str, ...] = ()
    """Each that it has ever had, as NAME=SOURCE."""

    crashes: int = 0
    trouble: LastFailure | None = None
    engine_fits_context: bool = False
    """Format 1 may store one remedy as this flag. Reading a record moves it into `remedies`."""
    remedies: dict[str, str] = field(factory=dict)
    """The engine's corrections of failed starts. Those for memory are dropped when the instance's share changes."""
    level1_failed: bool = False
    level2_failed: bool = False

    def __attrs_post_init__(self) -> None:
        if self.engine_fits_context:
            self.engine_fits_context = False
            self.add_remedy(FORMAT_1_CONTEXT_REMEDY)

    @property
    def address(self) -> Address:
        if self.socket:
            return Address(socket=self.socket)
        assert self.port
        return Address(LOOPBACK, self.port)

    @property
    def warm_up_path(self) -> str | None:
        return (self.probe.warm_up_path or self.probe.path) if self.probe else None

    @property
    def profile(self) -> Profile:
        assignment = self.assignment
        context = self.context or assignment.allocation.max_model_len
        return assignment.spec.profile(assignment.facts, context, self.warm_up_path, self.remedies)

    @property
    def lacks_probe(self) -> bool:
        return self.probe is not None and self.probe.provisional

    @property
    def slots(self) -> int:
        spec = self.assignment.spec
        return min(spec.capacity, self.engine_slots) if self.engine_slots else spec.slots

    @property
    def stale_adapters(self) -> list[str]:
        """The names of the adapters that the running engine does not have as its spec says."""
        wanted = self.assignment.spec.loras
        if not self.adapter_rank or wanted == self.adapters:
            return []
        return [name for name in self.adapters | wanted if self.adapters.get(name) != wanted.get(name)]

    def remedies_for(self, assignment: Assignment) -> dict[str, str]:
        drift = abs(assignment.allocation.fraction - self.assignment.allocation.fraction)
        return {flag: value for flag, value in self.remedies.items() if drift <= _SHARE_DRIFT or value == WITHOUT}

    def add_remedy(self, remedy: Remedy) -> None:
        self.remedies = self.remedies | dict([remedy])

    def set_prepared(self, assignment: Assignment) -> None:
        self.remedies, self.assignment = self.remedies_for(assignment), assignment

    def set_spawned(self, handle: Handle, address: Address) -> None:
        self.process, self.port, self.socket = handle, None if address.socket else address.port, address.socket
        self.slots_at_start = self.assignment.spec.rules.slots_at_start(self.assignment.spec)

    def set_started(self, started: Started) -> None:
        self.serving, self.engine_version, self.probe = True, started.version, started.probe
        self.context, self.adapter_rank = started.context, started.adapter_rank
        self.engine_slots = started.slots

    def set_adapter(self, name: str, source: str | None, error: str | None) -> None:
        if before := self.adapters.pop(name, None):
            self.past_adapters = tuple({*self.past_adapters, f"{name}={before}"})
        self.adapter_errors.pop(name, None)
        if source:
            self.adapters[name] = source
        if error:
            self.adapter_errors[name] = self.assignment.spec.hide_secrets(
                f"The adapter {name!r} failed to load. {error}"
            )

    def set_slept(self, slept: Slept) -> None:
        self.residue = {str(index): size for index, size in slept.residue.items()}
        self.resident_bytes = slept.resident_bytes or self.resident_bytes
        if self.depth is Level.SLEEP_2 and self.assignment.spec.rules.pins_exactly(self.engine_version):
            self.holds_ram = False

    def set_exited(self) -> None:
        self.process, self.socket, self.serving, self.holds_ram = None, None, False, False
        self.paused = self.woke_from_level2 = False
        self.adapter_rank, self.adapter_errors, self.past_adapters = 0, {}, ()
