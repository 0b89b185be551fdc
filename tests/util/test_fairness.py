"""Long jobs leave the event loop to requests, and still get on."""

import asyncio

from poold.util import fairness
from poold.util.fairness import make_way


async def test_a_request_waits_for_hardly_any_step_however_many_jobs_run_and_each_job_gets_its_turn(monkeypatch):
    monkeypatch.setattr(fairness, "_LONGEST_S", 60)
    steps = []

    async def job(name):
        for _ in range(3):
            await make_way()
            steps.append(name)

    jobs = asyncio.gather(*map(job, range(40)))
    for _ in range(15):
        await asyncio.sleep(0)
    assert len(steps) == 1
    await jobs
    assert steps == [*range(40)] * 3
