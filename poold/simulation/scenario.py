"""What is simulated: the requests, the models, the machines and the time that each step takes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attrs import evolve, field, frozen

from poold.config.schema import Config
from poold.domain.checks import is_name
from poold.domain.errors import invalid
from poold.domain.gpus import Device, DeviceKind
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.domain.models.level import Level
from poold.models.host import HostReport
from poold.models.spec import ModelSpec
from poold.sizing.fitting import fit, spaces_of
from poold.util.units import GIB

SLEEP_RAM_GIB_PER_GPU = 125
"""Half of what a usual host of 8 GPUs with 80 GiB has, which is what a daemon would take."""


class Arrival(NamedTuple):
    at: float
    """Seconds since the trace began."""
    model: str
    takes_s: float | None = None
    """Its time in the engine, where the trace says."""
    key: str = ""


@frozen(kw_only=True)
class Timings:
    """In seconds."""

    request_s: float = 5
    start_s: float = 47
    sleep_s: float = 3
    wake1_s: float = 1
    wake2_s: float = 3
    stop_s: float = 0
    # Only a model of known size has the rest.
    read_s: float = 0
    """The part of a start, and of a wake from level 2, for which it has its host's disk to itself."""
    copy_s: float = 0
    """The part of a sleep that level 2 saves."""
    pin_s: float = 0
    """What an engine's first sleep at level 1 takes in addition."""


@frozen(kw_only=True)
class Scenario:
    arrivals: Sequence[Arrival] = field(repr=False)
    """In order of time."""
    models: dict[str, ModelSpec]
    """By their names in the trace."""
    config: Config = field(factory=Config)
    timings: Timings = Timings()
    gpu_gib: float = 80
    gpus_per_host: int = 8
    prefetches: bool = True
    """A sleeper that waits for its GPU reads its weights meanwhile. Measured times of wakes include that already."""
    facts: dict[str, ModelFacts] = field(factory=dict)
    measured: dict[str, Timings] = field(factory=dict)
    """Both by alias, for the models of which they are known."""
    # Only the replay of a real pool has the rest.
    hosts: Sequence[HostReport] = ()
    first_levels: dict[str, Level] = field(factory=dict)
    """How each model's first request found it."""

    @property
    def gpus(self) -> int:
        return sum(len(each.gpu_info) for each in self.hosts)

    @property
    def sleep_ram_gib(self) -> float:
        """On each host."""
        given, gpus = self.config.worker.sleep_ram_gib, max((len(each.gpu_info) for each in self.hosts), default=0)
        return SLEEP_RAM_GIB_PER_GPU * (gpus or self.gpus_per_host) if given is None else given

    def like_hosts(self, gpus: int) -> list[HostReport]:
        size, reserve = int(self.gpu_gib * GIB), int(self.config.worker.reserve_gib * GIB)
        devices = [Device(index=at, kind=DeviceKind.SIMULATED, total_bytes=size) for at in range(self.gpus_per_host)]
        return [
            HostReport(worker_id=f"host-{number}", gpu_info=tuple(devices[: gpus - first]), reserve_bytes=reserve)
            for number, first in enumerate(range(0, gpus, self.gpus_per_host), 1)
        ]

    def facts_of(self, alias: str) -> ModelFacts:
        return self.facts.get(alias) or ModelFacts()

    def allocation_of(self, spec: ModelSpec) -> Allocation:
        """What it gets on an empty host. Raises `PoolError` if it does not fit there."""
        [host] = self.like_hosts(self.gpus_per_host)
        return fit(spec, self.facts_of(spec.alias), spaces_of(host), "a simulated host").allocation

    def timings_of(self, alias: str) -> Timings:
        return self.measured.get(alias, self.timings)

    def takes_s(self, arrival: Arrival) -> float:
        return self.timings.request_s if arrival.takes_s is None else arrival.takes_s


def past_splits(arrivals: Sequence[Arrival], config: Config) -> list[Arrival]:
    """Each request for a split goes to one of its models, and to the same one in every run."""
    return [
        each._replace(model=split.choose(str(place))) if (split := config.splits.get(each.model)) else each
        for place, each in enumerate(arrivals)
    ]


def models_for(
    names: Iterable[str], config: Config, share: float, max_replicas: int | None = None
) -> dict[str, ModelSpec]:
    """The config's models, and one of the given size for each other name."""
    models = {alias: _unpinned(spec, share) for alias, spec in config.models.items()}
    further = {name: spec for spec in models.values() for name in (*spec.loras, *spec.aliases)}
    for name in names:
        if name not in models:
            alias = name if is_name(name) else f"unnamed+{len(models)}"
            made = ModelSpec(alias=alias, fake=True, gpu_memory_utilization=share, max_replicas=max_replicas)
            models[name] = further.get(name, made)
    return models


def _unpinned(spec: ModelSpec, share: float) -> ModelSpec:
    """Simulated hosts are all alike, and have no files to size a model from."""
    if spec.hosts > 1:
        raise invalid(f"{spec.alias!r} spans hosts, which the simulator cannot do. Leave it out of the config.")
    spec = evolve(spec, worker_id=None, labels={}, runtime=None)
    if spec.rules.is_remote:
        return spec
    ranks = max(len(spec.gpu_id) // spec.tensor_groups, 1) if spec.gpu_id else spec.tensor_parallel_size
    return evolve(
        spec,
        gpu_id=None,
        tensor_parallel_size=ranks,
        gpu_memory_utilization=spec.gpu_memory_utilization or (None if spec.memory_gib else share),
    )
