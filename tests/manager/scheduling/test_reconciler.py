from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from poold.domain.models.level import Level
from poold.manager.scheduling.placement import Survey, place
from poold.manager.scheduling.plan import Plan
from poold.models.instance import Status
from tests.support.simulated.tabletop import Tabletop, gpu_sizes, spec, specs, tabletops


def pool_with(defined, **hosts):
    pool = Tabletop(**hosts)
    pool.define(defined)
    return pool


def stopped(plan):
    return [stop.instance for stop in plan.stop]


def running(pool, alias="m"):
    return sum(each.status is Status.RUNNING for each in pool.of(alias))


def test_an_unloaded_or_failed_instance_counts_as_placed():
    pool = pool_with(defined := spec(min_replicas=2), a=[24], b=[24], c=[24])
    pool.put(defined, "a", level=Level.UNLOADED)
    pool.put(defined, "b", level=Level.UNLOADED, status=Status.ERROR)
    assert pool.plan() == Plan()


def test_nothing_is_placed_while_workers_have_yet_to_report():
    assert pool_with(spec(), a=[24]).plan(survey=None) == Plan()


def test_an_equal_instance_of_another_owner_counts_and_is_never_stopped():
    pool = pool_with(spec(), a=[80])
    pool.put(spec(), "a", owner=None)
    pool.put(spec(memory_gib=5), "a", owner="another store")
    assert pool.plan() == Plan()
    del pool.records["m"]
    assert pool.plan() == Plan()


def test_a_field_that_needs_no_new_engine_changes_in_place():
    pool = pool_with(spec(capacity=3), a=[24])
    old = pool.put(spec(), "a")
    plan = pool.plan()
    assert [(each, order.id, order.spec.capacity) for each, order in plan.update] == [(old, old.id, 3)]
    assert (plan.place, plan.stop) == (None, [])


def test_a_roll_goes_no_further_than_a_new_instance_that_failed():
    pool = pool_with(spec(min_replicas=2, args=("--bad",)), a=[80], b=[80])
    old = [pool.put(spec(min_replicas=2), host) for host in "ab"]
    assert pool.step()
    [new] = [each for each in pool.of("m") if each not in old]
    for status in (Status.STARTING, Status.RUNNING, Status.ERROR):
        pool.instances[new.id] = evolve(new, status=status, error="The engine exited with code 1.")
        assert pool.plan() == Plan()


def test_with_no_room_for_both_the_old_one_stops_first():
    pool = pool_with(defined := spec(memory_gib=20), a=[24])
    old = pool.put(defined, "a")
    pool.restart("m")
    plan = pool.plan()
    assert (stopped(plan), plan.place.assignment.replaces) == ([old], old.id)


def test_a_draining_host_keeps_what_cannot_move():
    pool = pool_with(spec(), a=[24], small=[8])
    pool.put(spec(), "a")
    pool.draining.add("a")
    plan = pool.plan()
    assert (plan.place, plan.stop) == (None, [])
    assert "needs 10.0 GiB" in plan.blocked.message


def test_a_returning_hosts_replica_is_ready_before_the_doubled_one_stops():
    pool = pool_with(defined := spec(min_replicas=2), a=[80], b=[80])
    _, doubled = pool.put(defined, "a"), pool.put(defined, "a")
    pool.put(defined, "b", level=Level.UNLOADED, status=Status.STARTING)
    assert pool.plan() == Plan()
    pool.finish_starts()
    assert stopped(pool.plan()) == [doubled]


def test_a_sleeper_is_woken_before_a_replica_is_placed():
    pool = pool_with(defined := spec(max_replicas=3), a=[24], b=[24], c=[24])
    pool.put(defined, "a")
    sleeper = pool.put(defined, "b", level=Level.SLEEP_1)
    assert pool.plan(replicas=2, awake=2) == Plan(wake=[sleeper])
    assert pool.plan(replicas=3, awake=3).place.worker_id == "c"


def test_a_spare_replica_is_removed_only_once_the_idle_ladder_has_unloaded_it():
    pool = pool_with(defined := spec(max_replicas=4), a=[80])
    instances = [pool.put(defined, "a", level=level) for level in Level]
    assert stopped(pool.plan(replicas=1)) == instances[-1:]


def test_a_colliding_model_gets_a_second_instance_if_it_may_and_else_moves():
    for most, moves in ((1, True), (2, False)):
        pool = pool_with(defined := spec(memory_gib=16, max_replicas=most), a=[24], b=[24])
        old = pool.put(defined, "a", level=Level.SLEEP_1, collisions=10)
        pool.put(spec("rival", memory_gib=16), "a", collisions=10, busy_share=0.5)
        placed = pool.plan().place
        assert (placed.worker_id, placed.assignment.replaces) == ("b", old.id if moves else None)


def disturb(data, pool):
    host, alias = data.draw(st.sampled_from(sorted(pool.hosts))), data.draw(st.sampled_from("abcd"))
    match data.draw(st.sampled_from(["lose", "drain", "join", "define", "delete", "restart", "step", "finish"])):
        case "lose":
            pool.lost ^= {host}
        case "drain":
            pool.draining ^= {host}
        case "join":
            pool.join(f"w{len(pool.hosts)}", data.draw(gpu_sizes))
        case "define":
            pool.define(data.draw(specs(alias)))
        case "delete":
            pool.records.pop(alias, None)
        case "restart" if alias in pool.records:
            pool.restart(alias)
        case "step":
            pool.step(alias)
        case "finish":
            pool.finish_starts()


@settings(deadline=None, max_examples=150)
@given(tabletops(), st.data())
def test_it_converges_on_what_was_asked_for_and_then_rests(pool, data):
    for _ in range(data.draw(st.integers(1, 3))):
        pool.settle()
        for _ in range(data.draw(st.integers(1, 6))):
            disturb(data, pool)
    pool.settle()

    for alias in "abcd":
        plan, instances = pool.plan(alias), pool.of(alias)
        assert plan == Plan(blocked=plan.blocked)
        if (record := pool.records.get(alias)) is None:
            assert not instances
        elif plan.blocked:
            assert place(record.spec, Survey(), pool.sites().values()).best is None
        else:
            assert record.spec.min_replicas <= len(instances) <= record.spec.most_replicas
            for each in instances:
                assert (each.spec_hash, each.generation) == (record.spec_hash, record.generation)
                assert each.worker_id not in pool.draining
                assert record.spec.labels.items() <= pool.hosts[each.worker_id].labels.items()


@settings(deadline=None)
@given(st.integers(1, 4), st.integers(0, 2), st.sampled_from(["restart", "change", "drain"]))
def test_a_roll_with_room_loses_no_replica_and_keeps_them_spread(replicas, more_hosts, cause):
    hosts = replicas + more_hosts + (cause == "drain")
    pool = pool_with(spec(min_replicas=replicas), **{f"w{number}": [80] for number in range(hosts)})
    pool.settle()
    before = set(pool.instances)
    if cause == "restart":
        pool.restart("m")
    elif cause == "change":
        pool.define(spec(min_replicas=replicas, memory_gib=12))
    else:
        pool.draining.add("w0")

    def watch():
        assert running(pool) >= replicas
        assert len(pool.of("m")) <= replicas + 1

    pool.settle(watch)
    assert len(set(pool.where())) == len(pool.where()) == replicas
    assert len(before & set(pool.instances)) == (replicas - 1 if cause == "drain" else 0)


def fill_with_sleepers(pool, host, count):
    """Beside a model of 20 GiB, a GPU of 24 has room for four of them."""
    for number in range(count):
        pool.put(spec(f"{host}{number}", memory_gib=20), host, level=Level.SLEEP_1)


def colliding_beside(sleepers, **fields):
    """m collides on a, and b holds so many sleepers. Five leave no room for another."""
    pool = pool_with(defined := spec(memory_gib=20, max_replicas=2), a=[24], b=[24], c=[24])
    pool.put(defined, "a", level=Level.SLEEP_1, collisions=17)
    pool.put(spec("rival", memory_gib=20), "a", busy_share=0.5)
    pool.put(spec("busy", memory_gib=20), "c", busy_share=0.9)
    for number in range(sleepers):
        pool.put(spec(f"s{number}", memory_gib=20), "b", level=Level.SLEEP_1, **fields)
    return pool


def test_a_spare_costs_another_model_its_only_sleeper_only_if_that_one_is_unused():
    for sleepers, busy_share, placed in ((4, 0.02, True), (5, 0.02, False), (5, 0, True)):
        plan = colliding_beside(sleepers, busy_share=busy_share).plan()
        assert (plan.place and plan.place.worker_id, plan.stop) == ("b" if placed else None, [])


def test_a_spare_takes_the_place_of_a_less_useful_one_but_not_of_a_needed_replica():
    for least, busy_share, displaced in ((1, 0.02, True), (1, 0.09, False), (2, 0.02, False)):
        pool = colliding_beside(4, busy_share=0.02)
        pool.define(other := spec("other", memory_gib=20, min_replicas=least, max_replicas=2))
        pool.put(other, "c", level=Level.SLEEP_1, busy_share=busy_share)
        spare, plan = pool.put(other, "b", level=Level.SLEEP_1), pool.plan()
        assert (bool(plan.place), stopped(plan)) == (displaced, [spare] * displaced)


def test_a_new_model_takes_a_busy_neighbour_before_a_gpu_full_of_sleepers():
    pool = pool_with(spec(memory_gib=20), busy=[24], full=[24])
    pool.put(spec("rival", memory_gib=20), "busy", busy_share=0.5)
    fill_with_sleepers(pool, "full", 5)
    assert pool.plan().place.worker_id == "busy"


def test_a_quiet_models_spare_leaves_only_a_gpu_that_is_full():
    for sleepers, busy_share, least, leaves in (
        (4, 0, 1, True),
        (3, 0, 1, False),
        (4, 0.1, 1, False),
        (4, 0, 2, False),
    ):
        pool = pool_with(defined := spec(memory_gib=20, min_replicas=least, max_replicas=2), a=[24], b=[24])
        pool.put(defined, "a", busy_share=busy_share)
        spare = pool.put(defined, "b", level=Level.SLEEP_1)
        fill_with_sleepers(pool, "b", sleepers)
        assert stopped(pool.plan()) == [spare] * leaves


def test_the_successor_of_an_outdated_sleeper_does_not_wait_for_an_idle_gpu():
    pool = pool_with(spec(memory_gib=5), a=[24], b=[24])
    pool.put(spec(), "a", level=Level.SLEEP_1)
    assert pool.plan().place.assignment.urgent
