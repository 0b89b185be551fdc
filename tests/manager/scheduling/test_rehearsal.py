import asyncio

from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from poold.manager.scheduling.autoscaler import Scale
from poold.manager.scheduling.placement import Survey
from poold.manager.scheduling.plan import ModelSnapshot
from poold.manager.scheduling.rehearsal import Rehearsal
from tests.support.simulated.tabletop import STORE, tabletops


def places(instances):
    return sorted((each.model, each.worker_id, each.allocation.devices) for each in instances)


@settings(max_examples=60, deadline=None)
@given(tabletops(), st.sampled_from(["drain", "restart", "grow"]))
def test_a_rehearsal_ends_where_the_pool_then_does(pool, change):
    pool.settle()
    if change == "drain":
        pool.draining.add("w0")
    elif change == "restart":
        pool.restart("a")
    else:
        pool.define(evolve(pool.records["a"].spec, memory_gib=14))
    snapshots = [
        ModelSnapshot(
            record=record,
            instances=pool.of(alias),
            scale=Scale(replicas=record.spec.min_replicas, needed_at=0),
            sites={},
            store_id=STORE,
            new_id=str,
            survey=Survey,
        )
        for alias, record in sorted(pool.records.items())
    ]
    forecasts = asyncio.run(Rehearsal(pool.sites(), snapshots).play())
    pool.settle()
    assert places(one for each in forecasts for one in each.instances) == places(pool.instances.values())
