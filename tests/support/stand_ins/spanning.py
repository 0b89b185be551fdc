"""The steps that a model over two hosts is taken through, on the fake engine and on real vLLM."""

import signal

from tests.support.cluster import named, signal_engine
from tests.support.waiting import alive, until


def is_up(model):
    members = [member for each in model["instances"] for member in each["members"]]
    return [(each["status"], each["sleep_level"], bool(each["pid"])) for each in members] == [("RUNNING", 0, True)] * 2


def pids_in(model):
    return [member["pid"] for member in model["instances"][0]["members"]]


async def sleeps_restarts_and_recovers(head, workers, alias, timeout=60):
    async def answer():
        return (
            await head.post("/v1/completions", {"model": alias, "prompt": "Once", "max_tokens": 6, "temperature": 0})
        ).text

    model = await head.model_when(alias, is_up, timeout)
    members, pids = model["instances"][0]["members"], pids_in(model)
    assert [(each["rank"], each["worker_id"]) for each in members] == [(0, "w1"), (1, "w2")]
    text = await answer()
    assert text

    assert (await head.admin(alias, "sleep"))["level"] == 1
    await head.model_when(
        alias, lambda model: [each["sleep_level"] for each in model["instances"][0]["members"]] == [1, 1]
    )
    assert await answer() == text

    for member in members:
        await named(workers, member["worker_id"]).restart()
    assert await answer() == text
    assert pids_in(await head.model_when(alias, is_up)) == pids

    signal_engine(members[1], signal.SIGKILL)
    await head.model_when(alias, lambda model: is_up(model) and not set(pids_in(model)) & set(pids), timeout)
    await until(lambda: not any(map(alive, pids)))
    assert await answer() == text
