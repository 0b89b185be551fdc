"""Engines that fail to start, crash, hang or meet a stranger on their port."""

import asyncio
import os
import signal
import socket
import sys

import pytest

from poold.util.own_module import own_module
from tests.support.pool import processes_in
from tests.support.stand_ins.hub import Hub
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, QWEN_SMALL_BYTES, model_folder
from tests.support.waiting import alive, free_ports, until

FAKE_AS_VLLM = {"command": list(own_module("poold.engines.fake_server"))}


def flag(state, name):
    return state["argv"][state["argv"].index(name) + 1]


def vllm_install(folder, module):
    """A Python path on which `vllm` has only `module`, and that is the fake engine."""
    path = folder / "vllm" / f"{module.replace('.', '/')}.py"
    path.parent.mkdir(parents=True)
    (folder / "vllm/__init__.py").touch()
    path.write_text(
        "import sys\nfrom poold.engines.fake_server.__main__ import main\n"
        "args = sys.argv[1:]\nmain(['--model', *args[1:]] if args[0] == 'serve' else args)\n"
    )
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{folder}:$PYTHONPATH" exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    return {"python": str(python)}


async def test_an_engine_gets_its_gpus_its_flags_and_none_of_poolds_secrets(host):
    secrets = {"POOLD_CLUSTER_TOKEN": "token-from-env", "LISTEN_FDNAMES": "x", "VLLM_API_KEY": "key"}
    node = await host((24, 24, 24, 24), env=secrets, cluster={"token": "token-from-env"})
    model = await node.register(
        "m", gpu_id="3, 0,2", memory_gib=12, max_model_len=999, env={"HF_TOKEN": "hf_secret_value"}
    )

    state = await node.engine("m")
    assert model["gpu_id"] == model["instances"][0]["gpu_id"] == state["env"]["CUDA_VISIBLE_DEVICES"] == "0,2,3"
    flags = ("--tensor-parallel-size", "--gpu-memory-utilization", "--host", "--max-model-len", "--served-model-name")
    assert [flag(state, each) for each in flags] == ["3", "0.5", "127.0.0.1", "999", "m"]
    assert "--enable-sleep-mode" in state["argv"]
    assert (state["env"]["CUDA_DEVICE_ORDER"], state["env"]["VLLM_NO_USAGE_STATS"]) == ("PCI_BUS_ID", "1")
    assert "HF_TOKEN" in state["env"]
    assert not secrets.keys() & state["env"].keys()
    assert model["env"] == {"HF_TOKEN": "***"}
    assert "hf_secret_value" not in node.log + (await node.get("/info", role="worker")).body.decode()


async def test_runtimes_choose_the_install_and_vllm_serve_is_used_where_the_module_is_gone(host, tmp_path):
    old = vllm_install(tmp_path / "old", "entrypoints.openai.api_server")
    new = vllm_install(tmp_path / "new", "entrypoints.cli.main")
    node = await host(vllm=new | {"runtimes": {"old": old}})
    path = model_folder(tmp_path / "model", QWEN_SMALL, QWEN_SMALL_BYTES)
    await node.register("old", fake=False, model_path=path, runtime="old")
    await node.register("new", fake=False, model_path=path)

    async def launched_with(alias):
        return (await node.get(f"/admin/logs/{alias}"))["lines"][0]["text"]

    assert f"{old['python']} -m vllm.entrypoints.openai.api_server --model {path} " in await launched_with("old")
    assert f"{new['python']} -m vllm.entrypoints.cli.main serve {path} " in await launched_with("new")
    waiting = await node.register("other", fake=False, model_path=path, runtime="absent", wait=False)
    assert (waiting["status"], "has no runtime 'absent'" in waiting["error"]) == ("PENDING", True)


@pytest.mark.parametrize(
    ("task", "path"),
    [("generate", "/v1/chat/completions"), ("embed", "/v1/embeddings"), ("transcribe", "/v1/audio/transcriptions")],
)
async def test_the_warm_up_suits_the_models_task(host, task, path):
    node = await host()
    await node.register("m", args=[f"--fake-task={task}"])
    assert (await node.engine("m"))["probes"] >= 1
    assert (await node.instance("m"))["warm_up_path"] == path


async def test_a_request_for_a_model_that_is_still_starting_waits_for_it(host):
    node = await host()
    assert (await node.register("m", args=["--fake-start-s=1"], wait=False))["status"] == "STARTING"
    assert (await node.chat("m")).status == 200


@pytest.mark.parametrize("status", ["RUNNING", "STARTING"])
async def test_the_children_of_a_killed_api_server_are_gone_before_the_restart(host, status):
    node = await host()
    await node.register("m", memory_gib=20, args=["--fake-start-s=1.5"], wait=False)
    pid = (await node.instance_when("m", status=status, pid=bool))["pid"]
    family = await until(lambda: len(members := processes_in(pid)) == 2 and members)

    os.kill(pid, signal.SIGKILL)

    await node.instance_when("m", pid=lambda new: new not in (None, pid))
    assert not any(map(alive, family))
    assert (await node.chat("m")).status == 200


async def test_a_request_that_meets_a_crash_waits_for_the_restart(host):
    node = await host()
    await node.register("m")
    expected = (await node.chat("m")).text
    request = asyncio.create_task(node.chat("m", fake={"first_token_ms": 1500}))
    os.kill((await node.engine_when("m", running=1))["core_pid"], signal.SIGKILL)
    assert (await request).text == expected


@pytest.mark.parametrize("busy", [True, False])
async def test_a_frozen_engine_is_replaced_although_it_says_that_it_is_healthy(host, busy):
    node = await host(worker={"hang_timeout_s": 1.5})
    await node.register("m")
    pid = (await node.instance("m"))["pid"]
    os.kill((await node.engine("m"))["core_pid"], signal.SIGSTOP)
    if busy:
        assert (await node.chat("m")).status == 200
    await node.instance_when("m", status="RUNNING", pid=lambda new: new != pid)
    assert processes_in(pid) == []
    assert "The engine hung" in node.log


@pytest.mark.slow
async def test_an_engine_with_a_slow_health_route_is_left_alone_while_tokens_flow(host):
    node = await host(worker={"hang_timeout_s": 1.5})
    await node.register("m", args=["--fake-health-s=2.5"])
    pid = (await node.instance("m"))["pid"]
    stream = await node.stream("m", max_tokens=50, fake={"token_ms": 100})
    assert (await node.chat("m", fake={"status": 500})).error == (502, "engine_failed")
    assert ((await stream.rest()).errors, (await node.instance("m"))["pid"]) == ([], pid)


async def test_a_crash_loop_ends_in_error_gives_everything_back_and_survives_a_restart(host):
    node = await host(worker={"crash_limit": 3})
    await node.register("m", memory_gib=20, args=["--fake-fail-start=KeyError: 'lm_head'"], wait=False)

    reply = await node.chat("m")

    assert reply.error == (502, "engine_failed")
    assert "KeyError: 'lm_head'" in reply.message
    failed = {"status": "ERROR", "crashes": 3, "pid": None, "port": None, "held_bytes": 0}
    assert "lm_head" in (await node.instance_when("m", **failed))["log_excerpt"]
    await node.restart(signal.SIGTERM)
    await node.instance_when("m", timeout=0, **failed)
    assert (await node.register("other", memory_gib=20))["vllm_port"] == node.config["worker"]["engine_ports"][0]

    await node.post("/admin/models/load", {"model_id": "m"})
    await until(lambda: node.log.count("is given up") == 2)
    await node.call("PATCH", "/admin/models/m", {"args": []})
    assert (await node.chat("m")).status == 200


async def test_what_cannot_work_is_an_error_in_one_sentence_and_is_not_tried_again(host, aiohttp_server, tmp_path):
    hub = await Hub.serve(aiohttp_server, tmp_path)
    installed = vllm_install(tmp_path / "install", "entrypoints.openai.api_server")
    node = await host(
        env=hub.environ,
        worker={"start_timeout_s": 3},
        vllm=installed | {"runtimes": {"bare": {"python": sys.executable}}},
        models={
            "typo": {"model_name": "org/typo"},
            "gated": {"model_name": "org/gated"},
            "no-vllm": {"model_name": "org/open", "runtime": "bare"},
            "flag": {"fake": True, "args": ["--fake-nonsense"]},
            "slow": {"fake": True, "args": ["--fake-start-s=600"]},
            "huge": {"fake": True, "memory_gib": 100},
        },
    )
    causes = {
        "typo": "Hugging Face has no model 'org/typo'",
        "gated": "'org/gated' is a gated model",
        "no-vllm": "vLLM is not installed for",
        "flag": "unrecognized arguments: --fake-nonsense",
        "slow": "not ready within start_timeout_s",
        "huge": "needs 100.0 GiB, and 23.5 GiB is available",
    }
    for alias, cause in causes.items():
        model = await node.model_when(alias, lambda model: model["status"] == "ERROR")
        assert cause in model["error"]
        assert "\n" not in model["error"]
        assert cause in (await node.chat(alias)).message
    assert len(await node.events("start_failed")) == 5
    assert (await node.events("crashed"), node.recorded_pids()) == ([], [])


async def test_a_download_shows_its_progress_and_takes_no_gpu(host, aiohttp_server, tmp_path):
    hub = await Hub.serve(aiohttp_server, tmp_path)
    hub.may_finish.clear()
    node = await host(env=hub.environ, vllm=FAKE_AS_VLLM)
    await node.register("resident", memory_gib=20)
    await node.register("new", fake=False, model_name="org/open", memory_gib=20, wait=False)
    request = asyncio.create_task(node.chat("new"))

    await node.instance_when(
        "new", detail=lambda detail: (detail or "").startswith("downloading: 4"), queued_requests=1
    )
    assert (await node.instance("resident"))["level_name"] == "ACTIVE"
    hub.may_finish.set()
    assert (await request).status == 200


async def test_a_path_that_appears_late_is_picked_up_and_sized(host, tmp_path):
    node = await host()
    await node.register("m", model_path=str(tmp_path / "nfs"), gpu_id=0, wait=False)
    assert "does not exist" in (await node.model_when("m", lambda model: model["status"] == "ERROR"))["error"]
    model_folder(tmp_path / "staging", QWEN_SMALL, QWEN_SMALL_BYTES)
    (tmp_path / "staging").rename(tmp_path / "nfs")
    await node.running("m")
    assert float(flag(await node.engine("m"), "--gpu-memory-utilization")) == pytest.approx(0.168, abs=0.002)


async def test_ten_starts_get_ten_ports_and_a_stranger_on_one_gets_no_traffic(nodes):
    node = await nodes()
    with socket.create_server(("127.0.0.1", node.config["worker"]["engine_ports"][0])) as stranger:
        models = await asyncio.gather(*(node.register(f"m{number}") for number in range(10)))
        assert len({model["vllm_port"] for model in models} - {stranger.getsockname()[1]}) == 10
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


async def test_a_stranger_who_takes_the_port_during_the_start_gets_no_traffic(nodes):
    node = await nodes()
    await node.register("m", args=["--fake-start-s=2"], wait=False)
    port = (await node.instance_when("m", pid=bool))["port"]
    with socket.create_server(("127.0.0.1", port)) as stranger:
        assert (await node.chat("m")).status == 200
        assert (await node.instance("m"))["port"] != port
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


async def test_gpu_ports_give_each_gpu_its_first_port(host):
    base = free_ports(16)[0]
    node = await host((24, 24), worker={"gpu_ports": {"base_port": base, "port_offset": 7}})
    models = [await node.register(f"m{at}", gpu_id=gpus) for at, gpus in enumerate(("1", "0,1", "0", "1"))]
    assert [model["vllm_port"] - base for model in models] == [7, 0, 1, 8]


async def test_running_out_of_ports_is_reported(nodes):
    node = await nodes(engine_ports=1)
    await node.register("first")
    await node.register("second", wait=False)
    assert "widen engine_ports" in (await node.model_when("second", lambda model: model["error"]))["error"]


@pytest.mark.slow
async def test_an_engines_log_is_kept_within_its_limit(nodes):
    node = await nodes(worker={"max_log_mb": 0.01})
    await node.register("m")
    [log] = (node.state_dir / "logs").iterdir()
    with log.open("a") as file:
        file.write("noise\n" * 100_000)
    await until(lambda: sum(path.stat().st_size for path in log.parent.iterdir()) <= 0.01 * 2**20)


async def test_a_frozen_engine_is_replaced_although_its_front_keeps_answering(host):
    node = await host(worker={"hang_timeout_s": 2})
    pid = (await node.register("m"))["instances"][0]["pid"]
    os.kill((await node.engine("m"))["core_pid"], signal.SIGSTOP)

    async def replaced():
        await node.post("/tokenize", {"model": "m", "prompt": "Hi"})
        return (await node.instance("m"))["pid"] != pid

    await until(replaced)


async def test_vllm_chooses_the_context_if_poolds_estimate_was_too_long_but_not_if_the_users_was(host, tmp_path):
    wrapper = tmp_path / "short-of-cache"
    wrapper.write_text(
        '#!/bin/sh\ncase "$*" in *"--max-model-len -1"*) exec "$@";; esac\n'
        "echo 'ValueError: 4 GiB KV cache is needed, which is larger than the available KV cache memory'; exit 1\n"
    )
    wrapper.chmod(0o755)
    node = await host(vllm={"command": [str(wrapper), *FAKE_AS_VLLM["command"]]})
    path = model_folder(tmp_path / "model", QWEN_SMALL, 1000)
    await node.register("set", fake=False, model_path=path, max_model_len=4096, wait=False)
    assert (await node.register("estimated", fake=False, model_path=path))["instances"][0]["allocation"][
        "max_model_len"
    ] == -1
    assert "lower max_model_len" in (await node.model_when("set", lambda model: model["status"] == "ERROR"))["error"]


@pytest.mark.parametrize(
    ("complaint", "remedy", "chosen"),
    [
        (
            "max_num_seqs (256) exceeds available Mamba cache blocks (62).",
            "--max-num-seqs 62",
            {"args": ["--max-num-seqs=256"]},
        ),
        (
            "Free memory on device cuda:0 (6.25/24.0 GiB) on startup is less than desired (0.3, 7.2 GiB).",
            "--gpu-memory-utilization 0.2500",
            {"memory_gib": 7.2},
        ),
    ],
)
async def test_the_next_start_takes_vllms_advice_unless_the_user_chose(host, tmp_path, complaint, remedy, chosen):
    wrapper = tmp_path / "particular"
    wrapper.write_text(
        f'#!/bin/sh\ncase "$*" in *"{remedy}") exec "$@";; esac\necho "ValueError: {complaint}"; exit 1\n'
    )
    wrapper.chmod(0o755)
    node = await host(vllm={"command": [str(wrapper), *FAKE_AS_VLLM["command"]]}, worker={"crash_limit": 2})
    path = model_folder(tmp_path / "model", QWEN_SMALL, 1000)

    await node.register("set", fake=False, model_path=path, wait=False, **chosen)
    await node.register("estimated", fake=False, model_path=path)

    assert (await node.chat("estimated")).text
    assert complaint in (await node.model_when("set", lambda model: model["status"] == "ERROR"))["error"]
