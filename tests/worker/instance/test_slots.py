"""The queue for an instance's slots, where a running pool could not be timed to show it."""

import asyncio
import itertools

import pytest

from poold.domain.budget import Budget
from poold.domain.errors import PoolError
from poold.util.units import MIB
from poold.worker.instance.slots import Slots


def closed_slots(bodies, max_queue=10):
    return Slots("m", 1, max_queue, bodies, lambda: None, itertools.count().__next__)


async def join(slots, key="k", priority=0, size=0):
    task = asyncio.create_task(slots.acquire(slots.new_lease(key, priority, size)))
    await asyncio.sleep(0)
    return task


async def test_low_priorities_cannot_shut_a_higher_one_out_by_filling_the_memory():
    bodies = Budget(10)
    slots = closed_slots(bodies)
    older, newer = [await join(slots, size=4 * MIB) for _ in range(2)]
    for priority, size in ((0, 4 * MIB), (1, 11 * MIB)):
        with pytest.raises(PoolError, match="max_queued_mb"):
            await slots.acquire(slots.new_lease("other", priority, size))
    assert slots.queued == 2

    urgent = await join(slots, "other", 1, 4 * MIB)
    with pytest.raises(PoolError, match="max_queued_mb"):
        await newer
    slots.set(is_open=True, capacity=2)
    await asyncio.gather(urgent, older)
    assert bodies.left == 10 * MIB


async def test_a_sleeper_can_be_woken_even_where_nothing_may_queue():
    slots = closed_slots(Budget(1), max_queue=0)
    waking = await join(slots)
    slots.set(is_open=True, capacity=1)
    await waking
    with pytest.raises(PoolError, match="max_queue"):
        await slots.acquire(slots.new_lease())


@pytest.mark.parametrize("leaves_first", [True, False])
async def test_a_client_who_leaves_as_the_slot_comes_passes_it_on(leaves_first):
    bodies = Budget(1)
    slots = closed_slots(bodies)
    leaver, stayer = await join(slots, size=5), await join(slots, size=5)
    steps = [leaver.cancel, lambda: slots.set(is_open=True, capacity=1)]
    for step in steps if leaves_first else reversed(steps):
        step()
    await asyncio.gather(leaver, stayer, return_exceptions=True)
    assert (slots.inflight, slots.queued, bodies.left) == (1, 0, MIB)
