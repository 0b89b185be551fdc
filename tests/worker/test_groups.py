"""Models that span hosts beside ordinary ones: real workers and the real reconciler, on a virtual clock."""

import asyncio
import itertools
import random

import pytest
from attrs import evolve
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from poold.domain.endpoints import CHAT
from poold.domain.errors import Code, PoolError
from poold.domain.failures import EngineFailure
from poold.domain.inference import Call
from poold.domain.models.facts import ModelFacts
from poold.domain.models.level import Level
from poold.manager.scheduling.autoscaler import Scale
from poold.manager.scheduling.groups import is_whole, joined
from poold.manager.scheduling.placement import Site, Survey
from poold.manager.scheduling.plan import ModelSnapshot
from poold.manager.scheduling.reconciler import reconcile
from poold.manager.state.records import ModelRecord
from poold.models.host import HostReport
from poold.models.spec import ModelSpec
from poold.simulation.loop import VirtualLoop
from poold.sizing.sizer import ASSUMED_RESIDUE
from poold.util.units import GIB
from poold.worker.instance.driver import Slept, Started
from poold.worker.instance.lifecycle import Phase
from poold.worker.instance.record import InstanceRecord
from tests.support.simulated.virtual import SLEEP_S, WAKE_S, Engine, Ignored, VirtualHost

LONGEST_WAIT_S = 3000


class Member(Engine):
    """As in vLLM, rank 0 moves the memory of all ranks."""

    def __init__(self, host, record, pool):
        super().__init__(host, record)
        self.pool, self.member = pool, record.assignment.member

    def others(self):
        hosts = [self.pool.hosts[self.member.worker_of(rank)] for rank in range(1, len(self.member.hosts))]
        found = [host.engines.get(self.member.id_of(rank)) for rank, host in enumerate(hosts, 1)]
        return found if all(each and each.holds and each.record.epoch == self.record.epoch for each in found) else None

    async def launch(self, *callbacks):
        if self.member.rank:
            await super().launch(*callbacks)
            return Started(None, None)
        started = await super().launch(*callbacks)
        while not self.others():
            await asyncio.sleep(1)
        return started

    async def sleep(self, level):
        if self.member.rank:
            self.host.check(self.holds <= ASSUMED_RESIDUE, f"{self.name} gave up memory that it still holds")
            return Slept({}, None)
        slept, _ = await asyncio.gather(super().sleep(level), self._move_others("sleep", SLEEP_S))
        return slept

    async def wake(self, level):
        if not self.member.rank:
            await asyncio.gather(self._move_others("wake", WAKE_S), super().wake(level))

    async def _move_others(self, what, seconds):
        if not (others := self.others()):
            raise EngineFailure("A rank is gone.")
        await asyncio.gather(*(each._transition(what, seconds, each.share) for each in others))
        for each in others if what == "sleep" else ():
            each.holds = min(each.holds, ASSUMED_RESIDUE)


class Pool:
    def __init__(self, hosts, specs, loss, seed):
        self.loop, self.loss, self.random = VirtualLoop(), loss, random.Random(seed)
        self.hosts = {
            f"h{at}": VirtualHost(
                (24,), loop=self.loop, connect=lambda name: Link(self, name), sleep={"min_awake_s": 5}
            )
            for at in range(hosts)
        }
        self.dead = {}
        self.records = [ModelRecord(defined=spec, sources=(), created_at=0) for spec in specs]
        self.ids = map("i{}".format, itertools.count())
        self.any = self.hosts["h0"]
        self.manager = self.loop.create_task(self.manage())

    def sites(self):
        timeout_s = self.any.config.cluster.heartbeat_timeout_s
        return {
            name: Site(
                HostReport(
                    worker_id=name,
                    worker_url=name,
                    gpu_info=tuple(host.devices.values()),
                    instances={each.id: evolve(each, worker_id=name) for each in host.supervisor.reports().values()},
                    reserve_bytes=GIB // 2,
                )
            )
            for name, host in self.hosts.items()
            if self.loop.time() < self.dead.get(name, float("inf")) + timeout_s
        }

    def instances(self, alias, sites):
        return joined(each for site in sites.values() for each in site.report.instances.values() if each.model == alias)

    async def manage(self):
        for record in itertools.cycle(self.records):
            await asyncio.sleep(3)
            sites = self.sites()
            plan = reconcile(
                ModelSnapshot(
                    record=record,
                    instances=self.instances(record.spec.alias, sites),
                    scale=Scale(replicas=1, needed_at=0),
                    sites=sites,
                    store_id="store",
                    new_id=lambda: next(self.ids),
                    survey=lambda: Survey(ModelFacts(weights_bytes=GIB)),
                    may_improve=False,
                )
            )
            for part in (part for stop in plan.stop for part in stop.instance.parts):
                if self.arrives(part.worker_id):
                    self.hosts[part.worker_id].supervisor.instances[part.id].retire()
            for name, each in (
                ({plan.place.worker_id: plan.place.assignment} | plan.place.others).items() if plan.place else ()
            ):
                if self.arrives(name):
                    host, record = self.hosts[name], InstanceRecord(assignment=each, created_at=0, wanted=each.warm)
                    host.engines[each.id] = Member(host, record, self) if each.member else Engine(host, record)
                    host.supervisor.add(record, host.engines[each.id])

    def arrives(self, name):
        return name not in self.dead and self.random.random() >= self.loss

    def kill(self, name):
        self.dead[name], host = self.loop.time(), self.hosts[name]
        self.loop.run_until_complete(host.supervisor.close())
        for engine in host.engines.values():
            engine.holds = 0

    async def ask(self, alias, takes_s):
        """As a router would: it tries again until some instance has answered."""
        while True:
            for each in self.instances(alias, self.sites()):
                if not (each.follows or each.leaving or each.worker_id in self.dead):
                    work = self.hosts[each.worker_id].supervisor.infer(
                        each.id, Call(CHAT, b"%f" % takes_s, b"", patience_s=LONGEST_WAIT_S), Ignored()
                    )
                    task = asyncio.ensure_future(work)
                    while not task.done() and each.worker_id not in self.dead:
                        await asyncio.wait([task], timeout=10)
                    if task.done() and not task.exception():
                        return
                    break
            await asyncio.sleep(5)

    def unsettled(self):
        """The models whose members are not all at rest at one level, with the memory that goes with it."""

        def is_at_rest(part, level):
            host = self.hosts[part.worker_id]
            rests = host.supervisor.instances[part.id].phase in (Phase.ACTIVE, Phase.ASLEEP, Phase.UNLOADED)
            return (
                rests
                and part.sleep_level is level
                and bool(host.engines[part.id].holds) == (level is not Level.UNLOADED)
            )

        sites = self.sites()
        found = {each.spec.alias: self.instances(each.spec.alias, sites) for each in self.records}
        return [
            alias
            for alias, instances in found.items()
            if len(instances) != 1
            or not is_whole(only := instances[0])
            or not all(only.worker_id not in self.dead and is_at_rest(part, only.sleep_level) for part in only.parts)
        ]

    def close(self):
        for host in self.hosts.values():
            self.loop.run_until_complete(host.supervisor.close())
        self.any.close()


class Link:
    def __init__(self, pool, name):
        self.pool, self.name = pool, name

    async def call(self, operation, order):
        pool = self.pool

        async def deliver():
            await asyncio.sleep(pool.random.choice((0.001, 0.001, 0.3)))
            if not pool.arrives(self.name):
                raise PoolError(Code.WORKER_UNAVAILABLE, "The order is lost.")
            return await pool.hosts[self.name].supervisor.follow(order)

        # An order still arrives after its sender has given up on it.
        delivery = asyncio.ensure_future(deliver())
        delivery.add_done_callback(lambda done: done.cancelled() or done.exception())
        state = await asyncio.shield(delivery)
        if not pool.arrives(self.name):
            raise PoolError(Code.WORKER_UNAVAILABLE, "The reply is lost.")
        return state


MODELS = st.lists(st.tuples(st.integers(1, 3), st.sampled_from((7, 14)), st.integers(0, 1)), min_size=2, max_size=4)
STEPS = st.lists(
    st.tuples(st.sampled_from(["ask"] * 6 + ["crash", "kill"]), st.integers(0, 11), st.sampled_from((0, 0, 1, 20, 70))),
    min_size=5,
    max_size=20,
)


@pytest.mark.slow
@settings(
    phases=["generate"], max_examples=10, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(st.integers(3, 4), MODELS, STEPS, st.sampled_from((0, 0.2)), st.integers(0, 1000))
def test_no_gpu_is_overcommitted_nothing_starves_and_no_reservation_stays(hosts, models, steps, loss, seed):
    specs = [
        ModelSpec(alias=f"m{at}", fake=True, hosts=spans, memory_gib=gib, priority=priority)
        for at, (spans, gib, priority) in enumerate([(2, 14, 0), *models])
    ]
    pool = Pool(hosts, specs, loss, seed)
    try:
        requests = []
        for action, which, then_s in steps:
            living = [name for name in pool.hosts if name not in pool.dead]
            host = pool.hosts[living[which % len(living)]]
            if action == "ask":
                requests.append(pool.loop.create_task(pool.ask(specs[which % len(specs)].alias, 1 + which)))
            elif action == "kill" and len(living) > max(spec.hosts for spec in specs):
                pool.kill(living[which % len(living)])
            elif engines := [each for each in host.engines.values() if each.holds]:
                engines[which % len(engines)].crash()
            pool.any.advance(then_s)
        requests += [pool.loop.create_task(pool.ask(spec.alias, 1)) for spec in specs]
        _, starved = pool.loop.run_until_complete(asyncio.wait(requests, timeout=LONGEST_WAIT_S))
        assert not starved
        assert not any(each.exception() for each in requests)

        pool.loss = 0
        for _ in range(100):
            pool.any.advance(3)
            if not (unsettled := pool.any.do(pool.unsettled)):
                break
        assert not unsettled
        assert not pool.manager.done()
        # Transitions may overlap a start that measures, since a member's engine can end at any time.
        assert [each for host in pool.hosts.values() for each in host.violations if "overlaps" not in each] == []
    finally:
        pool.close()
