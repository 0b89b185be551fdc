"""Handing each count to the manager exactly once."""

import shutil
from collections import Counter

import pytest

from poold.domain.access import BATCHES_REMEMBERED, KeySpec
from poold.domain.errors import Code, PoolError
from poold.router.allowances.leases import Leases
from poold.router.usage import UsageMeter
from poold.store.files import StateFiles
from poold.util.tasks import Tasks
from poold.wire import operations as ops
from poold.wire.access.shares import ShareUpdate
from poold.wire.routes import Policy


class Manager:
    """Remembers as few batches as a real one, and fails to acknowledge the one with the given number."""

    def __init__(self, silent_at):
        self.requests, self._seen, self._silent_at = Counter(), [], silent_at

    async def call(self, operation, batch):
        if operation is ops.LEASE_SHARES:
            return ShareUpdate(fraction=1, routers=("r",))
        if batch.id not in self._seen[-BATCHES_REMEMBERED:]:
            self._seen.append(batch.id)
            self.requests.update({row.key: row.requests for row in batch.rows})
            if len(self._seen) == self._silent_at:
                raise PoolError(Code.MANAGER_UNAVAILABLE, "No answer.")
        return None


@pytest.mark.parametrize("silent_at", [1, BATCHES_REMEMBERED + 5])
async def test_counts_arrive_once_though_the_router_dies_in_the_middle_of_sending(tmp_path, silent_at):
    files, manager = StateFiles(), Manager(silent_at)
    path, at_death = tmp_path / "usage.json", tmp_path / "at-death.json"
    answer = manager.call

    async def call_and_copy(operation, batch):
        if operation is ops.ADD_USAGE:
            shutil.copy(path, at_death)
        return await answer(operation, batch)

    manager.call, meter = call_and_copy, UsageMeter("r", manager, files, path, Leases("r", Policy), tuple, Tasks())
    keys = [f"key-{number}" for number in range(3000)]
    for key in keys:
        meter.count(KeySpec(name=key), "m", 1, 1, 0)
    await meter.flush()
    assert len(manager.requests) < len(keys)

    manager.call, successor = answer, UsageMeter("r", manager, files, at_death, Leases("r", Policy), tuple, Tasks())
    await successor.load()
    await successor.flush()
    await files.close()
    assert manager.requests == Counter(keys)


async def test_usage_that_the_manager_refuses_is_logged_once_and_offered_again(tmp_path, caplog):
    files, manager = StateFiles(), Manager(None)

    async def refuse(*_):
        raise PoolError(Code.INTERNAL_ERROR, "The store is full.")

    manager.call, meter = (
        refuse,
        UsageMeter("r", manager, files, tmp_path / "usage.json", Leases("r", Policy), tuple, Tasks()),
    )
    for _ in range(3):
        meter.count(KeySpec(name="k"), "m", 1, 1, 0)
        await meter.flush()
    assert caplog.text.count("is kept until it does. The store is full.") == 1

    del manager.call
    await meter.flush()
    await files.close()
    assert manager.requests == {"k": 3}
