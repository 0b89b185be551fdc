from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from poold.config.schema import ManagerConfig
from poold.domain.models.level import Level
from poold.manager.scheduling.autoscaler import on_demand, rescale
from poold.models.instance import InstanceReport, Status
from tests.support.simulated.tabletop import spec

CONFIG = ManagerConfig(scale_up_after_s=2, scale_down_after_s=20)
SLOTS = 10


def model(least=1, most=4):
    return spec(min_replicas=least, max_replicas=most, capacity=SLOTS)


def carrying(load, awake):
    """The requests that find no slot are queued at the first instance."""
    running = min(load, awake * SLOTS)
    return [
        InstanceReport(
            status=Status.RUNNING,
            sleep_level=Level.ACTIVE,
            inflight_requests=running // awake + (number < running % awake),
            queued_requests=0 if number else load - running,
        )
        for number in range(awake)
    ]


def follow(loads, defined):
    """The number of replicas after each second's load, in a pool that provides them at once."""
    scale, counts = None, []
    for now, load in enumerate(loads):
        awake = scale.replicas if scale else defined.min_replicas
        scale = rescale(scale, defined, carrying(load, max(awake, 1)), now, CONFIG)
        counts.append(scale.replicas)
    return counts


def test_a_lasting_overload_adds_all_the_replicas_that_it_needs_at_once():
    assert follow([5, 25, 25, 25, 25], model()) == [1, 1, 1, 3, 3]


def test_a_burst_adds_none():
    assert set(follow([40, 40, 5] * 10, model())) == {1}


def test_replicas_become_spare_one_at_a_time():
    counts = follow([30] * 3 + [0] * 60, model())
    assert [counts.index(2), counts.index(1, 3)] == [22, 42]


def test_a_request_for_a_model_with_no_instance_asks_for_one():
    defined = model(least=0)
    idle = rescale(None, defined, [], 0, CONFIG)
    assert (idle.replicas, idle.is_settled(defined)) == (0, True)
    assert rescale(on_demand(idle, 100), defined, [], 101, CONFIG).replicas == 1


bounds = st.tuples(st.integers(1, 3), st.integers(0, 5)).map(lambda pair: model(pair[0], sum(pair)))
spells = st.lists(st.tuples(st.integers(0, 100), st.integers(1, 30)), max_size=8)
histories = spells.map(lambda drawn: [load for load, seconds in drawn for _ in range(seconds)])


@settings(deadline=None)
@given(bounds, histories)
def test_it_keeps_its_bounds_and_never_falls_soon_after_a_change(defined, loads):
    counts = follow(loads, defined)
    assert all(defined.min_replicas <= count <= defined.max_replicas for count in counts)
    changes = [(at, now - then) for at, (then, now) in enumerate(pairwise(counts)) if now != then]
    for (earlier, _), (at, step) in pairwise(changes):
        assert step > 0 or at - earlier >= CONFIG.scale_down_after_s


@settings(deadline=None, max_examples=50)
@given(bounds, histories, st.integers(0, 100), st.randoms())
def test_a_load_that_only_wobbles_is_met_and_then_changes_nothing(defined, history, level, dice):
    wobbling = [level + dice.randint(0, 2) for _ in range(300)]
    counts = follow(history + wobbling, defined)[len(history) + 160 :]
    assert counts == sorted(counts) and counts[-1] - counts[0] <= 1
    assert min(level, defined.max_replicas * SLOTS) <= counts[-1] * SLOTS
    assert counts[-1] == defined.min_replicas or (counts[-1] - 1) * SLOTS <= 2 * (level + 2)


@settings(deadline=None)
@given(bounds, st.integers(0, 100), st.integers(1, 8))
def test_looking_twice_changes_nothing(defined, load, awake):
    scale, instances = None, carrying(load, awake)
    for now in (0, 3, 30):
        scale = rescale(scale, defined, instances, now, CONFIG)
        assert rescale(scale, defined, instances, now, CONFIG).replicas == scale.replicas
