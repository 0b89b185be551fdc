"""Reading usage from a reply, and handing each count to the manager exactly once."""

import shutil
from collections import Counter

import pytest

from poold.domain.access import BATCHES_REMEMBERED
from poold.domain.errors import Code, PoolError
from poold.router.usage import UsageMeter, usage_in
from poold.store.files import StateFiles


@pytest.mark.parametrize(
    ("reply", "counts"),
    [
        (b'{"usage":{"prompt_tokens":31,"total_tokens":33,"completion_tokens":2}}', (31, 2)),
        (b'{"usage": {"input_tokens": 31, "output_tokens": 2}, "user": "usage"}', (31, 2)),
        (rb'{"usage":{"prompt_tokens":6},"results":[{"text":"\"usage\":{\"prompt_tokens\":0}"}]}', (6, 0)),
        (
            b'{"usage":{"input_tokens":8,"output_tokens":2,"cache_creation_input_tokens":96,'
            b'"cache_read_input_tokens":4000}}',
            (4104, 2),
        ),
        (b'{"meta":{"billed_units":{"input_tokens":3,"image_tokens":0}}}', (3, 0)),
        (b'{"text":"Hello","usage":{"type":"duration","seconds":2}}', None),
        (b'{"input_tokens":31}', None),
    ],
)
def test_usage_is_read_from_each_shape_and_not_from_echoed_text(reply, counts):
    assert usage_in(reply) == counts


class Manager:
    """Remembers as few batches as a real one, and fails to acknowledge the one with the given number."""

    def __init__(self, silent_at):
        self.requests, self._seen, self._silent_at = Counter(), [], silent_at

    async def call(self, _, batch):
        if batch.id not in self._seen[-BATCHES_REMEMBERED:]:
            self._seen.append(batch.id)
            self.requests.update({row.key: row.requests for row in batch.rows})
            if len(self._seen) == self._silent_at:
                raise PoolError(Code.MANAGER_UNAVAILABLE, "No answer.")


@pytest.mark.parametrize("silent_at", [1, BATCHES_REMEMBERED + 5])
async def test_counts_arrive_once_though_the_router_dies_in_the_middle_of_sending(tmp_path, silent_at):
    files, manager = StateFiles(), Manager(silent_at)
    path, at_death = tmp_path / "usage.json", tmp_path / "at-death.json"
    answer = manager.call

    async def call_and_copy(operation, batch):
        shutil.copy(path, at_death)
        await answer(operation, batch)

    manager.call, meter = call_and_copy, UsageMeter("r", manager, files, path)
    keys = [f"key-{number}" for number in range(3000)]
    for key in keys:
        meter.count(key, "m", 1, 1)
    await meter.flush()
    assert len(manager.requests) < len(keys)

    manager.call, successor = answer, UsageMeter("r", manager, files, at_death)
    await successor.load()
    await successor.flush()
    await files.close()
    assert manager.requests == Counter(keys)
