"""A model's first start: what is checked before it, what is learnt from it, and what is corrected after it."""

import json
import signal

import pytest

from poold.engines.flags import value_of
from poold.util.own_module import own_module
from poold.util.units import GIB
from tests.support.commands import poold
from tests.support.real import write_adapter
from tests.support.stand_ins.hub import Hub
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, model_folder

THINKING = '<think><tool_call>{"name": ..., "arguments": ...}</tool_call>'
# It needs 1 GiB for its weights and 9 GiB more on a 24 GiB card, and 24 KiB for a token.
HUNGRY = """
for word; do [ "$last" = --gpu-memory-utilization ] && fraction=$word; last=$word; done
left=$(awk "BEGIN { print $fraction * 24 - 10 }")
echo "INFO Model loading took 1.00 GiB memory"; echo "INFO Available KV cache memory: $left GiB"
case $left in -*) echo "ValueError: No available memory for the cache blocks."; exit 1;; esac
awk "BEGIN { printf \\"INFO GPU KV cache size: %d tokens, \\", $left * 1048576 / 24 }"
echo "Maximum concurrency for 32,768 tokens per request"
"""


@pytest.fixture
def folder(tmp_path):
    return model_folder(tmp_path / "model", QWEN_SMALL, GIB)


def behind(tmp_path, script):
    """The `[vllm]` table for a fake engine that runs `script` first."""
    (wrapper := tmp_path / "wrapper").write_text(f'#!/bin/sh\n{script}\nexec "$@"\n')
    wrapper.chmod(0o755)
    return {"command": [str(wrapper), *own_module("poold.engines.fake_server")]}


async def plan(node, **fields):
    return (await node.post("/admin/models/plan", {"alias": "planned", **fields})).json


async def test_a_wrong_estimate_costs_one_start_and_what_was_measured_is_kept(host, tmp_path, folder):
    node = await host(vllm=behind(tmp_path, HUNGRY))
    assert "measured" not in (await plan(node, model_path=folder))["reason"]

    await node.register("m", fake=False, model_path=folder)

    [failure] = await node.events("crashed", "start_failed")
    assert "The next start gets a larger share" in failure["message"]
    await node.restart(signal.SIGUSR2)
    reason = (await plan(node, model_path=folder))["reason"]
    assert "1.0 GiB of weights (measured) + 9.0 GiB of overhead (measured)" in reason
    assert "tokens of 24,576 bytes, measured" in reason
    assert "measured" not in (await plan(node, model_path=folder, args=["--dtype", "float32"]))["reason"]


async def test_a_later_start_gets_the_measured_cache_in_bytes_unless_its_env_differs(host, tmp_path, folder):
    node = await host(vllm=behind(tmp_path, HUNGRY))

    async def cache_gib(alias, **fields):
        await node.register(alias, fake=False, model_path=folder, **{"memory_gib": 12} | fields)
        size = value_of((await node.engine(alias))["argv"], "--kv-cache-memory-bytes")
        return size and round(int(size) / GIB, 2)

    assert [await cache_gib("first"), await cache_gib("second")] == [None, 2]
    assert await cache_gib("other", env={"VLLM_ATTENTION_BACKEND": "FLASHINFER"}) is None
    assert await cache_gib("chosen", memory_gib=None, kv_cache_tokens=65_536) == 1.54


async def test_a_share_that_the_user_set_is_not_raised(host, tmp_path, folder):
    node = await host(vllm=behind(tmp_path, HUNGRY))
    await node.register("m", fake=False, model_path=folder, memory_gib=6, wait=False)
    model = await node.model_when("m", lambda model: model["status"] == "ERROR")
    assert "give it more with memory_gib" in model["error"] and not await node.events("crashed")


async def test_parsers_come_from_the_template_and_one_that_stops_the_start_is_left_out(host, tmp_path, folder):
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps({"chat_template": THINKING}))
    refusal = "RuntimeError: Qwen3ReasoningParser reasoning parser could not locate think start/end tokens"
    node = await host(vllm=behind(tmp_path, f'case "$*" in *--reasoning-parser*) echo "{refusal}"; exit 1;; esac'))
    advice = 'Set reasoning_parser = "auto"'
    assert advice in (await poold(node, "plan", folder)).out
    assert advice in (await poold(node, "models", "add", folder, "--alias", "m")).err

    await poold(node, "models", "set", "m", "reasoning_parser=auto")

    argv = " ".join((await node.engine("m"))["argv"])
    assert "--tool-call-parser hermes --enable-auto-tool-choice" in argv and "--reasoning-parser" not in argv
    assert "From now on it starts without --reasoning-parser." in (await node.events("crashed"))[0]["message"]


async def test_a_forced_tool_call_is_refused_by_a_model_without_a_format(host, folder):
    node = await host()
    await node.register("m", model_path=folder)
    request = {"model": "m", "input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": {}}]}

    for choice in ("required", {"type": "function", "name": "f"}):
        refusal = await node.post("/v1/responses", request | {"tool_choice": choice})
        assert refusal.status == 400 and "without a tool parser" in refusal.message
    assert (await node.post("/v1/responses", request | {"tool_choice": "auto"})).status == 200


async def test_missing_files_fail_the_plan_and_a_registration_waits_for_them(host, tmp_path, folder):
    node = await host(vllm=behind(tmp_path, ""))
    adapter = tmp_path / "adapter"
    draft = ["--speculative-config", json.dumps({"model": "/no/draft"})]
    for fields, cause in (
        ({"model_path": "/no/model"}, "/no/model"),
        ({"model_path": folder, "args": draft}, "/no/draft"),
    ):
        planned = await plan(node, **fields)
        assert not planned["fits"] and f"{cause} does not exist" in planned["reason"]

    accepted = await node.register("m", fake=False, model_path=folder, loras={"tuned": str(adapter)}, wait=False)

    assert f"The adapter {adapter} does not exist" in accepted["warnings"][0]
    await node.instance_when("m", status="ERROR", crashes=0)
    [line] = (await node.get("/admin/logs/m"))["lines"]
    assert f"The adapter {adapter} does not exist" in line["text"]
    write_adapter(adapter, width=896, layers=1)
    await node.running("m")


async def test_a_model_with_one_of_two_shards_starts_once_the_other_is_there(host, folder, tmp_path):
    node = await host(vllm=behind(tmp_path, ""))
    first = (tmp_path / "model/model.safetensors").rename(tmp_path / "model/model-00001-of-00002.safetensors")
    second = first.with_name("model-00002-of-00002.safetensors")
    planned = await plan(node, model_path=folder)
    assert not planned["fits"] and f"{second.name} is missing" in planned["reason"]

    await node.register("m", fake=False, model_path=folder, wait=False)
    await node.instance_when("m", status="ERROR", crashes=0)
    second.hardlink_to(first)
    await node.running("m")


async def test_the_plan_names_an_adapter_that_vllm_would_refuse(host, folder, tmp_path):
    node = await host(vllm=behind(tmp_path, ""))
    config = write_adapter(tmp_path / "adapter", width=896, layers=1) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"modules_to_save": ["lm_head"]}))
    planned = await plan(node, model_path=folder, loras={"tuned": str(config.parent)})
    assert not planned["fits"] and "lm_head (modules_to_save)" in planned["reason"]


async def test_a_mistyped_id_fails_the_plan_and_an_unreachable_hub_is_a_warning(host, aiohttp_server, tmp_path):
    hub = await Hub.serve(aiohttp_server, tmp_path)
    node = await host(env=hub.environ)
    mistyped = await plan(node, model_name="org/mistyped")
    assert not mistyped["fits"] and "Hugging Face has no model" in mistyped["reason"]

    await hub.server.close()
    unsure = await plan(node, model_name="org/other")
    assert unsure["fits"] and "does not answer" in unsure["warnings"][0]


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("RuntimeError: Failed to find C compiler. Please specify via CC", "build-essential"),
        ("/tmp/main.c:5:10: fatal error: Python.h: No such file or directory", "python3-dev"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found version 12020).", "Upgrade it"),
    ],
)
async def test_a_host_that_lacks_a_tool_fails_one_start_with_the_fix(host, line, fix):
    node = await host()
    await node.register("m", args=["--fake-fail-start", line], wait=False)
    assert fix in (await node.instance_when("m", status="ERROR", crashes=0))["error"]


async def test_a_cache_that_keeps_running_out_is_reported(host):
    node = await host(worker={"hang_timeout_s": 1})
    await node.register("roomy")
    await node.register("tight", args=["--fake-small-cache"])
    while not (events := await node.events("cache_full")):
        assert [(await node.chat(alias)).status for alias in ("roomy", "tight")] == [200, 200]
    assert [(each["model"], "kv_cache_tokens" in each["message"]) for each in events] == [("tight", True)]


async def test_a_failed_wake_from_level_1_does_not_end_level_2(host):
    node = await host()
    await node.register("m", memory_gib=8, args=["--fake-fail-wake"])
    await node.admin("m", "sleep")
    assert (await node.chat("m")).status == 200
    assert (await node.admin("m", "sleep", {"level": 2}))["level"] == 2


async def test_a_missing_draft_model_is_waited_for_and_not_retried(host, tmp_path, folder):
    node = await host()
    draft = ["--speculative-config", json.dumps({"model": str(tmp_path / "draft")})]
    await node.register("m", model_path=folder, args=draft, gpu_id=0, wait=False)
    await node.instance_when("m", status="ERROR")
    # This one's files appear only after the first has been looked at again.
    await node.register("later", model_path=str(tmp_path / "later"), memory_gib=4, wait=False)
    await node.instance_when("later", status="ERROR")
    model_folder(tmp_path / "staging", QWEN_SMALL, GIB)
    (tmp_path / "staging").rename(tmp_path / "later")
    await node.running("later")
    assert [each["model"] for each in await node.events("start_failed")] == ["m", "later"]

    (tmp_path / "draft").symlink_to(folder)

    await node.running("m")


async def flag_of(node, alias, flag):
    assert (await node.chat(alias)).status == 200
    return value_of((await node.engine(alias))["argv"], flag)


async def test_a_second_start_stays_within_its_share_although_the_first_estimate_left_out_the_graphs(host, folder):
    node = await host()
    await node.register("m", model_path=folder, memory_gib=20, args=["--fake-graphs-gib=1"])
    await node.admin("m", "sleep", {"level": 3})

    assert round(int(await flag_of(node, "m", "--kv-cache-memory-bytes")) / GIB, 1) == 20 - 1 - 0.5 - 1
    assert node.violations() == ""


async def test_a_start_that_runs_short_after_its_graphs_gets_a_larger_share(host, folder):
    node = await host()
    await node.register("m", model_path=folder, args=["--fake-graphs-gib=7"])
    failures = await node.events("crashed", "start_failed")
    assert failures and all("The next start gets a larger share" in each["message"] for each in failures)


async def test_stored_measurements_from_vllms_estimate_are_dropped(host, folder):
    node = await host()
    await node.register("m", model_path=folder)
    await node.call("DELETE", "/admin/models/m")
    await node.exit(signal.SIGTERM)
    stored = json.loads((file := node.state_dir / "measurements.json").read_text())
    [[measurement]] = stored["data"]["models"].values()
    del measurement["slots"]
    file.write_text(json.dumps(stored))
    await node.start()

    reason = (await plan(node, model_path=folder, fake=True))["reason"]
    assert "weights (measured)" in reason and "overhead (measured)" not in reason


async def test_each_start_gets_a_seed_of_its_own_unless_the_spec_gives_one(host, tmp_path):
    node = await host()
    (config := tmp_path / "vllm.yaml").write_text("seed: 5\n")
    for alias, args in {"m": [], "flag": ["--seed", "5"], "file": ["--config", str(config)]}.items():
        await node.register(alias, args=args)
    first = await flag_of(node, "m", "--seed")
    await node.admin("m", "sleep", {"level": 3})

    assert await flag_of(node, "m", "--seed") not in (None, first)
    assert [await flag_of(node, alias, "--seed") for alias in ("flag", "file")] == ["5", None]


async def test_a_capacity_beyond_what_the_engine_was_started_for_replaces_it(host):
    node = await host()
    [before] = (await node.register("m", capacity=8))["instances"]
    for capacity in (2, 8):
        await node.call("PATCH", "/admin/models/m", {"capacity": capacity})
        assert (await node.instance_when("m", capacity=capacity))["pid"] == before["pid"]

    await node.call("PATCH", "/admin/models/m", {"capacity": 64})

    await node.model_when("m", lambda model: before["id"] not in [each["id"] for each in model["instances"]])
    assert await flag_of(node, "m", "--max-num-seqs") == "64"


async def test_a_model_without_sleep_mode_is_unloaded_in_place_of_sleeping(host):
    node = await host(sleep={"min_awake_s": 0})
    [before] = (await node.register("m", memory_gib=20))["instances"]
    await node.call("PATCH", "/admin/models/m", {"sleep": {"enabled": False}})
    await node.model_when("m", lambda model: before["id"] not in [each["id"] for each in model["instances"]])
    assert await flag_of(node, "m", "--enable-sleep-mode") is None

    await node.register("rival", memory_gib=20)

    assert (await node.instance("m"))["level_name"] == "UNLOADED"
    assert (await node.chat("m")).status == 200 and node.violations() == ""


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_with_an_embedding_model_is_told_what_the_model_can_do(host, stream):
    node = await host()
    await node.register("m", args=["--fake-task=embed"])
    reply = await node.chat("m", stream=stream)
    assert reply.error == (400, "invalid_request") and "It is for embeddings" in reply.message


async def test_a_capacity_with_which_the_engine_cannot_start_is_rolled_back(host, tmp_path, folder):
    script = 'case "$*" in *"--max-num-seqs 64"*) echo "ValueError: Value error, too many"; exit 1;; esac'
    node = await host(vllm=behind(tmp_path, script))
    await node.register("m", fake=False, model_path=folder, memory_gib=20, capacity=8)

    await node.call("PATCH", "/admin/models/m", {"capacity": 64})

    assert (await node.model_when("m", lambda model: model["rolled_back"]))["capacity"] == 8
    assert (await node.chat("m")).status == 200
