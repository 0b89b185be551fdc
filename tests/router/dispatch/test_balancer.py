from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from poold.models.instance import Holdup
from poold.router.dispatch.balancer import Loads, Wait, in_turn, soonest, wait_at, worth_leaving
from poold.wire.routes import Readiness, Target


def target(name, readiness=Readiness.AWAKE, capacity=4, **fields):
    return Target(id=name, worker_id=f"host-{name}", readiness=readiness, capacity=capacity, **fields)


def send(targets, count, loads=None):
    loads = loads or Loads()
    for turn in range(count):
        loads.sent[in_turn(targets, loads, turn)[1][0].id] += 1
    return loads.sent


def test_the_order_of_preference():
    order = [
        target("awake"),
        target("spare", spare=True),
        target("asleep", Readiness.ASLEEP, rivals=("idle",)),
        target("behind one in use", Readiness.ASLEEP, rivals=("in use",)),
        target("on disk", Readiness.ASLEEP, rivals=("idle",), sleeps_deeply=True),
        target("contested", contested=True),
        target("full"),
        target("behind a neighbour", Readiness.ASLEEP, rivals=("busy",)),
        target("starting", Readiness.STARTING),
        target("unloaded", Readiness.UNLOADED),
        target("ejected"),
        target("failed", Readiness.FAILED),
    ]
    loads = Loads(sent=Counter(awake=3, full=4, busy=1), ejected={"host-ejected"}, last_sent={"in use": 5})
    for at, best in enumerate(order):
        assert soonest(order[at:][::-1], loads)[1][0] == best


def test_latency_only_breaks_ties():
    targets, latency_ms = [target("far"), target("near")], {"host-far": 40, "host-near": 5}
    assert send(targets, 1, Loads(latency_ms=latency_ms)) == {"near": 1}
    assert send(targets, 4, Loads(latency_ms=latency_ms)) == {"near": 2, "far": 2}


def test_idle_equals_take_turns():
    targets = [target(name) for name in "abc"]
    assert {in_turn(targets, Loads(), turn)[1][0].id for turn in range(3)} == set("abc")


def test_a_spare_gets_only_the_overflow():
    assert send([target("spare", spare=True), target("main")], 6) == {"main": 4, "spare": 2}


def test_no_more_sleepers_are_woken_than_the_requests_need():
    assert sorted(send([target(name, Readiness.ASLEEP) for name in "abc"], 6).values()) == [2, 4]


def test_an_instance_that_other_routers_have_filled_is_left():
    targets, loads = [target("a"), target("b")], Loads(sent=Counter(a=1, b=2), waiting=Counter(a=1))
    assert soonest(targets, loads)[1][0].id == "b"
    assert worth_leaving(targets, loads) == ({"a"}, 2)


@settings(deadline=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.data())
def test_nothing_queues_while_an_awake_instance_has_a_slot(capacities, data):
    targets = [target(str(at), capacity=capacity) for at, capacity in enumerate(capacities)]
    sent = send(targets, data.draw(st.integers(0, sum(capacities))))
    for each in targets:
        assert sent[each.id] <= each.capacity
        assert all((sent[each.id] - 1) / each.capacity <= sent[other.id] / other.capacity for other in targets)


@st.composite
def situations(draw):
    names = "abcde"[: draw(st.integers(1, 5))]
    targets = [
        target(name, draw(st.sampled_from(Readiness)), draw(st.integers(1, 4)), spare=draw(st.booleans()))
        for name in names
    ]
    sent = Counter({name: draw(st.integers(0, 6)) for name in names})
    waiting = Counter({name: draw(st.integers(0, sent[name])) for name in names})
    return targets, Loads(sent=sent, waiting=waiting, ejected=draw(st.sets(st.sampled_from(names), max_size=2)))


@settings(deadline=None)
@given(situations(), st.integers(0, 10))
def test_no_turn_passes_over_a_sooner_answer(situation, turn):
    targets, loads = situation
    wait, best = in_turn(targets, loads, turn)
    assert {wait_at(each, loads) for each in best} == {wait} == {min(wait_at(each, loads) for each in targets)}


@settings(deadline=None)
@given(situations())
def test_a_withdrawn_request_is_not_sent_back_where_it_was(situation):
    targets, loads = situation
    worse, room = worth_leaving(targets, loads)
    for turn in range(room):
        wait, best = in_turn(targets, loads, turn)
        assert best[0].id not in worse
        assert wait < Wait.A_SLOT
        loads.sent[best[0].id] += 1


@given(st.data())
@settings(derandomize=True)
def test_the_quick_choice_agrees_with_the_general_one(data):
    def drawn(name):
        flags = {flag: data.draw(st.sampled_from([False, False, True])) for flag in ("spare", "contested")}
        readiness = data.draw(st.sampled_from([Readiness.AWAKE, Readiness.AWAKE, Readiness.ASLEEP]))
        return target(name, readiness, holdup=data.draw(st.sampled_from([Holdup.NOTHING, *Holdup])), **flags)

    targets, counts = [drawn(name) for name in "abc"], st.dictionaries(st.sampled_from("abc"), st.integers(1, 5))
    ejected = data.draw(st.sets(st.sampled_from(["a", "host-b"])))
    loads = Loads(sent=Counter(data.draw(counts)), waiting=Counter(data.draw(counts)), ejected=ejected)
    assert in_turn(targets, loads, 0) == soonest(targets, loads)
