"""Engines in real podman containers, and real llama-server as a command."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from poold.domain import codec
from poold.launchers.base import Handle
from poold.launchers.container import ContainerLauncher
from tests.e2e.servers.conftest import IMAGE, ONE_GPU, command
from tests.support.commands import poold
from tests.support.podman import registry
from tests.support.pool import ROOT, processes_in
from tests.support.programs import program
from tests.support.real import write_adapter
from tests.support.stand_ins import any_server
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, model_folder
from tests.support.stand_ins.models.tiny_gguf import write_model
from tests.support.stand_ins.stranger import as_stranger
from tests.support.waiting import alive, until

pytestmark = pytest.mark.slow

SECRET = "a-secret,with=signs\nand two lines"


async def test_llama_server_as_a_command_and_in_containers_takes_turns_is_adopted_and_leaves_nothing(
    nodes, podman, tmp_path
):
    server = os.path.realpath(program("llama-server", "run scripts/install-llama-cpp"))
    podman.add_image("localhost/llama", server)
    weights = str(write_model(tmp_path / 'tiny, "odd": name.gguf'))
    argv = [server, "--model", "{model}", "--port", "{port}", "--ctx-size", "256"]
    each = {"model_path": weights, "memory_gib": 10, "min_replicas": 0}
    models = {
        "plain": each | {"engine": "command", "command": argv},
        "boxed": each | {"engine": "command", "command": argv, "image": IMAGE},
        "native": each | {"runtime": "boxed"},
    }
    runtimes = {"runtimes": {"boxed": {"image": "localhost/llama"}}}
    node = await nodes(**ONE_GPU, containers=podman.config, llamacpp=runtimes, models=models, env={"HF_TOKEN": "hf_x"})
    podman.run("create", "--name", "poold-0123456789abcdef", IMAGE, "/bin/true")

    async def complete(model):
        return (
            await node.post("/v1/completions", {"model": model, "prompt": "Hi", "max_tokens": 4, "temperature": 0})
        ).text

    await complete("native")
    (container,) = set(podman.containers()) - {"poold-0123456789abcdef"}
    assert "HF_TOKEN" not in psutil.Process(podman.pid_of(container)).environ()
    assert len({await complete(model) for model in ("native", "plain", "boxed")}) == 1
    assert (await node.instance("native"))["level_name"] == "UNLOADED"
    (container,) = set(podman.containers()) - {"poold-0123456789abcdef"}
    pids = [*sorted(node.recorded_pids()), podman.pid_of(container)]

    await node.restart(signal.SIGKILL)
    assert await complete("plain") == await complete("boxed")
    assert [*sorted(node.recorded_pids()), podman.pid_of(container)] == pids
    assert len(await node.events("adopted")) == 2
    assert "listening" in (await poold(node, "logs", "boxed")).out

    await node.exit(signal.SIGKILL)
    await poold(node, "stop-engines")
    assert podman.containers() == ["poold-0123456789abcdef"]
    assert not any(map(processes_in, pids))


async def test_a_container_gets_its_files_and_secrets_and_goes_with_its_client(nodes, podman, tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    (tmp_path / "blob").write_text("weights")
    (folder / "model.bin").symlink_to("../blob")
    (tmp_path / "private").write_text("not for the container")
    words = "{model}/model.bin", str(tmp_path / "private")
    spec = command(*words, image=IMAGE, model_path=str(folder), env={"TOKEN": SECRET, "PATH": "/opt/bin"})
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "OF_THE_HOST": "1"}
    node = await nodes(env=env, containers=podman.config, models={"any": spec})
    reply = await node.chat("any")
    assert reply["files"] == {f"{folder}/model.bin": "weights"}
    assert (reply["env"]["TOKEN"], reply["env"]["PATH"], reply["env"].get("OF_THE_HOST")) == (SECRET, "/opt/bin", None)
    (client,), (container,) = node.recorded_pids(), podman.containers()
    assert "a-secret" not in str(psutil.Process(client).cmdline())

    server = podman.pid_of(container)
    handle = codec.read(node.records()[0]["process"], Handle)
    running = await ContainerLauncher().adopt(handle, tmp_path / "unused.log")
    assert running.session == os.getsid(server) != client
    assert await running.ram_bytes() == pytest.approx(psutil.Process(server).memory_info().rss, rel=0.2)

    os.kill(client, signal.SIGKILL)
    await until(lambda: not alive(server))
    assert (await node.chat("any")).status == 200
    (container,) = podman.containers()
    server = podman.pid_of(container)
    await node.exit(signal.SIGKILL)
    os.kill(*node.recorded_pids(), signal.SIGKILL)
    await node.start()
    # A client that nobody has reaped yet is adopted, and its container then goes after poold is up.
    assert (await node.chat("any")).status == 200
    assert not alive(server) and container not in podman.containers()
    assert await node.exit(signal.SIGTERM) == 0
    assert podman.containers() == []


async def test_vllm_in_an_image_sleeps_and_wakes(nodes, podman):
    # The image's own path must stay, beside that of poold's middleware.
    podman.add_image("localhost/vllm", sys.executable, "-m", "poold.engines.fake_server", env=f"PYTHONPATH={ROOT}")
    spec = {"model_path": str(model_folder(nodes.folder / "model", QWEN_SMALL, 1000)), "runtime": "boxed"}
    node = await nodes(
        env={"XDG_CACHE_HOME": str(nodes.folder / "cache")},
        worker={"simulated_gpus": [24], "engine_sockets": True},
        containers=podman.config,
        vllm={"runtimes": {"boxed": {"image": "localhost/vllm"}}},
        models={"llm": spec},
    )
    before = (await node.chat("llm")).text
    assert await as_stranger(node, "llm", ["POST /sleep", "GET /health"]) == {"POST /sleep": 401, "GET /health": 401}
    assert (await node.admin("llm", "sleep", {"level": 1})).status == 200
    containers = podman.containers()
    assert (await node.chat("llm")).text == before
    assert podman.containers() == containers != []
    await poold(node, "models", "stop", "llm")
    await until(lambda: not podman.containers())


async def test_a_running_container_takes_another_adapter(nodes, podman, tmp_path):
    podman.add_image("localhost/vllm", sys.executable, "-m", "poold.engines.fake_server")
    first, second = (write_adapter(tmp_path / name, width=896, layers=1, seed=ord(name)) for name in "ab")
    (second / "adapter_model.safetensors").rename(blob := tmp_path / "blob")
    (second / "adapter_model.safetensors").symlink_to("../blob")
    node = await nodes(
        env={"XDG_CACHE_HOME": str(tmp_path / "cache")},
        worker={"simulated_gpus": [24]},
        containers=podman.config,
        vllm={"runtimes": {"boxed": {"image": "localhost/vllm"}}},
    )
    folder, env = model_folder(tmp_path / "model", QWEN_SMALL, 1000), {"PYTHONPATH": str(ROOT)}
    await node.register("llm", fake=False, model_path=folder, runtime="boxed", env=env, loras={"a": str(first)})
    (container,) = podman.containers()
    await poold(node, "models", "set", "llm", f"loras.b={second}")
    assert (await node.chat("b")).status == 200
    assert podman.containers() == [container]

    async with node.direct("GET", (await node.instance("llm"))["port"], "/v1/models") as listing:
        (loaded,) = [each["root"] for each in (await listing.json())["data"] if each["id"] == "b"]
    server = psutil.Process(podman.pid_of(container))
    assert Path(f"/proc/{server.pid}/root{loaded}/adapter_model.safetensors").read_bytes() == blob.read_bytes()
    kernels = server.environ()["FLASHINFER_WORKSPACE_BASE"]
    podman.run("exec", container, "/bin/touch", f"{kernels}/compiled")
    assert Path(kernels, "compiled").exists() and Path(kernels).is_relative_to(tmp_path / "cache")


async def test_a_pull_shows_its_progress_and_holds_no_gpu(nodes, podman, aiohttp_server, tmp_path):
    may_finish, architecture = asyncio.Event(), podman.run("info", "--format", "{{.Host.Arch}}").strip()
    host = f"127.0.0.1:{(await aiohttp_server(registry(architecture, may_finish))).port}"
    (file := tmp_path / "registries.conf").write_text(f'[[registry]]\nlocation = "{host}"\ninsecure = true\n')
    models = {name: command(image=f"{host}/{name}", memory_gib=16) for name in ("server", "absent")}
    models["wrong"] = command(image=IMAGE, command=["/no/server"], memory_gib=1, min_replicas=0)
    models["llm"] = {"fake": True, "memory_gib": 16, "min_replicas": 0}
    node = await nodes(
        **ONE_GPU, env={"CONTAINERS_REGISTRIES_CONF": str(file)}, containers=podman.config, models=models
    )
    await node.instance_when("server", detail=lambda detail: f"pulling {host}/server: " in (detail or ""), held_bytes=0)
    assert (await node.chat("llm")).status == 200
    may_finish.set()
    assert (await node.chat("server")).status == 200
    absent = (await node.chat("absent")).message
    assert f"The image {host}/absent cannot be pulled" in absent and "manifest unknown" in absent
    assert "/no/server" in (await node.chat("wrong")).message
    assert len(podman.containers()) == 1


async def test_a_command_in_a_container_sees_only_its_own_socket(nodes, podman):
    argv = [sys.executable, any_server.__file__, "{socket}"]
    models = {"boxed": command(command=argv, image=IMAGE), "plain": command(command=argv)}
    node = await nodes(containers=podman.config, models=models)
    assert [(await node.chat(alias)).text for alias in models] == ["from any server"] * 2
    root = f"/proc/{podman.pid_of(podman.containers()[0])}/root"
    seen = {each["assignment"]["spec"]["alias"]: Path(root + each["socket"]).exists() for each in node.records()}
    assert seen == {"boxed": True, "plain": False}
    assert await node.exit(signal.SIGTERM) == 0


async def test_a_host_without_a_runtime_says_so(nodes, tmp_path):
    node = await nodes(**ONE_GPU, env={"PATH": str(tmp_path)}, models={"any": command(image=IMAGE, memory_gib=4)})
    assert "it has neither docker nor podman" in (await node.chat("any")).message
    assert (await node.instance("any"))["held_bytes"] == 0


async def test_an_image_whose_program_is_vllm_serve_gets_the_model_without_a_flag(nodes, podman):
    podman.add_image("localhost/serve", sys.executable, "-m", "poold.engines.fake_server", "serve")
    folder = model_folder(nodes.folder / "model", QWEN_SMALL, 1000)
    node = await nodes(
        env={"XDG_CACHE_HOME": str(nodes.folder / "cache")},
        containers=podman.config,
        vllm={"image": "localhost/serve"},
        models={"llm": {"model_path": folder, "env": {"PYTHONPATH": str(ROOT)}}},
    )
    await node.running("llm")
    assert (await node.engine("llm"))["argv"][:2] == ["serve", folder]
    await poold(node, "models", "stop", "llm")
    await until(lambda: not podman.containers())
