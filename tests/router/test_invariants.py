"""Random requests, batches, failures, crashes, route changes and hang-ups against the real pipeline and workers."""

import asyncio
import logging
import random
from collections import Counter
from contextlib import closing

import pytest

from poold.domain.access import KeySpec
from poold.domain.errors import Code, PoolError
from tests.support.simulated.virtual_pool import ANYONE, VirtualPool, words

KEYS = [ANYONE, KeySpec(name="listed", priority=1, models=("m", "lone")), KeySpec(name="limited", rpm=20, tpm=300)]
STEPS = 120


class Story:
    def __init__(self, pool, dice):
        self.pool, self.dice, self.left = pool, dice, set()
        pool.add("spare", dice.choice([1, 2]), dice.choice([1, 4]))
        pool.add("m", 2, dice.choice([1, 2]), fallbacks=("paid", "spare"), spill_after_s=dice.choice([None, 2]))
        pool.add("lone", dice.choice([1, 3]), 2, request_timeout_s=dice.choice([None, 6]))
        pool.add("paid", 1, 4, engine="remote", resumable=False)

    def ask(self):
        dice = self.dice
        self.pool.ask(
            dice.choice(["m", "m", "m", "lone", "lone", "spare", "unknown"]),
            dice.choice([1, 3, 20]),
            router=dice.randrange(2),
            key=dice.choice(KEYS),
            prompt="poison" if dice.random() < 0.02 else f"Hello {dice.randrange(50)}",
            stream=dice.random() < 0.6,
        )

    def submit(self):
        prompts = ["poison" if self.dice.random() < 0.03 else "Hello" for _ in range(self.dice.choice([1, 12]))]
        self.pool.submit(self.dice.choice([*self.pool.routes, "unknown"]), prompts, self.dice.choice(KEYS))

    def cancel_batch(self):
        if batch := self.dice.choice(self.pool.batches or [None]):
            self.left.add(batch)
            self.pool.host.loop.run_until_complete(self.pool.feeder.remove(batch))

    def wait(self):
        self.pool.host.advance(self.dice.choice([0, 0.1, 0.5, 0.5, 2, 10, 45]))

    def hang_up(self):
        if client := self._any_running():
            self.left.add(client)
            client.task.cancel()

    def evict(self):
        if client := self._any_running():
            self.pool.host.do(lambda: client.evict(PoolError(Code.WORKER_BUSY, "Make way.")))

    def drop_body(self):
        if (client := self._any_running()) and client.ticket.relaying:
            client.ticket.drop_body()

    def fail_next(self):
        server = self.dice.choice(list(self.pool.servers.values()))
        server.faults.append((self.dice.randrange(3), self.dice.choice(["cut", "cut", 400, 500])))

    def crash(self):
        self.pool.host.do(self.dice.choice(list(self.pool.host.engines.values())).crash)

    def change_route(self):
        alias = self.dice.choice(list(self.pool.routes))
        stopped = {"targets": (), "why_none": "It is stopped.", "refusal": Code.MODEL_NOT_READY}
        changes = [{}, {}, {}, {"targets": self.pool.routes[alias].targets[1:]}, stopped]
        self.pool.change(alias, **self.dice.choice(changes))

    def _any_running(self):
        return self.dice.choice([each for each in self.pool.clients if not each.task.done()] or [None])

    def play(self):
        weights = {self.ask: 12, self.wait: 6, self.hang_up: 2, self.fail_next: 2, self.change_route: 1}
        weights |= {self.crash: 0.5, self.evict: 0.5, self.drop_body: 0.5, self.submit: 1, self.cancel_batch: 0.3}
        for step in self.dice.choices(list(weights), list(weights.values()), k=STEPS):
            step()
        self.pool.host.loop.run_until_complete(asyncio.wait([each.task for each in self.pool.clients], timeout=3000))
        for alias in self.pool.routes:
            self.pool.change(alias)
        for _ in range(500):
            self.pool.host.advance(10)
            if all(len(each.results) == len(each.bodies) for each in self.pool.batches if each not in self.left):
                return
        pytest.fail("A batch has not ended.")


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_once_is_counted_once_and_holds_nothing_afterwards(seed, caplog):
    dice = random.Random(seed)
    with closing(VirtualPool(2, max_queue=dice.choice([0, 2, 100]), queue_timeout_s=dice.choice([20, 120]))) as pool:
        story = Story(pool, dice)
        story.play()

        entries = [entry for router in pool.routers for entry in router.audited]
        lines = {name: outcome for batch in pool.batches for name, outcome in batch.results.items()}
        assert sorted(entry["request_id"] for entry in entries) == sorted(
            [*lines, *(each.name for each in pool.clients)]
        )
        assert not [entry for entry in entries if (entry["key"], entry["model"]) == ("listed", "paid")]
        audited = {entry["request_id"]: entry for entry in entries}
        for client in pool.clients:
            entry = audited[client.name]
            assert client.task.cancelled() == (client in story.left) == (entry["status"] == 499), entry
            if client.received:
                assert words(client.tokens).startswith(client.text), entry
            if entry["status"] == 200:
                assert (client.text, entry["completion_tokens"]) == (words(client.tokens), client.tokens)
                assert client.received.count(b"[DONE]") == bool(client.received) and b"usage" not in client.received
            assert client in story.left or client.outcome.status == entry["status"]

        for name, outcome in lines.items():
            assert outcome.status in (200, 400, 403, 404, 502), audited[name]
            charged = outcome.charge and (outcome.charge.requests, outcome.charge.completion_tokens)
            is_lost = (outcome.model, outcome.status, charged) == ("paid", 502, (1, 2))
            assert is_lost or charged == (outcome.model and (1, 2 * (outcome.status == 200)))

        for router in pool.routers:
            served = [entry for entry in router.audited if entry["model"] and entry["request_id"] not in lines]
            tokens = {name: sum(each[name] for each in served) for name in ("prompt_tokens", "completion_tokens")}
            assert router.counted == Counter(requests=len(served), **tokens) and router.lost_at <= {"paid"}
            assert not any(router.holds().values()), router.holds()
        for instance in pool.host.supervisor.instances.values():
            assert not (instance.slots.inflight or instance.slots.queued or instance.slots.batch.has_work)
        assert not any(engine.requests for engine in pool.host.engines.values())
        assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_request_that_finds_replicas_filled_by_another_router_is_answered_by_the_fallback():
    with closing(VirtualPool(2, max_queue=0)) as pool:
        pool.add("spare", capacity=10)
        pool.add("m", 2, fallbacks=("spare",))
        for _ in range(2):
            pool.ask("m", 1000, router=1)
        clients = [pool.ask("m") for _ in range(10)]
        pool.host.advance(5)
        assert [(each.outcome.status, each.outcome.model) for each in clients] == [(200, "spare")] * 10
