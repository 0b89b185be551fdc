"""The choice among awake replicas."""

import json
import random
from collections import Counter

from poold.domain.endpoints import CHAT
from poold.router.admission.body import JsonBody
from poold.router.dispatch import affinity
from poold.router.dispatch.affinity import Affinity, marks_of
from poold.wire.routes import Readiness, Target

TARGETS = [Target(id=name, worker_id="w", readiness=Readiness.AWAKE, capacity=256) for name in "abcd"]


def text(seed, size=2000):
    return random.Random(seed).randbytes(size // 2).hex()


def marks(*turns, model="m"):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": turn} for turn in turns]})
    return marks_of(model, JsonBody(body.encode(), CHAT).fields)


def choose(memory, *turns, session=None, **loads):
    sent = Counter(loads)
    return memory.choose("m", sorted(TARGETS, key=lambda each: sent[each.id]), sent, marks(*turns), session).id


def test_conversations_stay_where_they_began_and_a_shared_system_prompt_draws_no_crowd():
    memory, system = Affinity(), text("system")
    homes = [choose(memory, system, text(user)) for user in range(200)]
    assert [choose(memory, system, text(user), text(-user)) for user in range(200)] == homes
    assert max(Counter(homes).values()) <= 1.3 * 200 / len(TARGETS)


def test_an_overloaded_replica_loses_its_prefixes_and_sessions():
    memory = Affinity()
    home = choose(memory, text(1), session="s")
    assert choose(memory, text(1), **{home: 3}) == choose(memory, "Hello", session="s", **{home: 3}) == home
    assert choose(memory, text(1), session="s", **{home: 20}) != home


def test_a_sleeper_is_forgotten():
    memory = Affinity()
    home = choose(memory, text(1))
    memory.keep_only("m", [target.id for target in TARGETS if target.id != home])
    assert choose(memory, text(1), **{home: 1}) != home


def test_adapters_share_no_prefix_and_a_huge_prompt_leaves_few_marks():
    assert not set(marks(text(1))) & set(marks(text(1), model="adapter"))
    assert len(marks(text(1, 10_000_000))) < 70


def test_memory_is_bounded_however_many_models_fill_it_in_turn(monkeypatch):
    monkeypatch.setattr(affinity, "_MARKS_IN_ALL", 4000)
    memory, numbers = Affinity(), iter(range(10**9))
    for model in map(str, range(20)):
        for _ in range(400):
            memory.choose(model, TARGETS, Counter(), [next(numbers) for _ in range(10)], None)
    kept = [each for memories in memory._memories.values() for each in memories.values()]
    assert sum(len(each.recent) + len(each.older) for each in kept) <= 4000 + 20 * len(kept)
