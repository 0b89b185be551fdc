"""A pool made of values alone, on which the manager's decisions are played out."""

import itertools
import math

from attrs import evolve
from hypothesis import strategies as st

from poold.domain.gpus import Device
from poold.domain.models.allocation import Allocation
from poold.domain.models.level import Level
from poold.manager.scheduling.autoscaler import Scale
from poold.manager.scheduling.placement import Site, Survey
from poold.manager.scheduling.plan import ModelSnapshot
from poold.manager.scheduling.reconciler import reconcile
from poold.manager.state.records import API, ModelRecord
from poold.models.host import HostReport
from poold.models.instance import InstanceReport, Status
from poold.models.spec import ModelSpec
from poold.util.units import GIB

STORE = "store"

gpu_sizes = st.lists(st.sampled_from([16, 24, 80]), min_size=1, max_size=3)
racks = st.sampled_from([{}, {}, {"rack": "a"}, {"rack": "b"}])


def spec(alias="m", **fields):
    return ModelSpec(alias=alias, model_name=f"org/{alias}", **{"memory_gib": 10} | fields)


@st.composite
def specs(draw, alias):
    least = draw(st.integers(0, 3))
    return spec(
        alias,
        memory_gib=draw(st.sampled_from([4, 10, 20, 60])),
        tensor_parallel_size=draw(st.sampled_from([None, None, 2])),
        exclusive=draw(st.sampled_from([False, False, False, True])),
        always_on=draw(st.sampled_from([False, False, False, True])),
        labels=draw(racks),
        min_replicas=least,
        max_replicas=max(least + draw(st.integers(0, 1)), 1),
    )


class Tabletop:
    """Orders take effect at once, but a new instance is STARTING until `finish_starts`."""

    def __init__(self, **hosts):
        self.hosts = {}
        self.records = {}
        self.instances = {}
        self.draining = set()
        self.lost = set()
        self.now = math.inf
        self.may_place = True
        self.no_spares_on = set()
        self._numbers = itertools.count(1)
        for name, sizes in hosts.items():
            self.join(name, sizes)

    def join(self, name, sizes, utilization=0, **fields):
        gpus = (Device(index=at, total_bytes=size * GIB, utilization=utilization) for at, size in enumerate(sizes))
        self.hosts[name] = HostReport(worker_id=name, gpu_info=tuple(gpus), **{"engines": ("vllm",)} | fields)

    def define(self, defined, **fields):
        self.records[defined.alias] = ModelRecord(defined=defined, sources=(API,), created_at=0, **fields)

    def restart(self, alias):
        self.records[alias] = evolve(self.records[alias], generation=self.records[alias].generation + 1)

    def put(self, defined, host, gpu=0, level=Level.ACTIVE, **fields):
        """An instance that is there already."""
        number, device = next(self._numbers), self.hosts[host].gpu_info[gpu]
        share = int(defined.memory_gib * GIB)
        instance = InstanceReport(
            id=f"i{number}",
            model=defined.alias,
            worker_id=host,
            status=Status.RUNNING,
            sleep_level=level,
            pid=None if level is Level.UNLOADED else number,
            allocation=Allocation(devices=(gpu,), fraction=share / device.total_bytes),
            held_bytes={Level.ACTIVE: share, Level.UNLOADED: 0}.get(level, GIB),
            owner=STORE,
            launch_hash=defined.launch_hash(),
            spec_hash=defined.spec_hash(),
            created_at=number,
        )
        self.instances[instance.id] = evolve(instance, **fields)
        return self.instances[instance.id]

    def of(self, alias):
        return [each for each in self.instances.values() if each.model == alias and each.worker_id not in self.lost]

    def where(self, alias="m"):
        return sorted(each.worker_id for each in self.of(alias))

    def sites(self):
        def site(name, host):
            held = {key: each for key, each in self.instances.items() if each.worker_id == name}
            if name in self.lost:
                return Site(host, closed="is INACTIVE")
            return Site(evolve(host, instances=held), draining=name in self.draining)

        return {name: site(name, host) for name, host in self.hosts.items()}

    def plan(self, alias="m", *, survey=Survey(), **scale):  # noqa: B008
        record = self.records.get(alias)
        situation = ModelSnapshot(
            record=record,
            instances=self.of(alias),
            scale=Scale(**{"replicas": record.spec.min_replicas if record else 0, "needed_at": 0} | scale),
            sites=self.sites(),
            store_id=STORE,
            new_id=lambda: f"i{next(self._numbers)}",
            survey=lambda: survey,
            replaced={each.replaces for each in self.instances.values()},
            replicas_needed=lambda name: self.records[name].spec.min_replicas if name in self.records else 1,
            now=self.now,
            may_place=self.may_place,
            no_spares_on=self.no_spares_on,
        )
        return reconcile(situation)

    def step(self, alias="m"):
        """Carry out one plan, and say whether there was anything in it."""
        plan = self.plan(alias)
        for instance, assignment in plan.update:
            changed = {"spec_hash": assignment.spec.spec_hash(), "always_on": assignment.spec.always_on}
            self.instances[instance.id] = evolve(instance, spare=assignment.spare, **changed)
        for stop in plan.stop:
            del self.instances[stop.instance.id]
        if place := plan.place:
            new = InstanceReport.expected(place.assignment, place.worker_id)
            self.instances[new.id] = evolve(new, created_at=next(self._numbers))
        return bool(plan.update or plan.stop or plan.place)

    def finish_starts(self):
        starting = [each for each in self.instances.values() if each.status is Status.STARTING]
        for each in starting:
            held = self.hosts[each.worker_id].gpu_info[each.allocation.devices[0]].share(each.allocation.fraction)
            self.instances[each.id] = evolve(
                each, status=Status.RUNNING, sleep_level=Level.ACTIVE, pid=1, held_bytes=held
            )
        return bool(starting)

    def settle(self, watch=lambda: None):
        for _ in range(100):
            acted = False
            for alias in sorted({*self.records, *(each.model for each in self.instances.values())}):
                acted |= self.step(alias)
                watch()
            if not acted and not self.finish_starts():
                return
        raise AssertionError(f"it never settles: {self.instances}")


@st.composite
def tabletops(draw):
    pool = Tabletop()
    for number in range(draw(st.integers(1, 4))):
        pool.join(f"w{number}", draw(gpu_sizes), labels=draw(racks))
    for alias in "abcd"[: draw(st.integers(1, 4))]:
        pool.define(draw(specs(alias)))
    return pool
