"""What a worker keeps on disk about an instance, so that the next poold can carry on with it."""

from attrs import define, field, frozen

from poold.domain.errors import Code
from poold.domain.instance import Assignment, Level
from poold.engines.base import Probe, Retry
from poold.worker.lifecycle import Phase


@frozen
class ProcessId:
    """A pid alone proves nothing, as the kernel reuses them."""

    pid: int
    started: int
    """In clock ticks since boot."""
    boot_id: str


@frozen(kw_only=True)
class Trouble:
    message: str
    code: Code
    retry: Retry
    excerpt: str | None = None
    at: float = 0


@define(kw_only=True)
class Record:
    """Times are Unix times."""

    assignment: Assignment
    created_at: float
    gpu_uuids: tuple[str, ...] = ()
    """GPU indices can change over a reboot."""

    phase: Phase = Phase.UNLOADED
    depth: Level = Level.SLEEP_1
    """The level that it is falling to, sleeping at or waking from."""
    wanted: bool = False
    """It should start although no request waits."""
    leaving: bool = False
    has_run: bool = False
    last_used: float | None = None

    process: ProcessId | None = None
    serving: bool = False
    """The process has finished starting."""
    port: int | None = None
    engine_version: str | None = None
    probe: Probe | None = None
    residue: dict[str, int] = field(factory=dict)
    """As measured, by device."""
    awake_use: dict[str, int] = field(factory=dict)
    """What it held when it last began to fall asleep, by device."""
    holds_ram: bool = False
    resident_bytes: int | None = None
    """Its host RAM, as measured after its last sleep at level 1."""

    crashes: int = 0
    trouble: Trouble | None = None
    engine_fits_context: bool = False
    """The estimated context was too long, so the engine is left to find one."""
    remedies: dict[str, str] = field(factory=dict)
    """Flags that failed starts asked for. They hold for as long as its share is much the same."""
    level1_failed: bool = False
    level2_failed: bool = False
