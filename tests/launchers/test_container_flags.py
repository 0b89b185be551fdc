"""What real GPUs add to a container's command line. No GPU is needed for that."""

import pytest

from poold.engines.base import Container
from poold.launchers.container import ContainerRuntime


@pytest.mark.parametrize(
    ("version", "flags"),
    [
        ("Docker version 28", '--gpus "device=1,3"'),
        ("podman version 5", "--device=nvidia.com/gpu=1 --device=nvidia.com/gpu=3"),
    ],
)
async def test_a_container_gets_only_its_own_gpus(version, flags):
    runtime = ContainerRuntime(("sh", "-c", f"echo {version}", "docker"), ("--ipc=host",), {"HF_TOKEN": "hf_secret"})
    container = Container(image="org/image", has_program=False)
    argv, env = await runtime.run_command(container, ["--flag"], {"CUDA_VISIBLE_DEVICES": "1,3"}, [1, 3])
    own = "--network=host --log-driver=none --env HF_TOKEN"
    assert " ".join(argv[4:]) == f"run {own} {flags} --ipc=host org/image --flag"
    assert env == {"HF_TOKEN": "hf_secret"}
