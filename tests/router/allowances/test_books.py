"""Random traffic and failures at three routers, against services that keep their own books."""

import random
from collections import Counter

import pytest

from poold.domain.quotas import Price, Quota, Team
from tests.support.simulated.metered_pool import MeteredPool

ROUTERS, LONGEST_REPLY, DEAREST = 3, 12, 5
PRICES = {"m": 1, "paid": DEAREST}
"""For a token of output."""
# A stream is counted by its events, of which a kill loses those of a second, and a hang-up the one in the making.
STREAM_ERROR = 3


class Run:
    def __init__(self, seed):
        self.random, self.pool = random.Random(seed), (pool := MeteredPool(ROUTERS))
        pool.add("paid", capacity=8, engine="remote", resumable=False, price=Price(output=PRICES["paid"] * 1e6))
        pool.add("m", capacity=4, fallbacks=("paid",), spill_after_s=1, price=Price(output=PRICES["m"] * 1e6))
        self.budgets = {name: self.random.randrange(30, 400) for name in ("own", "team")}
        quotas = {name: Quota(cost=cost, period="month") for name, cost in self.budgets.items()}
        pool.publish(teams={"team": Team(name="team", budget=quotas["team"], tpm=600)})
        self.keys = [
            pool.key("own", budget=quotas["own"], rpm=100),
            pool.key("first", team="team"),
            pool.key("second", team="team", rpm=30),
            pool.key("listed", models=("m",)),
        ]
        self.audits = [router.audited for router in pool.routers]
        self.ended_at, self.doubtful = {}, set()
        """The prompts of the requests that a kill may have touched."""

    def step(self):
        steps = {self.ask: 12, self.hang_up: 3, self.submit: 1, self.cancel: 1, self.restart: 1, self.toggle: 2}
        steps[self.break_next] = 1
        self.random.choices(list(steps), list(steps.values()))[0]()
        self.advance(self.random.choice((0, 0.1, 0.5, 1)))

    def advance(self, seconds):
        pool = self.pool
        pool.host.advance(seconds)
        self.ended_at = {each.name: pool.host.now() for each in pool.clients if each.has_ended} | self.ended_at
        for batch in pool.batches:
            pool.manager.add(batch.charges)
            batch.charges = []

    def ask(self):
        pool, rng = self.pool, self.random
        key, model = rng.choice(self.keys), rng.choice(("m", "m", "paid"))
        for _ in range(rng.choice((1, 1, 2, 8))):
            tokens, prompt = rng.randint(1, LONGEST_REPLY), f"{key.name} r{len(pool.clients)}"
            pool.ask(model, tokens, key=key, router=rng.randrange(ROUTERS), prompt=prompt, stream=rng.random() < 0.6)

    def hang_up(self):
        if running := [each for each in self.pool.clients if not each.has_ended]:
            self.random.choice(running).task.cancel()

    def break_next(self):
        self.pool.servers["paid0"].faults.append((self.random.randrange(4), "break"))

    def submit(self):
        key, name = self.random.choice(self.keys), f"b{len(self.pool.batches)}"
        prompts = [f"{key.name} {name}-{line}" for line in range(self.random.randint(1, 20))]
        self.pool.submit(self.random.choice(("m", "paid")), prompts, key)

    def cancel(self):
        if self.pool.batches:
            self.pool.host.loop.create_task(self.pool.feeder.remove(self.random.choice(self.pool.batches)))

    def restart(self):
        """The first router runs the batches, and lives as long as the manager's store."""
        pool, place = self.pool, self.random.randrange(1, ROUTERS)
        recent = pool.host.now() - 2
        own = (each.name for each in pool.clients if each.router is pool.routers[place])
        self.doubtful.update(name for name in own if self.ended_at.get(name, recent) >= recent)
        pool.restart(place)
        self.audits.append(pool.routers[place].audited)

    def toggle(self):
        manager = self.pool.manager
        if manager.is_up and self.random.random() < 0.5:
            manager.is_up = False
        else:
            self.pool.host.do(manager.restart)

    def finish(self):
        self.pool.host.do(self.pool.manager.restart)
        for _ in range(200):
            self.advance(1)
            if all(each.has_ended for each in self.pool.clients):
                break
        for batch in self.pool.batches:
            self.pool.host.loop.create_task(self.pool.feeder.remove(batch))
        for _ in range(12):
            self.advance(1)


@pytest.mark.parametrize("seed", range(8))
def test_the_books_are_the_services_and_no_budget_or_list_is_escaped(seed):
    run = Run(seed)
    pool = run.pool
    try:
        for _ in range(100):
            run.step()
        run.finish()
        assert all(not any(router.holds().values()) for router in pool.routers)
    finally:
        pool.close()
    audited = {entry["request_id"]: entry for entries in run.audits for entry in entries}
    generated, allowed, charged, cost = Counter(), Counter(), Counter(), Counter()
    for model in PRICES:
        for entry in pool.servers[f"{model}0"].books:
            key, name = entry.prompt.split()
            assert (key, model) != ("listed", "paid")
            generated[key, model] += entry.tokens
            if entry.is_whole and name not in run.doubtful and audited[name]["status"] == 200:
                counted = audited[name]
                assert (counted["model"], counted["prompt_tokens"], counted["completion_tokens"]) == (
                    model,
                    2,
                    entry.tokens,
                )
            else:
                allowed[key, model] += STREAM_ERROR if entry.streams else entry.most
    for row in pool.manager.rows:
        charged[row.key, row.model] += row.completion_tokens
        cost[row.team or row.key] += row.cost
        assert row.cost == row.completion_tokens * PRICES[row.model]
    assert generated.total() > 50
    assert {each: abs(charged[each] - generated[each]) <= allowed[each] for each in generated} == dict.fromkeys(
        generated, True
    )
    for name, budget in run.budgets.items():
        assert cost[name] <= budget + ROUTERS * LONGEST_REPLY * DEAREST
