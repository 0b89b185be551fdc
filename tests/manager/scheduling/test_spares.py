"""The spares that a model without `max_replicas` gets."""

import pytest
from attrs import evolve

from poold.config.schema import ManagerConfig
from poold.domain.gpus import HOST_RAM, Device, DeviceKind, GpuSet
from poold.domain.models.allocation import Allocation
from poold.domain.models.level import Level
from poold.domain.models.profile import Profile
from poold.manager.cluster.routing import route_of
from poold.manager.scheduling.autoscaler import rescale
from poold.manager.scheduling.plan import Plan
from poold.manager.scheduling.spares import MOST_SPARES
from poold.models.host import SpareRoom
from poold.models.instance import Status
from poold.models.spec import ModelSpec
from poold.util.units import GIB
from tests.support.simulated.tabletop import Tabletop, spec

NOW = 100_000
ROOM = SpareRoom(ram_bytes=100 * GIB, disk_bytes=100 * GIB)
M = spec(memory_gib=20)
COLLIDING = {"level": Level.SLEEP_1, "collisions": 2.5, "busy_share": 0.3, "last_used": NOW}


def crowded(defined=M, *, room=ROOM, cached=(), sleepers=1, own=None, **of_sleepers):
    """m collides on a. The GPU of b is quiet, and is full with five sleepers."""
    pool = Tabletop(a=[24])
    pool.now = NOW
    pool.join("b", [24], spare_room=room, cached_models=cached, engines=("vllm", "llamacpp"))
    pool.define(defined)
    pool.put(defined, "a", **COLLIDING | (own or {}))
    pool.put(spec("rival", memory_gib=20), "a", busy_share=0.5)
    for number in range(sleepers):
        pool.put(spec(f"s{number}", memory_gib=20), "b", level=Level.SLEEP_1, **of_sleepers)
    return pool


def with_spare(**fields):
    pool = crowded(own={"collisions": 0})
    spare = pool.put(M, "b", **{"level": Level.SLEEP_1, "spare": "it collided", "created_at": NOW} | fields)
    return pool, pool.of("m")[0], spare


def stopped(plan):
    return [stop.instance for stop in plan.stop]


@pytest.mark.parametrize("engine", ["vllm", "llamacpp"])
def test_a_model_with_no_setting_gets_a_spare_that_says_why(engine):
    placed = crowded(spec(memory_gib=20, engine=engine), own={"revision": "abc"}).plan().place
    assignment = placed.assignment
    assert (placed.worker_id, assignment.replaces, assignment.urgent, assignment.commit) == ("b", None, False, "abc")
    assert assignment.spare == "it kept colliding with other models on a GPU 0" and assignment.is_unasked_spare


@pytest.mark.parametrize(
    "fields",
    [
        {"max_replicas": 1},
        {"gpu_id": GpuSet([0])},
        {"worker_id": "a"},
        {"always_on": True},
        {"exclusive": True},
        {"hosts": 2},
        {"engine": "command", "command": ("serve", "{port}")},
    ],
    ids=str,
)
def test_which_models_get_none(fields):
    defined = spec(memory_gib=20, **fields)
    assert not defined.gets_spares_unasked and crowded(defined).plan().place is None


def test_a_remote_service_and_a_model_on_a_cpu_get_none():
    assert not ModelSpec(alias="m", engine="remote", url="https://example.com/v1").gets_spares_unasked
    pool = crowded()
    ram = Device(index=HOST_RAM, kind=DeviceKind.CPU, total_bytes=24 * GIB)
    pool.hosts = {name: evolve(host, gpu_info=(ram,)) for name, host in pool.hosts.items()}
    in_ram = Allocation(devices=(HOST_RAM,), fraction=20 / 24)
    pool.instances = {key: evolve(each, allocation=in_ram) for key, each in pool.instances.items()}
    assert pool.plan() == Plan()


def test_where_everything_fits_a_model_moves_and_gets_no_spare():
    pool = crowded(sleepers=0, own={"collisions": 10})
    assignment = pool.plan().place.assignment
    assert (assignment.spare, assignment.replaces) == (None, pool.of("m")[0].id)


def test_a_model_whose_rival_has_gone_gets_no_spare():
    pool = crowded()
    pool.put(spec("small", memory_gib=2), "a", busy_share=0.1)
    assert pool.plan().place
    del pool.instances[pool.of("rival")[0].id]
    assert pool.plan() == Plan()


def test_scaling_for_load_needs_a_number():
    busy = [evolve(crowded().of("m")[0], inflight_requests=5000)]
    at_once = ManagerConfig(scale_up_after_s=0)
    assert [rescale(None, spec(max_replicas=most), busy, 0, at_once).replicas for most in (None, 3)] == [1, 3]


@pytest.mark.parametrize(
    ("room", "cached", "ram_to_sleep", "is_placed"),
    [
        (None, ("org/m",), 0, False),
        (evolve(ROOM, ram_bytes=0), ("org/m",), 0, False),
        (evolve(ROOM, free_ram_bytes=3 * GIB), ("org/m",), 0, False),
        (evolve(ROOM, free_ram_bytes=4 * GIB), ("org/m",), 0, True),
        (ROOM, (), 90 * GIB, True),
        (ROOM, (), 99 * GIB, False),
        (evolve(ROOM, disk_bytes=16 * GIB), (), 0, True),
        (evolve(ROOM, disk_bytes=15 * GIB), (), 0, False),
        (evolve(ROOM, disk_bytes=0), ("org/m",), 0, True),
    ],
)
def test_a_spare_needs_a_host_that_reports_ram_and_disk_for_it(room, cached, ram_to_sleep, is_placed):
    own = {"profile": Profile(weights_bytes=16 * GIB), "ram_to_sleep": ram_to_sleep}
    assert bool(crowded(room=room, cached=cached, own=own).plan().place) == is_placed


def test_a_spare_that_needs_level_1_goes_only_where_the_others_leave_it_the_ram():
    def plan(others_gib):
        return crowded(own={"ram_to_sleep": 50 * GIB}, profile=Profile(weights_bytes=others_gib * GIB)).plan()

    assert plan(40).place and not plan(50).place


@pytest.mark.parametrize("crowding", [{"sleepers": 5}, {"can_sleep": False}], ids=str)
def test_a_spare_never_unloads_a_model_in_use(crowding):
    assert crowded(last_used=NOW - 1700, **crowding).plan() == Plan()
    assert crowded(last_used=NOW - 1900, **crowding).plan().place


@pytest.mark.parametrize(("busy_share", "is_placed"), [(0.5, True), (0.9, False)])
def test_no_spare_goes_to_a_gpu_that_is_never_quiet_though_its_model_has_other_replicas(busy_share, is_placed):
    pool = crowded(busy_share=busy_share)
    pool.join("c", [24])
    pool.put(spec("s0", memory_gib=20), "c", busy_share=busy_share)
    assert bool(pool.plan().place) == is_placed


def test_a_spare_does_not_take_a_canary_for_another_spare():
    pool = crowded(sleepers=4, last_used=NOW)
    tried = pool.put(spec("s0", memory_gib=20, capacity=7), "b", level=Level.SLEEP_1)
    assert pool.plan() == Plan()
    pool.instances[tried.id] = evolve(tried, spec_hash=pool.of("s0")[0].spec_hash)
    assert [each.model for each in stopped(pool.plan())] == ["s0"]


def test_the_number_of_spares_is_bounded():
    pool = crowded()
    for number in range(MOST_SPARES):
        assert pool.plan().place
        pool.join(f"c{number}", [24])
        pool.put(M, f"c{number}", spare="it collided", **COLLIDING)
    assert pool.plan() == Plan()


def test_a_spare_stays_through_an_edit_in_place_and_restarts_of_the_daemons():
    pool, _, spare = with_spare()
    for number in range(4):
        pool.put(spec(f"t{number}", memory_gib=20), "b", level=Level.SLEEP_1)
    pool.instances = {key: evolve(each, busy_share=0) for key, each in pool.instances.items()}
    assert pool.plan() == Plan()
    pool.define(evolve(M, priority=1))
    assert {each.id: order.spare for each, order in pool.plan().update} == {"i1": None, spare.id: "it collided"}


@pytest.mark.parametrize("change", [{"max_replicas": 1}, {"always_on": True}, {"max_model_len": 512}, "drain"], ids=str)
def test_a_spare_stops_without_a_replacement(change):
    pool, _, spare = with_spare()
    if change == "drain":
        pool.draining.add("b")
    else:
        pool.define(evolve(M, **change))
    plan = pool.plan()
    assert spare in stopped(plan) and not (plan.place and plan.place.assignment.replaces == spare.id)
    pool.settle()
    assert [each.spare for each in pool.of("m")] == [None]


@pytest.mark.parametrize("cause", ["lost", "draining", "unloaded"])
def test_a_spare_takes_the_place_of_the_replica(cause):
    pool, replica, spare = with_spare()
    if cause == "unloaded":
        pool.instances[replica.id] = evolve(replica, pid=None, sleep_level=Level.UNLOADED)
    else:
        getattr(pool, cause).add("a")
    assert pool.plan().place is None
    pool.settle()
    assert [(each.id, each.spare) for each in pool.of("m")] == [(spare.id, None)]


@pytest.mark.parametrize("most", [None, 2])
def test_a_spare_stays_one_while_its_replicas_host_is_yet_to_report(most):
    pool = crowded(defined := evolve(M, max_replicas=most))
    pool.put(defined, "b", level=Level.SLEEP_1, spare="it collided", created_at=NOW)
    pool.lost, pool.may_place = {"a"}, False
    assert pool.plan() == Plan()


@pytest.mark.parametrize("cause", ["error", "stranded", "ram"])
def test_a_spare_that_its_host_cannot_keep_stops_at_once(cause):
    failed = {"level": Level.UNLOADED, "status": Status.ERROR}
    pool, _, spare = with_spare(**{"error": failed, "stranded": {"stranded": True}, "ram": {}}[cause])
    if cause == "ram":
        pool.hosts["b"] = evolve(pool.hosts["b"], spare_room=evolve(ROOM, free_ram_bytes=-GIB))
    assert stopped(pool.plan()) == [spare]


def test_a_host_that_has_proved_unfit_gets_no_spare():
    pool = crowded()
    pool.no_spares_on = {"b"}
    assert pool.plan() == Plan()


@pytest.mark.parametrize("wanting", ["an exclusive model", "its own replica"])
def test_a_spare_makes_way_for_an_instance_that_has_no_other_place(wanting):
    pool, _, spare = with_spare(level=Level.UNLOADED, status=Status.STARTING)
    del pool.instances[pool.of("s0")[0].id]
    pool.define(defined := evolve(M, min_replicas=2) if wanting == "its own replica" else spec("x", exclusive=True))
    plan = pool.plan(defined.alias)
    assert (stopped(plan), plan.place.worker_id, plan.blocked) == ([spare], "b", None)


def test_no_request_is_sent_to_a_spare_that_waits_for_its_weights():
    pool, replica, spare = with_spare(level=Level.UNLOADED, status=Status.STARTING)

    def targets(*instances):
        return [each.id for each in route_of("m", pool.records["m"], instances, 1, None).targets]

    assert targets(replica, spare) == [replica.id, spare.id]
    assert targets(replica, evolve(spare, is_fetching=True)) == [replica.id]


@pytest.mark.parametrize(("status", "kept_s"), [(Status.RUNNING, 600), (Status.STARTING, 3600)])
def test_a_spare_without_an_engine_is_given_up_but_not_tried_again_at_once(status, kept_s):
    pool, _, spare = with_spare(level=Level.UNLOADED, status=status)
    pool.now += kept_s - 1
    assert pool.plan() == Plan()
    pool.now += 1
    assert stopped(pool.plan()) == [spare]
