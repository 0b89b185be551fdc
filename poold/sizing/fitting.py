"""Which devices of one host a model should get. The manager and the worker both ask here."""

from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from attrs import evolve, frozen

from poold.domain.errors import Code, PoolError
from poold.domain.gpus import Device, DeviceKind, label
from poold.domain.models.allocation import Allocation
from poold.domain.models.facts import ModelFacts
from poold.models.host import HostReport
from poold.models.instance import InstanceReport, Status
from poold.models.spec import ModelSpec
from poold.sizing.sizer import ASSUMED_RESIDUE, Sizer, Squeeze, device_counts, needs_device
from poold.util.units import gib, plural


@frozen
class DeviceSpace:
    """One device, and the memory that a new instance could get on it."""

    device: Device
    reserve: int
    tenants: tuple[InstanceReport, ...]
    room: int
    """The bytes available if every evictable tenant were evicted."""
    free: int
    """The bytes available without an eviction."""
    heat: float
    """How busy its tenants have been."""
    models: frozenset[str]
    has_exclusive: bool
    largest_share: int
    """The largest share among the tenants that are loaded and can sleep."""
    residues: int
    """The bytes that those tenants keep when all of them sleep."""

    @classmethod
    def of(cls, device: Device, instances: Iterable[InstanceReport], reserve: int) -> "DeviceSpace":
        tenants = tuple(each for each in instances if device.index in each.allocation.devices)
        room = free = device.total_bytes - reserve - device.foreign_bytes
        for tenant in tenants:
            share = device.share(tenant.allocation.fraction)
            free -= share if tenant.status is Status.STARTING else tenant.held_bytes
            if tenant.always_on and tenant.status is not Status.ERROR:
                room -= share
        loaded = [each for each in tenants if not each.always_on and (each.pid or each.status is Status.STARTING)]
        if device.single_process and any(each.always_on and each.status is not Status.ERROR for each in tenants):
            room = 0
        elif device.single_process and loaded:
            free = 0
        return cls(
            device,
            reserve,
            tenants,
            room,
            min(free, room),
            heat=round(sum(tenant.heat for tenant in tenants), 2),
            models=frozenset(tenant.model for tenant in tenants),
            has_exclusive=any(tenant.exclusive for tenant in tenants),
            largest_share=max((device.share(each.allocation.fraction) for each in loaded), default=0),
            residues=sum(map(_residue, loaded)),
        )

    def beside(self, model: str) -> "DeviceSpace":
        """The space for a further replica. It must not evict the other replicas, or it would add no capacity."""
        own = [each for each in self.tenants if each.model == model and not each.always_on]
        room = self.room - sum(self.device.share(each.allocation.fraction) for each in own)
        room = 0 if own and self.device.single_process else room
        return evolve(self, room=room, free=min(self.free, room))

    def holders_against(self, spec: ModelSpec) -> list[InstanceReport]:
        return [tenant for tenant in self.tenants if tenant.exclusive or spec.exclusive]

    def is_full_of_sleepers(self, share: int) -> bool:
        """Whether a new tenant would leave some model unable to wake until another is unloaded."""
        if self.device.single_process:
            return self.largest_share > 0
        return max(share, self.largest_share) + self.residues > self.room and self.device.kind is not DeviceKind.CPU

    def strands_a_tenant(self, share: int) -> bool:
        """Whether a new `always_on` tenant would leave an existing tenant no room to wake."""
        left = 0 if self.device.single_process else self.room - share
        return any(not each.always_on and self.device.share(each.allocation.fraction) > left for each in self.tenants)


def _residue(instance: InstanceReport) -> int:
    """A waking instance is still reported as asleep, but already holds its whole share."""
    return min(instance.held_bytes, ASSUMED_RESIDUE) if instance.asleep else ASSUMED_RESIDUE


def spaces_of(host: HostReport, without: Collection[str] = ()) -> list[DeviceSpace]:
    """The host's devices, as they will be once the leaving instances and those in `without` are gone."""
    staying = [each for each in host.instances.values() if not each.leaving and each.id not in without]
    return [DeviceSpace.of(device, staying, host.reserve_bytes) for device in host.gpu_info]


class HostSummary(NamedTuple):
    """A summary of a host whose devices are equal and not exclusively held. Each list is sorted best first."""

    device: Device
    rooms: list[int]
    frees: list[int]
    heats: list[float]

    @classmethod
    def of(cls, spaces: Sequence[DeviceSpace]) -> "HostSummary | None":
        if len(set(map(_size, spaces))) != 1 or any(space.has_exclusive for space in spaces):
            return None
        rooms, frees = (sorted(map(attrgetter(name), spaces), reverse=True) for name in ("room", "free"))
        return cls(spaces[0].device, rooms, frees, sorted(space.heat for space in spaces))


class Crowding(NamedTuple):
    """How bad a device is for a model. Less is better, and earlier fields weigh more."""

    strands: bool = False
    has_replica: bool = False
    must_evict: bool = False
    must_unload: bool = False
    heat: float = 0
    tenants: int = 0
    taken: int = 0
    utilization: int = 0

    @classmethod
    def of(cls, space: DeviceSpace, spec: ModelSpec, share: int) -> "Crowding":
        must_evict = space.free < share
        return cls(
            spec.always_on and space.strands_a_tenant(share),
            spec.alias in space.models,
            must_evict,
            must_evict and space.is_full_of_sleepers(share),
            space.heat if must_evict else 0,
            len(space.tenants),
            -space.free,
            space.device.utilization,
        )

    def lost_to(self, winner: "Crowding") -> str:
        reasons = (
            (self.strands > winner.strands, "an always_on model here would leave another no room"),
            (self.has_replica > winner.has_replica, "already holds a replica"),
            (self.must_evict > winner.must_evict, "another model would have to sleep first"),
            (self.must_unload > winner.must_unload, "has no room for another sleeper"),
            (self.heat > winner.heat, "its models are busier"),
            (self.tenants > winner.tenants, "holds more instances"),
            (self.taken > winner.taken, "has less free memory"),
            (self.utilization > winner.utilization, "is more heavily used"),
        )
        return next((reason for applies, reason in reasons if applies), "is as good, but comes later")


class Fit(NamedTuple):
    """The best devices of one host. The allocation is computed on demand, since only the winning host needs it."""

    spec: ModelSpec
    devices: tuple[int, ...] = ()
    room: int = 0
    crowding: Crowding = Crowding()
    sizer: Sizer | None = None

    @property
    def squeeze(self) -> Squeeze:
        return self.sizer.squeeze if self.sizer else Squeeze.NOTHING

    @property
    def allocation(self) -> Allocation:
        if self.sizer is None:
            return Allocation(max_model_len=self.spec.max_model_len)
        return self.sizer.allocate(self.devices, self.room)

    def verdict(self, space: DeviceSpace, spec: ModelSpec) -> str:
        """Why a device of the same host was or was not chosen."""
        if space.device.index in self.devices:
            return "chosen"
        if self.sizer is None or spec.gpu_id:
            return "is not in gpu_id" if spec.gpu_id else "is not needed"
        if holders := space.holders_against(spec):
            return _held(space, holders)
        sizer = Sizer(spec, self.sizer.facts, space.device, self.sizer.count, self.squeeze)
        if not sizer.fits(space.room):
            return f"has room for {gib(max(space.room, 0))}, and {gib(sizer.least_room)} are needed"
        return Crowding.of(space, spec, sizer.share(space.room)).lost_to(self.crowding)


class Fitter:
    """Fits one model to any number of hosts, sizing it only once for each kind of device."""

    def __init__(self, spec: ModelSpec, facts: ModelFacts) -> None:
        self.spec = spec
        self.facts = facts
        self._sizers: dict[tuple[int, DeviceKind, int], list[Sizer]] = {}

    def fit(self, spaces: Sequence[DeviceSpace], host: str) -> Fit:
        """The best devices among `spaces`. Raises `PoolError` with the reason where there are none."""
        spec = self.spec
        if not needs_device(spec, self.facts):
            return Fit(spec)
        if spec.gpu_id:
            spaces = _pinned(spec, spaces, host)
        open_spaces = [space for space in spaces if not (space.tenants if spec.exclusive else space.has_exclusive)]
        if found := self._search(open_spaces):
            return found
        if len(open_spaces) < len(spaces) and (spec.gpu_id or self._search(emptied(spaces))):
            taken = [_held(space, holders) for space in spaces if (holders := space.holders_against(spec))]
            message = f"{spec.alias!r} cannot share a GPU on {host}: {'; '.join(taken)}."
            raise PoolError(Code.GPU_CONFLICT, f"{message} Stop that model, or choose other GPUs.", param="gpu_id")
        raise _insufficient(spec, self.facts, spaces, host)

    def at_best(self, outline: HostSummary) -> Fit | None:
        """A quick bound: a result at least as good as that of `fit`. None means that no bound is known."""
        spec, (device, rooms, frees, heats) = self.spec, outline
        if spec.gpu_id or spec.exclusive or not needs_device(spec, self.facts):
            return None
        for sizer in self._ways(device, len(rooms)):
            if sizer.count <= len(rooms) and sizer.fits(rooms[sizer.count - 1]):
                share = sizer.share(sizer.least_room)
                to_clear = len([free for free in frees[: sizer.count] if free < share])
                heat = heats[to_clear - 1] if to_clear else 0
                crowding = Crowding(must_evict=to_clear > 0, heat=heat, taken=-frees[0])
                return Fit(spec, tuple(range(sizer.count)), 0, crowding, sizer)
        return None

    def _search(self, spaces: Sequence[DeviceSpace]) -> Fit | None:
        # The engine takes one fraction for all its GPUs, so only equal ones are grouped, unless they are pinned.
        by_size = sorted(spaces, key=_size)
        groups = [by_size] if self.spec.gpu_id and spaces else [list(equal) for _, equal in groupby(by_size, _size)]
        rooms = [_rooms(group) for group in groups]
        for sizers in zip(*(self._ways(group[0].device, len(spaces)) for group in groups), strict=True):
            if fits := [found for found in map(_best_of, sizers, groups, rooms) if found]:
                return min(fits, key=attrgetter("crowding"))
        return None

    def _ways(self, device: Device, available: int) -> list[Sizer]:
        """The ways to size the model, in the order in which they are tried."""
        key = device.total_bytes, device.kind, available
        if key not in self._sizers:
            counts = list(device_counts(self.spec, self.facts, available, on_cpu=device.kind is DeviceKind.CPU))
            self._sizers[key] = [
                Sizer(self.spec, self.facts, device, count, squeeze) for squeeze in Squeeze for count in counts
            ]
        return self._sizers[key]


def fit(spec: ModelSpec, facts: ModelFacts, spaces: Sequence[DeviceSpace], host: str) -> Fit:
    return Fitter(spec, facts).fit(spaces, host)


def emptied(spaces: Sequence[DeviceSpace]) -> list[DeviceSpace]:
    return [DeviceSpace.of(space.device, (), space.reserve) for space in spaces]


def _pinned(spec: ModelSpec, spaces: Sequence[DeviceSpace], host: str) -> list[DeviceSpace]:
    assert spec.gpu_id
    present = {space.device.index: space for space in spaces if space.device.kind is not DeviceKind.CPU}
    if absent := [index for index in spec.gpu_id if index not in present]:
        message = f"gpu_id names {label(absent)}, but {host} has {label(present)}."
        raise PoolError(Code.INVALID_REQUEST, message, param="gpu_id")
    if len(spec.gpu_id) * spec.hosts % (ranks := (spec.tensor_parallel_size or 1) * spec.tensor_groups):
        named = plural(len(spec.gpu_id), "GPU")
        message = f"gpu_id names {named}, and the parallel sizes in args need a multiple of {ranks}."
        raise PoolError(Code.INVALID_REQUEST, message, param="gpu_id")
    return [present[index] for index in spec.gpu_id]


_size = attrgetter("device.total_bytes")


def _rooms(group: Sequence[DeviceSpace]) -> list[int]:
    """Each device's room, scaled to the size of the smallest device."""
    smallest = group[0].device.total_bytes
    return [space.room * smallest // (space.device.total_bytes or 1) for space in group]


def _best_of(sizer: Sizer, group: Sequence[DeviceSpace], rooms: Sequence[int]) -> Fit | None:
    if not sizer.fits(max(rooms)):
        return None
    spec, least_room = sizer.spec, sizer.least_room
    ranked = [
        (Crowding.of(space, spec, sizer.share(space.room)), place)
        for place, space in enumerate(group)
        if rooms[place] >= least_room
    ]
    if len(ranked) < sizer.count:
        return None
    crowdings, places = zip(*sorted(ranked)[: sizer.count], strict=True)
    devices = tuple(sorted([group[place].device.index for place in places]))
    return Fit(spec, devices, min([rooms[place] for place in places]), crowdings[-1], sizer)


def _held(space: DeviceSpace, holders: Sequence[InstanceReport]) -> str:
    names = ", ".join(f"{each.model!r}{' (exclusive)' if each.exclusive else ''}" for each in holders)
    return f"{label([space.device.index])} is held by {names}"


def _insufficient(spec: ModelSpec, facts: ModelFacts, spaces: Sequence[DeviceSpace], host: str) -> PoolError:
    on_cpu = any(space.device.kind is DeviceKind.CPU for space in spaces)
    count = max(device_counts(spec, facts, len(spaces), on_cpu=on_cpu))
    if count > len(spaces):
        message = f"{spec.alias!r} needs {plural(count, 'GPU')}, and {host} has {len(spaces)} available."
        return PoolError(Code.RESOURCE_INSUFFICIENT, message)
    best = sorted(spaces, key=lambda space: -space.room)[:count]
    space = best[-1]
    sizer = Sizer(spec, facts, space.device, count, Squeeze.ROOM_FOR_SLEEPERS)
    needs = f"{spec.alias!r} needs {gib(sizer.least)}{f' on each of {count} GPUs' if count > 1 else ''}"
    if sizer.given and sizer.given < sizer.least:
        fix = "Raise gpu_memory_utilization or memory_gib, or leave both out"
        message = f"{needs} for its weights alone, and its spec makes {gib(sizer.given)} available. {fix}."
        return PoolError(Code.RESOURCE_INSUFFICIENT, message)
    pinned = [tenant.model for tenant in space.tenants if tenant.always_on]
    return too_little_room(needs, space.room, space.device, pinned, host)


def too_little_room(needs: str, room: int, device: Device, always_on: Sequence[str], host: str) -> PoolError:
    causes = [f"always_on {name!r} stays awake" for name in always_on]
    if device.foreign_bytes:
        causes.append(f"other programs use {gib(device.foreign_bytes)}")
    where = f"{label([device.index])} of {host} ({', '.join([f'{gib(device.total_bytes)} in all', *causes])})"
    return PoolError(
        Code.RESOURCE_INSUFFICIENT,
        f"{needs}, and {gib(max(room, 0))} is available on {where}. "
        "Free some memory, give the model less, or use a smaller or quantized one.",
    )
