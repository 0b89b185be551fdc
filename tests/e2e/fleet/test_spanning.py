import asyncio
import signal

import pytest

from tests.support.cluster import held_on, named, power_off, quick
from tests.support.commands import poold
from tests.support.stand_ins.models.model_folders import LLAMA_70B, LLAMA_70B_BYTES, model_folder
from tests.support.stand_ins.spanning import is_up, pids_in, sleeps_restarts_and_recovers
from tests.support.waiting import alive, until

ONE_GPU = {"worker": {"simulated_gpus": [24]}, "sleep": {"min_awake_s": 0}}


def hosts_in(model):
    return [member["worker_id"] for each in model["instances"] for member in each["members"]]


@pytest.mark.slow
async def test_it_sleeps_outlives_its_daemons_recovers_and_takes_turns(nodes):
    head, *workers = await nodes.cluster(**ONE_GPU)
    await poold(head, "models", "add", "wide", "--fake", "hosts=2", "memory_gib=16")
    await sleeps_restarts_and_recovers(head, workers, "wide")
    assert "w1 GPU 0 + w2 GPU 0" in (await poold(head, "status")).out
    assert {line.split()[0] for line in (await poold(head, "logs", "wide")).out.splitlines()} == {"w1", "w2"}
    assert "Ask rank 0, on w1" in (await workers[1].post("/instances/wide/sleep", role="worker")).message

    await head.register("other", hosts=2, memory_gib=16)
    await head.register("local", memory_gib=16, worker_id="w2")

    async def client(alias):
        return {(await head.chat(alias)).text for _ in range(8)}

    assert [len(texts) for texts in await asyncio.gather(*map(client, ("wide", "other", "local") * 2))] == [1] * 6
    assert [each.violations() for each in workers] == ["", ""]

    await poold(head, "models", "rm", "wide")

    async def is_gone():
        return "wide" not in {each["model"] for worker in workers for each in await held_on(worker)}

    await until(is_gone)


@pytest.mark.slow
async def test_it_moves_as_a_whole_and_waits_if_hosts_are_too_few(nodes):
    head, *workers = await nodes.cluster(3, **quick(**ONE_GPU))
    assert hosts_in(await head.register("wide", hosts=2, memory_gib=8)) == ["w1", "w2"]
    await poold(head, "workers", "drain", "w2", "--wait")
    assert hosts_in(await head.model_when("wide", is_up)) == ["w1", "w3"]
    assert "needs 2 hosts" in (await poold(head, "workers", "drain", "w3", "--wait", code=5)).err
    await poold(head, "workers", "undrain", "w3")

    await power_off(named(workers, "w1"))
    await head.model_when("wide", lambda model: not model["instances"] and "needs 2 hosts" in (model["error"] or ""))
    assert await held_on(named(workers, "w3")) == []
    await poold(head, "workers", "undrain", "w2")
    assert (await head.chat("wide")).text
    assert hosts_in(await head.model_when("wide", is_up)) == ["w2", "w3"]


@pytest.mark.parametrize("stopping", [["w1"], ["w2"], ["w1", "w2"]])
@pytest.mark.slow
async def test_any_member_that_is_stopped_lets_the_running_and_the_queued_requests_finish(nodes, stopping):
    head, *workers = await nodes.cluster(**quick(**ONE_GPU, node={"drain_timeout_s": 600}))
    await head.register("wide", hosts=2, memory_gib=8, capacity=1)
    model = await head.model_when("wide", is_up)
    expected = (await head.chat("wide", max_tokens=30)).text
    running = await (await head.stream("wide", max_tokens=30, fake={"hold_after": 1})).read(1)
    queued = asyncio.create_task(head.chat("wide", max_tokens=30, fake={"token_ms": 130}))
    await workers[0].instance_when("wide", queued_requests=1)

    for node in (named(workers, name) for name in stopping):
        node.process.send_signal(signal.SIGTERM)
        await until(lambda node=node: "Stopping once the requests" in node.log)
    await head.release(model["instances"][0])

    assert (await running.rest()).text == expected and running.done
    assert (await queued).text == expected
    assert [await named(workers, name).exit() for name in stopping] == [0] * len(stopping)
    await until(lambda: not any(map(alive, pids_in(model))))
    assert await head.events("crashed") == []
    for name in stopping:
        await named(workers, name).start()
    assert (await head.chat("wide", max_tokens=30)).text == expected


@pytest.mark.parametrize("ends_by", ["its timeout", "a second signal"])
async def test_a_member_does_not_wait_for_a_request_without_bound(nodes, ends_by):
    timeout_s = 0.5 if ends_by == "its timeout" else 600
    head, _, second = await nodes.cluster(**ONE_GPU, node={"drain_timeout_s": timeout_s})
    await head.register("wide", hosts=2, memory_gib=8)
    held = await (await head.stream("wide", fake={"hold_after": 1})).read(1)

    second.process.send_signal(signal.SIGTERM)
    await until(lambda: "Stopping once the requests" in second.log)

    assert await second.exit(None if ends_by == "its timeout" else signal.SIGTERM) == 0
    held.close()


async def test_a_plan_says_how_many_hosts_a_model_needs(nodes, tmp_path):
    head, *_ = await nodes.cluster(worker={"simulated_gpus": [48, 48]})
    path = model_folder(tmp_path / "large", LLAMA_70B, LLAMA_70B_BYTES)
    assert "set hosts = 2" in (await poold(head, "plan", path, "--fake", code=1)).out
    assert "w1 GPUs 0,1 and w2 GPUs 0,1" in (await poold(head, "plan", path, "--fake", "hosts=2")).out
    [instance] = (await head.register("large", model_path=path, hosts=2))["instances"]
    argv = " ".join((await head.engine(instance))["argv"])
    assert "--tensor-parallel-size 2" in argv
    assert "--pipeline-parallel-size 2" in argv

    failed = await poold(head, "models", "add", "bad", "--fake", "hosts=2", "args=--fake-nonsense", code=1)
    assert "unrecognized arguments: --fake-nonsense" in failed.err
