"""Every kind of failure in turn, under load. CHAOS_SEED chooses their order, their victims and their moments."""

import asyncio
import os
import random
import signal
import time

import pytest

from tests.support.cluster import (
    Edits,
    Load,
    held_on,
    leader_among,
    named,
    power_off,
    quick,
    signal_engine,
    workers_when,
)
from tests.support.etcd import EtcdCluster
from tests.support.waiting import until

REPLICAS = 2
TAKEOVER_S = 15


class Chaos:
    def __init__(self, dice, etcd, managers, routers, workers, load):
        self.dice, self.etcd, self.load = dice, etcd, load
        self.managers, self.routers, self.workers = managers, routers, workers
        self.router = routers[0]
        self.edits = Edits()

    async def kill_an_engine(self):
        instance = await self._busy_instance()
        signal_engine(instance, signal.SIGKILL)
        await self.router.model_when("m", lambda model: instance["pid"] not in [e["pid"] for e in model["instances"]])

    async def kill_a_worker(self):
        worker = named(self.workers, (await self._busy_instance())["worker_id"])
        await power_off(worker)
        await self._replaced(worker)
        await worker.start()

    async def freeze_a_worker(self):
        worker = named(self.workers, (await self._busy_instance())["worker_id"])
        worker.process.send_signal(signal.SIGSTOP)
        await self._replaced(worker)
        worker.process.send_signal(signal.SIGCONT)

    async def kill_the_leader(self):
        leader = await leader_among(self.managers)
        killed_at = time.monotonic()
        await leader.exit(signal.SIGKILL)
        await until(lambda: self.edits.add(self.router), every=0.1)
        took_s = time.monotonic() - killed_at
        print(f"a new leader stored a change after {took_s:.1f} s")
        assert took_s < TAKEOVER_S
        await leader.start()

    async def kill_an_etcd_member(self):
        await self.etcd.kill(self.dice.choice([await self.etcd.leader(), *self.etcd.members]))
        await until(lambda: self.edits.add(self.router), every=0.1)
        await self.load.carries_on()
        await self.etcd.start()

    async def stop_all_of_etcd(self):
        await self.etcd.stop()

        async def leaderless():
            return (await self.router.get("/admin/models")).status == 503

        await until(leaderless, every=0.1)
        assert not await self.edits.add(self.router)
        # Failover needs no manager.
        instances = [each for worker in self.workers for each in await held_on(worker)]
        signal_engine(self.dice.choice(instances), signal.SIGKILL)
        await self.load.carries_on()
        await self.etcd.start()

    async def keep_editing(self, dice):
        while True:
            router = dice.choice(self.routers)
            if self.edits.present and dice.random() < 0.3:
                await self.edits.remove(router, dice.choice(sorted(self.edits.present)))
            else:
                await self.edits.add(router)
            await asyncio.sleep(0.2)

    async def settled(self):
        """The manager and the workers agree on the replicas that were asked for, each on a host of its own."""

        async def agreed():
            model = await self.router.running("m", REPLICAS)
            held = [each for worker in self.workers for each in await held_on(worker)]
            told = sorted((each["id"], each["pid"], each["status"]) for each in model["instances"])
            return told == sorted((each["id"], each["pid"], each["status"]) for each in held) and held

        await workers_when(self.router, **{worker.name: "ACTIVE" for worker in self.workers})
        assert len({each["worker_id"] for each in await until(agreed)}) == REPLICAS
        await self.load.carries_on()

    async def _busy_instance(self):
        async def busy():
            return [each for worker in self.workers for each in await held_on(worker) if each["inflight_requests"]]

        return self.dice.choice(await until(busy))

    async def _replaced(self, worker):
        await workers_when(self.router, **{worker.name: "INACTIVE"})
        await self.router.running("m", REPLICAS)
        await self.load.carries_on()


@pytest.mark.timeout(400)
async def test_chaos(nodes, tmp_path):
    seed = int(os.environ.get("CHAOS_SEED", "1"))
    dice = random.Random(seed)
    async with EtcdCluster(tmp_path) as etcd:
        managers = [nodes.make(f"m{n}", role="manager", manager={"etcd": etcd.endpoints}) for n in (1, 2, 3)]
        routers = [nodes.make(f"r{n}", role="router") for n in (1, 2)]
        workers = [nodes.make(f"w{n}", role="worker") for n in (1, 2, 3)]
        for node in nodes.all:
            node.write_config(**quick(cluster={"managers": [each.url("manager") for each in dice.sample(managers, 3)]}))
        await asyncio.gather(*(node.start() for node in nodes.all))
        await workers_when(routers[0], w1="ACTIVE", w2="ACTIVE", w3="ACTIVE")
        await routers[0].register("m", min_replicas=REPLICAS)

        async with Load(routers, "m", clients=8, seed=seed) as load:
            chaos = Chaos(dice, etcd, managers, routers, workers, load)
            editing = asyncio.create_task(chaos.keep_editing(random.Random(seed)))
            faults = [
                chaos.kill_an_engine,
                chaos.kill_a_worker,
                chaos.kill_the_leader,
                chaos.kill_an_etcd_member,
                chaos.freeze_a_worker,
                chaos.stop_all_of_etcd,
            ]
            try:
                for fault in dice.sample(faults, len(faults)):
                    await asyncio.sleep(dice.random() / 2)
                    print(f"{time.strftime('%T')} seed {seed}: {fault.__name__}")
                    await fault()
                    await chaos.settled()
            finally:
                if not editing.cancel():
                    editing.result()

        # Only a new term reads what the store really holds.
        await (await leader_among(managers)).exit(signal.SIGTERM)
        assert chaos.edits.present and chaos.edits.absent
        for router in routers:
            await chaos.edits.check(router)
        print(f"{load.finished} streams, {len(chaos.edits.present) + 2 * len(chaos.edits.absent)} acknowledged changes")
