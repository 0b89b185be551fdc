"""The queue for an instance's slots, where a running pool could not be timed to show it."""

import asyncio
import itertools

import pytest

from poold.domain.errors import PoolError
from poold.worker.serving.slots import Slots


def closed_slots(max_queue=10):
    return Slots("m", 1, max_queue, lambda: None, lambda: None, itertools.count().__next__)


async def join(slots, key="k", priority=0):
    task = asyncio.create_task(slots.acquire(slots.new_lease(key, priority)))
    await asyncio.sleep(0)
    return task


async def test_a_sleeper_can_be_woken_even_where_nothing_may_queue():
    slots = closed_slots(max_queue=0)
    waking = await join(slots)
    slots.set(is_open=True, capacity=1)
    await waking
    with pytest.raises(PoolError, match="max_queue"):
        await slots.acquire(slots.new_lease())


@pytest.mark.parametrize("leaves_first", [True, False])
async def test_a_client_who_leaves_as_the_slot_comes_passes_it_on(leaves_first):
    slots = closed_slots()
    leaver, stayer = await join(slots), await join(slots)
    steps = [leaver.cancel, lambda: slots.set(is_open=True, capacity=1)]
    for step in steps if leaves_first else reversed(steps):
        step()
    await asyncio.gather(leaver, stayer, return_exceptions=True)
    assert (slots.inflight, slots.queued) == (1, 0)
