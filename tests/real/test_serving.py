import os
import re
import signal
from pathlib import Path

import pytest

from poold.launchers import procfs
from tests.support.commands import poold
from tests.support.pool import processes_in, say
from tests.support.real import CHAT, EMBED, KV_CACHE_BYTES
from tests.support.waiting import until

USAGE = {"include_usage": True}
QUESTION = {"model": CHAT, "messages": say("What is the capital of France?"), "max_tokens": 16, "temperature": 0}


async def answer(node):
    async with node.openai() as client:
        return (await client.chat.completions.create(**QUESTION)).choices[0].message.content


async def vectors(node, *texts):
    async with node.openai() as client:
        return [each.embedding for each in (await client.embeddings.create(model=EMBED, input=list(texts))).data]


@pytest.mark.both_builds
async def test_chat_and_embeddings_are_served_side_by_side(real):
    plain = await answer(real)
    async with real.openai() as client:
        chunks = [chunk async for chunk in await client.chat.completions.create(**QUESTION, stream=True)]
        completion = await client.completions.create(model=CHAT, prompt="One, two, three,", max_tokens=2, temperature=0)
    cat, kitten, tax = await vectors(real, "A cat sleeps.", "A kitten naps.", "Taxes are due in April.")

    def likeness(a, b):
        return sum(x * y for x, y in zip(a, b, strict=True))

    assert "Paris" in plain
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == plain
    assert len(chunks) > 3
    assert "four" in completion.choices[0].text
    assert len(cat) == 384
    assert likeness(cat, kitten) > likeness(cat, tax) + 0.3
    for alias in (CHAT, EMBED):
        instance = await real.instance(alias)
        assert instance["level_name"] == "ACTIVE"
        assert {each["process"]["launcher"] for each in real.records()} == {"standby"}
        assert re.match(r"\d+\.\d+", instance["engine_version"])
        assert 0 < instance["ttft_last"] <= instance["e2e_last"]


async def test_the_estimated_bytes_per_token_give_the_cache_size_that_vllm_logs(real):
    model = await real.model(CHAT)
    plan = await real.post(
        "/admin/models/plan", {key: model[key] for key in ("alias", "model_path", "args", "max_model_len", "loras")}
    )
    lines = (await real.get(f"/admin/logs/{CHAT}?lines=10000"))["lines"]
    logged = re.search(r"KV cache size: ([\d,]+) tokens", "\n".join(line["text"] for line in lines))

    estimated = KV_CACHE_BYTES // plan["facts"]["kv_bytes_per_token"]
    # vLLM rounds down to whole blocks, which on a CPU hold 128 tokens.
    assert int(logged[1].replace(",", "")) == estimated // 128 * 128
    assert plan["facts"]["measured"][0]["cache_tokens"] == estimated // 128 * 128
    assert "bytes, measured" in plan["reason"]


async def test_two_fresh_engines_draw_different_text_unless_the_client_gives_a_seed(real):
    async def first_answers():
        await real.admin(CHAT, "sleep", {"level": 3})
        ask = {"text": "Write a story.", "temperature": 1.5, "max_tokens": 12, "ignore_eos": True}
        return [(await real.chat(CHAT, **ask, **seed)).text for seed in ({}, {"seed": 7})]

    first, second = await first_answers(), await first_answers()
    assert first[0] != second[0] and first[1] == second[1]
    assert "from the standby" in (await real.events("started"))[-1]["message"]


@pytest.mark.both_builds
async def test_verify_takes_a_copy_through_both_levels(real):
    version = (await real.instance(CHAT))["engine_version"]
    report = (await poold(real, "verify", CHAT, "--json")).json

    outcomes = {each["step"]: each["outcome"] for each in report["checks"]}
    assert {step for step, outcome in outcomes.items() if outcome != "ok"} == {
        f"memory freed at level {n}" for n in "12"
    }
    assert outcomes["start from the standby"] == outcomes["pause"] == "ok"
    assert outcomes["answer after level 2"] == "ok" and report["setting"]["engine"].startswith(f"vllm {version}")
    assert len(real.records()) == 2


async def test_the_same_engines_answer_after_poold_is_killed(real):
    before = await answer(real), await vectors(real, "Hello")
    pids = [(await real.instance(alias))["pid"] for alias in (CHAT, EMBED)]

    await real.restart(signal.SIGKILL)

    assert await answer(real) == before[0]
    assert (await vectors(real, "Hello"))[0] == pytest.approx(before[1][0], abs=1e-5)
    assert [(await real.instance(alias))["pid"] for alias in (CHAT, EMBED)] == pids


@pytest.mark.both_builds
async def test_engines_listen_on_private_sockets_and_a_stream_outlasts_a_restart(real):
    assert [(await real.instance(alias))["port"] for alias in (CHAT, EMBED)] == [None, None]
    assert all(Path(each["socket"]).parent.stat().st_mode & 0o777 == 0o700 for each in real.records())
    stream = await (await real.stream(CHAT, max_tokens=100, ignore_eos=True, stream_options=USAGE)).read(1)

    await poold(real, "restart")

    assert await answer(real)
    assert (await stream.rest()).events[-1]["usage"]["completion_tokens"] == 100 and not stream.errors


async def test_a_killed_engine_comes_back_and_leaves_no_orphan(real):
    [before] = await vectors(real, "Hello")
    pid = (await real.instance(EMBED))["pid"]
    family = processes_in(pid)
    shared_memory = {file for member in family for file in procfs.shared_memory_files(member) if Path(file).exists()}
    assert len(family) > 1

    os.kill(pid, signal.SIGKILL)

    await real.instance_when(EMBED, pid=lambda new: new not in (None, pid))
    assert processes_in(pid) == []
    assert [file for file in shared_memory if Path(file).exists()] == []
    assert (await vectors(real, "Hello"))[0] == pytest.approx(before, abs=1e-5)


@pytest.mark.both_builds
async def test_an_embedding_model_gives_the_same_vector_after_level_2(real):
    [before] = await vectors(real, "Hello")
    pid = (await real.instance(EMBED))["pid"]

    assert (await real.admin(EMBED, "sleep", {"level": 2}))["level_name"] == "SLEEP_2"

    assert (await vectors(real, "Hello"))[0] == pytest.approx(before, abs=1e-5)
    assert (await real.instance(EMBED))["pid"] == pid


@pytest.mark.both_builds
async def test_the_answer_is_the_same_after_a_wake_from_each_level(real):
    expected, pid = await answer(real), (await real.instance(CHAT))["pid"]
    file_says = real.config["models"][CHAT]
    rungs = {"level1_after_s": "SLEEP_1", "level2_after_s": "SLEEP_2", "unload_after_s": "UNLOADED"}

    async def set_ladder(times):
        real.config["models"][CHAT] = file_says | ({"sleep": times | {"allow_level2": True}} if times else {})
        real.write_config()
        assert (await real.post("/admin/reload")).status == 200

    try:
        # Each round goes down from the top, one rung further than the last.
        for depth, level_name in enumerate(rungs.values(), 1):
            await set_ladder({key: 1.5 * rung for rung, key in enumerate(list(rungs)[:depth], 1)})
            asleep = await real.instance_when(CHAT, level_name=level_name, detail=None)
            assert asleep["pid"] == (None if level_name == "UNLOADED" else pid)
            if level_name == "UNLOADED":
                await until(lambda: processes_in(pid) == [])
                await set_ladder({})
            assert await answer(real) == expected
    finally:
        await set_ladder({})
