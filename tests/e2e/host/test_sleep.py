"""Sleep, wake and eviction, with engines that know when they are mistreated."""

import asyncio
import random
import signal

import pytest

from tests.support.stand_ins.models.model_folders import QWEN_SMALL, model_folder
from tests.support.waiting import until


async def test_the_answer_is_the_same_after_each_level_and_a_hundred_requests_cause_one_wake(host):
    node = await host()
    await node.register("m", memory_gib=20)
    expected = (await node.chat("m", temperature=0)).text
    for body, level, name in (
        ({"level": 1}, 1, "SLEEP_1"),
        ({"level_name": "sleep_2"}, 2, "SLEEP_2"),
        ({"level": 3}, 3, "UNLOADED"),
    ):
        reply = await node.post("/instances/m/sleep", body, role="worker")
        assert (reply["level"], reply["level_name"]) == (level, name)
        instance = await node.instance("m")
        assert (instance["status"], instance["sleep_level"], instance["pid"] is None) == ("RUNNING", level, level == 3)
        replies = await asyncio.gather(*(node.chat("m", temperature=0) for _ in range(100)))
        assert {reply.text for reply in replies} == {expected}
    await until(lambda: node.log.count(" started m ") == 2)
    assert node.log.count(" woke m ") == 2


async def test_an_idle_model_walks_the_ladder_and_an_always_on_one_does_not(host):
    node = await host(sleep={"level1_after_s": 0.5, "level2_after_s": 1.5, "unload_after_s": 3})
    await node.register("pinned", memory_gib=4, always_on=True)
    await node.register("m", memory_gib=4)
    await node.model_when("m", lambda model: model["instances"][0]["level_name"] == "UNLOADED")
    steps = [(event["kind"], event["level"]) for event in await node.events("slept", "woke", "unloaded")]
    assert steps == [("slept", 1), ("woke", 1), ("slept", 2), ("unloaded", None)]
    assert (await node.admin("pinned", "sleep")).error == (400, "invalid_request")
    assert (await node.engine("pinned"))["sleeps"] == 0


async def test_five_streams_finish_before_the_sleep_that_was_asked_for(host):
    node = await host()
    await node.register("m", memory_gib=20)
    streams = [await node.stream("m", fake={"hold_after": 2}) for _ in range(5)]
    sleep = asyncio.create_task(node.admin("m", "sleep"))

    async def closed_to_newcomers():
        newcomer = asyncio.create_task(node.chat("m"))
        await asyncio.wait([newcomer], timeout=0.2)
        return (await node.instance("m"))["queued_requests"] and [newcomer]

    [newcomer] = await until(closed_to_newcomers)
    assert not sleep.done()
    await node.release("m")

    assert [((await stream.rest()).done, stream.errors) for stream in streams] == [(True, [])] * 5
    assert ((await sleep)["level"], (await newcomer).status, (await node.engine("m"))["aborted"]) == (1, 200, 0)


async def test_the_fake_answers_garbage_after_a_plain_wake_from_level_2(host):
    node = await host()
    port = (await node.register("m", memory_gib=20))["vllm_port"]
    expected = (await node.chat("m")).text
    for path in ("/sleep?level=2", "/wake_up"):
        (await node.direct("POST", port, path)).close()
    assert (await node.chat("m")).text != expected


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--fake-broken-reload"], "answered a probe wrongly"),
        (["--fake-broken-reload", "--fake-task=embed"], "answered a probe wrongly"),
        (["--fake-fail-wake"], "with 500"),
    ],
    ids=["text", "vector", "failed wake"],
)
async def test_a_bad_wake_restarts_the_engine_under_the_waiting_request_and_ends_level_2(host, args, cause):
    node = await host()
    pid = (await node.register("m", memory_gib=20, args=args))["instances"][0]["pid"]

    async def ask():
        if "--fake-task=embed" in args:
            return (await node.post("/v1/embeddings", {"model": "m", "input": "Hi"}))["data"]
        return (await node.chat("m")).text

    expected = await ask()
    assert (await node.admin("m", "sleep", {"level": 2}))["level"] == 2
    assert await ask() == expected
    assert cause in node.log
    replaced = await node.instance_when("m", level2_failed=True, pid=lambda new: new != pid)

    await node.model_when("m", lambda model: model["instances"][0]["level2_failed"])
    await node.admin("m", "restart")
    await node.restart(signal.SIGUSR2)
    await node.model_when("m", lambda model: [each["id"] != replaced["id"] for each in model["instances"]] == [True])
    refused = await node.admin("m", "sleep", {"level": 2})
    assert (refused["level"], "not trusted" in refused["message"]) == (1, True)


async def test_quantized_lora_speculating_and_unprobed_models_skip_level_2_unless_told_otherwise(host, tmp_path):
    node = await host()
    quantized = model_folder(tmp_path / "awq", QWEN_SMALL | {"quantization_config": {"bits": 4}}, 1000)
    specs = {
        "quantized": {"model_path": quantized},
        "lora": {"loras": {"tuned": "/adapters/tuned"}},
        "draft": {"args": ["--speculative_config.model=org/draft"]},
        "audio": {"args": ["--fake-task=transcribe"]},
        "told": {"model_path": quantized, "sleep": {"allow_level2": True}},
    }
    await asyncio.gather(*(node.register(alias, **fields) for alias, fields in specs.items()))
    assert [(await node.admin(alias, "sleep", {"level": 2}))["level"] for alias in specs] == [1, 1, 1, 1, 2]


async def test_on_a_host_without_gpus_room_is_made_by_unloading(nodes):
    node = await nodes(env={"CUDA_VISIBLE_DEVICES": ""})
    [ram] = (await node.get("/health", role="worker"))["gpu_info"]
    await node.register("a", memory_gib=0.5)
    assert "--enable-sleep-mode" not in (await node.engine("a"))["argv"]
    await node.admin("a", "sleep")
    assert (await node.instance("a"))["held_bytes"] == pytest.approx(2**29, rel=0.05)
    assert (ram["kind"], (await node.instance("a"))["gpu_id"]) == ("cpu", None)


async def test_two_cold_starts_and_a_due_sleep_never_overlap(host):
    node = await host()
    slow = ["--fake-start-s=0.5", "--fake-sleep-s=0.5"]
    await node.register("due", memory_gib=6, args=slow, sleep={"level1_after_s": 0.4})
    for alias in ("a", "b"):
        await node.register(alias, memory_gib=6, args=slow, wait=False)
    assert [reply.status for reply in await asyncio.gather(node.chat("a"), node.chat("b"))] == [200, 200]
    await node.instance_when("due", level_name="SLEEP_1")


@pytest.mark.slow
async def test_requests_that_race_an_idle_unload_are_all_answered(host):
    node = await host(sleep={"level1_after_s": 0, "level2_after_s": 0, "unload_after_s": 1})
    await node.register("m", memory_gib=20, args=["--fake-stop-s=2"])
    gaps = random.Random(4)
    for _ in range(3):
        await asyncio.sleep(gaps.uniform(0.9, 1.1))
        assert (await node.chat("m")).status == 200
    await node.instance_when("m", detail="exiting")
    assert (await node.chat("m")).status == 200


async def test_a_model_gets_its_turn_beside_one_that_is_never_idle(host):
    node = await host(sleep={"min_awake_s": 0.5})
    for alias in ("b", "a"):
        await node.register(alias, memory_gib=20, fake_delay_ms=200)
    statuses, enough = [], asyncio.Event()

    async def keep_busy():
        while not enough.is_set():
            statuses.append((await node.chat("a")).status)

    load = [asyncio.create_task(keep_busy()) for _ in range(4)]
    await node.instance_when("a", inflight_requests=4)
    for _ in range(2):
        assert (await node.chat("b")).status == 200
        await node.instance_when("a", inflight_requests=lambda count: count > 0)
    enough.set()
    await asyncio.gather(*load)
    assert set(statuses) == {200}


async def test_a_model_that_cannot_fit_evicts_nothing(host):
    node = await host()
    await node.register("resident", memory_gib=8)
    await node.register("pinned", memory_gib=8, always_on=True)
    too_large = await node.post("/admin/models/register", {"alias": "huge", "fake": True, "memory_gib": 40})
    assert too_large.error == (409, "resource_insufficient")
    assert "needs 40.0 GiB, and 23.5 GiB is available" in too_large.message

    assert (await node.register("large", memory_gib=20, wait=False))["status"] == "PENDING"
    refused = await node.chat("large")
    assert (refused.error, "always_on 'pinned'" in refused.message) == ((409, "resource_insufficient"), True)
    assert (await node.engine("resident"))["sleeps"] == 0

    await node.call("DELETE", "/admin/models/pinned")
    await node.running("large")


async def test_a_full_queue_is_worker_busy_and_a_long_wait_is_model_not_ready(host):
    node = await host(worker={"max_queue": 1}, router={"queue_timeout_s": 2})
    await node.register("m", fake_capacity=1)
    stream = await node.stream("m", fake={"hold_after": 1})
    waiting = asyncio.create_task(node.chat("m"))
    await node.instance_when("m", queued_requests=1)

    for reply, error in ((await node.chat("m"), (429, "worker_busy")), (await waiting, (503, "model_not_ready"))):
        assert (reply.error, int(reply.headers["Retry-After"]) > 0) == (error, True)
    assert (await node.engine("m"))["peak_running"] == 1
    stream.close()


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_twelve_models_on_two_gpus_serve_2000_random_requests(host):
    node = await host((24, 24), sleep={"min_awake_s": 0.2}, worker={"sleep_ram_gib": 60})
    chance = random.Random(12)
    sizes = [2, 3, 4, 6, 6, 8, 10, 12, 14, 16, 18, 9]
    names = [f"m{number}" for number in range(12)]
    for alias, size in zip(names, sizes, strict=True):
        wide = {"tensor_parallel_size": 2} if alias == "m11" else {}
        slow = ["--fake-sleep-s=0.02", "--fake-wake-s=0.02"]
        await node.register(
            alias,
            memory_gib=size,
            fake_response=f"I am {alias}.",
            fake_delay_ms=20,
            capacity=16,
            args=slow,
            wait=False,
            **wide,
        )
    asks = [(chance.choices(names, range(12, 0, -1))[0], chance.random() < 0.5) for _ in range(2000)]
    at_once = asyncio.Semaphore(200)

    async def ask(alias, streamed):
        async with at_once:
            reply = await (await node.stream(alias)).rest() if streamed else await node.chat(alias)
        return reply.text

    answers = await asyncio.gather(*(ask(*each) for each in asks))

    assert answers == [f"I am {alias}." for alias, _ in asks]
    assert len(await node.events("evicted")) > 12
    assert await node.events("crashed") == []
