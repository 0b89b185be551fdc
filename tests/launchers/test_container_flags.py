"""A container's command line. No GPU is needed for that."""

import pytest

from poold.devices import nvidia
from poold.domain import codec
from poold.engines.base import Container
from poold.engines.command import AnyServer
from poold.engines.vllm.config import VllmConfig
from poold.engines.vllm.engine import Vllm
from poold.launchers.container import ContainerRuntime
from poold.launchers.container_flags import own_flags
from poold.models.spec import ModelSpec


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        ("Docker version 28", '--gpus "device=1,3"'),
        ("podman version 5", "--device=nvidia.com/gpu=1 --device=nvidia.com/gpu=3"),
    ],
)
async def test_a_container_gets_only_its_own_gpus(version, flags):
    runtime = ContainerRuntime(("sh", "-c", f"echo {version}", "docker"), ("--ipc=host",), {"HF_TOKEN": "hf_secret"})
    container = Container(image="org/image", has_program=False, uses_hub=True)
    gpus = nvidia.container_flags([1, 3], is_podman=await runtime.is_podman())
    argv, env = await runtime.run_command(container, ["--flag"], nvidia.container_env("1,3", are_real=True), gpus)
    own = "--network=host --log-driver=none --pids-limit=-1 --security-opt=label=disable --env HF_TOKEN"
    assert " ".join(argv[4:]) == f"run {own} --env CUDA_DEVICE_ORDER {flags} --ipc=host org/image --flag"
    assert env == {"HF_TOKEN": "hf_secret", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def test_the_hosts_own_flags_win():
    given = ["--net=bridge", "--log-driver", "journald", "--shm-size=1g", "--pids-limit=9"]
    assert list(own_flags([*given, "--security-opt", "label=type:engine_t"])) == []
    assert list(own_flags([*given, "--security-opt=no-new-privileges"])) == ["--security-opt=label=disable"]


@pytest.mark.parametrize(
    ("fields", "gets_token"),
    [
        ({"model_path": "/m", "args": ["--chat-template", "/t.jinja", "--dtype", "half"]}, False),
        ({"model_name": "org/m"}, True),
        ({"model_path": "/m", "args": ["--tokenizer", "org/m"]}, True),
        ({"model_path": "/m", "args": ["--speculative-config", '{"model": "org/draft"}']}, True),
        ({"model_path": "/m", "loras": {"a": "org/a"}}, True),
        ({"model_path": "/m", "engine": "command", "command": ["serve"], "image": "i", "memory_gib": 0}, False),
        ({"model_name": "org/m", "engine": "command", "command": ["serve"], "image": "i", "memory_gib": 0}, True),
    ],
)
async def test_only_a_container_that_may_download_gets_the_hosts_token(fields, gets_token, tmp_path):
    environ = {"HF_TOKEN": "hf_secret", "XDG_CACHE_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
    engine = AnyServer(None, environ) if "command" in fields else Vllm(VllmConfig(image="i"), environ)
    container = engine.container(codec.read_strictly({"alias": "m", **fields}, ModelSpec))
    argv, _ = await ContainerRuntime(("podman",), (), environ).run_command(container, ["serve"], {}, [])
    assert ("HF_TOKEN" in argv) == gets_token
