import random
from itertools import product

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from poold.domain.errors import Code
from poold.domain.gpus import HOST_RAM, Device, DeviceKind
from poold.domain.models.level import Level
from poold.manager.scheduling.placement import Survey, never_fits, place
from poold.sizing.sizer import ModelFacts
from poold.util.units import GIB
from tests.support.simulated.tabletop import Tabletop, spec, specs, tabletops

M = spec()


def placement(pool, wanted=M, survey=Survey()):  # noqa: B008
    return place(wanted, survey, pool.sites().values())


def chosen(pool, wanted=M):
    """The host, and why the runner-up lost. In each test the winner's name sorts last, so no tie can pass."""
    found = placement(pool, wanted)
    return found.best.site.id, list(found.verdicts(wanted))[-1].reason


def test_room_without_eviction_comes_before_spreading():
    pool = Tabletop(a=[24], z=[24])
    pool.put(spec("big", memory_gib=20), "a")
    pool.put(M, "z")
    assert chosen(pool) == ("z", "would have to put another model to sleep")


def test_spreading_comes_before_fewest_instances():
    pool = Tabletop(a=[80], z=[80])
    pool.put(M, "a")
    pool.put(spec("x"), "z")
    pool.put(spec("y"), "z")
    assert chosen(pool) == ("z", "already holds a replica")


def test_fewest_instances_come_before_most_free_memory():
    pool = Tabletop(a=[80], z=[24])
    pool.put(spec("x"), "a", level=Level.UNLOADED)
    assert chosen(pool) == ("z", "holds more instances")


def test_most_free_memory_comes_before_weights_on_the_host():
    pool = Tabletop(z=[80])
    pool.join("a", [24], cached_models=("org/m",))
    assert chosen(pool) == ("z", "has less free memory")


def test_weights_on_the_host_come_before_low_utilisation():
    pool = Tabletop(a=[24])
    pool.join("z", [24], utilization=90, cached_models=("org/m",))
    assert chosen(pool) == ("z", "would have to download the weights")


def test_minutes_to_get_the_weights_come_before_most_free_memory():
    pool = Tabletop(a=[80])
    pool.join("z", [48], cached_models=("org/m",))
    found = placement(pool, spec(memory_gib=40), Survey(ModelFacts(weights_bytes=30 * 10**9)))
    assert found.offers[1].rank.lost_to(found.best.rank) == "would need 5 min to get the weights"


def test_a_host_that_cannot_get_the_weights_comes_last():
    pool = Tabletop(z=[24])
    pool.join("a", [80], unobtainable=("org/m",))
    assert chosen(pool) == ("z", "has failed to get the weights")


def test_low_utilisation_breaks_the_last_tie():
    pool = Tabletop(z=[24])
    pool.join("a", [24], utilization=50)
    assert chosen(pool) == ("z", "is more heavily used")


@pytest.mark.parametrize("wish", [{"labels": {"rack": "z"}}, {"worker_id": "z"}, {"runtime": "old"}])
def test_only_matching_workers_are_used(wish):
    pool = Tabletop(a=[80])
    assert placement(pool, spec(**wish)).why_none(M).code is Code.MODEL_NOT_READY
    pool.join("z", [16], labels={"rack": "z"}, runtimes=("old",))
    assert [offer.site.id for offer in placement(pool, spec(**wish)).offers] == ["z"]


def test_a_local_path_is_placed_only_where_it_is():
    found = placement(Tabletop(a=[80], z=[16]), spec(model_path="/models/m"), Survey(holders=frozenset({"z"})))
    assert (found.best.site.id, found.passed_over) == ("z", {"a": "does not have /models/m"})


def test_a_host_without_gpus_takes_a_model_only_when_asked_or_when_no_host_has_any():
    pool = Tabletop(cpu=[])
    ram = Device(index=HOST_RAM, kind=DeviceKind.CPU, total_bytes=500 * GIB)
    pool.hosts["cpu"] = evolve(pool.hosts["cpu"], gpu_info=(ram,))
    assert placement(pool).best.site.id == "cpu"
    pool.join("gpu", [8])
    assert placement(pool).best is None
    assert placement(pool, spec(worker_id="cpu")).best.site.id == "cpu"


def test_no_room_now_is_told_from_no_room_ever():
    pool = Tabletop(a=[24])
    pool.put(spec("holder"), "a", exclusive=True)
    assert placement(pool).why_none(M).code is Code.GPU_CONFLICT
    assert never_fits(M, Survey(), pool.sites().values()) is None
    assert never_fits(spec(memory_gib=30), Survey(), pool.sites().values()).code is Code.RESOURCE_INSUFFICIENT


@settings(deadline=None)
@given(tabletops(), specs("new"), st.sets(st.sampled_from(["w0", "w1"])), st.randoms())
def test_every_offer_is_sound_and_every_worker_is_accounted_for(pool, wanted, draining, dice):
    pool.settle()
    pool.draining = draining
    found = placement(pool, wanted)
    for offer in found.offers:
        host, allocation = offer.site.report, offer.fit.allocation
        assert host.worker_id not in draining
        assert wanted.labels.items() <= host.labels.items()
        assert len(allocation.devices) == (wanted.tensor_parallel_size or 1)
        for device in (host.gpu_info[index] for index in allocation.devices):
            tenants = [each for each in host.instances.values() if device.index in each.allocation.devices]
            assert not tenants or not any(each.exclusive for each in (wanted, *tenants))
            assert allocation.fraction + sum(each.allocation.fraction for each in tenants if each.always_on) <= 1
            assert device.share(allocation.fraction) == pytest.approx(wanted.memory_gib * GIB, rel=0.01)
    assert {verdict.worker_id for verdict in found.verdicts(wanted)} == set(pool.hosts)
    assert not (found.best and never_fits(wanted, Survey(), pool.sites().values()))

    shuffled = place(wanted, Survey(), dice.sample(list(pool.sites().values()), len(pool.hosts)))
    assert list(map(str, shuffled.offers)) == list(map(str, found.offers))


@pytest.mark.parametrize("seed", range(20))
def test_leaving_out_the_workers_that_cannot_win_changes_no_choice(seed):
    dice, pool = random.Random(seed), Tabletop()
    for host in map(str, range(12)):
        gpus = dice.choice([[24], [80, 80], [80] * 4, [48] * 4, [24, 80]])
        pool.join(host, gpus, dice.randrange(3), cached_models=dice.choice([(), ("org/m",)]))
        for gpu in list(range(len(gpus))) * dice.randint(1, 2):
            tenant = spec(dice.choice("mabcdefghijkl"), memory_gib=dice.choice([4, 12, 20]))
            rare = {flag: dice.random() < 0.05 for flag in ("always_on", "exclusive")}
            pool.put(tenant, host, gpu, dice.choice([Level.ACTIVE] * 3 + list(Level)), busy_share=dice.random(), **rare)
    sites, skipped = pool.sites().values(), 0
    for gib, wish in product([4, 22, 40, 70, 100], [{}, {"tensor_parallel_size": 2}, {"always_on": True}]):
        facts = ModelFacts(weights_bytes=gib * GIB, kv_bytes_per_token=2**17, context=32768, attention_heads=8)
        for wanted, survey in (spec(memory_gib=gib, **wish), Survey()), (spec(memory_gib=None, **wish), Survey(facts)):
            without = dice.sample(list(pool.instances), 2)
            whole, quick = (place(wanted, survey, sites, without, only_best=only) for only in (False, True))
            assert (str(quick.best), quick.refusals.keys()) == (str(whole.best), whole.refusals.keys())
            skipped += len(whole.offers) - len(quick.offers)
    assert skipped


def test_the_parts_of_a_model_keep_off_public_addresses_and_it_is_refused_without_others():
    a, b, c = Tabletop(a=[24], b=[24], c=[24]).sites().values()
    a, wide = evolve(a, report=evolve(a.report, is_exposed=True)), spec(hosts=2)
    best = place(wide, Survey(), [a, b, c]).best
    assert [each.site.id for each in (best, *best.others)] == ["b", "c"]
    assert "a has a public address" in never_fits(wide, Survey(), [a, b]).message
    assert never_fits(wide, Survey(), [a, b, c]) is never_fits(M, Survey(), [a]) is None
