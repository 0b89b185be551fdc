"""A real container must read what a process on the host reads."""

import subprocess
from pathlib import Path

import pytest

from poold.domain.failures import EngineFailure
from poold.engines.base import Container
from poold.engines.flags import paths_in
from poold.launchers.container import ContainerRuntime
from poold.launchers.container_flags import mount_flags
from tests.support.podman import own_podman

SNAPSHOT = "hub/models--m/snapshots/abc"
TREE = {
    "private": "not for the container",
    "hub/blobs/aa/other": "another model's",
    "hub/blobs/aa/shared": "weights",
    "hub/models--m/blobs/1": "pooling",
    "hub/models--m/blobs/2": Path("../../blobs/aa/shared"),
    f"{SNAPSHOT}/1_Pooling/config.json": Path("../../../blobs/1"),
    f"{SNAPSHOT}/model.safetensors": Path("../../blobs/2"),
    f"{SNAPSHOT}/alias": Path("model.safetensors"),
    f"{SNAPSHOT}/2_Dense": Path("../../../../dense"),
    f"{SNAPSHOT}/through": Path("2_Dense/deep/../../absolute"),
    f"{SNAPSHOT}/detour": Path("../../../../unused/../absolute"),
    f"{SNAPSHOT}/dangling": Path("../nothing"),
    f"{SNAPSHOT}/loop": Path("loop"),
    f"{SNAPSHOT}/itself": Path(),
    "dense/deep/weights": Path("/absolute"),
    "absolute": "dense",
    "unused/private": "not for the container",
    "some/where/else/current": Path(f"/{SNAPSHOT}"),
    "a.gguf": Path("/hub/models--m/blobs/2"),
    "b.gguf": "adapter",
    "draft/config.json": "draft",
}
IN_THE_MODEL = ["1_Pooling/config.json", "model.safetensors", "alias", "2_Dense/deep/weights", "through", "detour"]


def write_tree(root, tree):
    for name, content in tree.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            path.symlink_to(f"{root}{content}" if content.is_absolute() else content)
        else:
            path.write_text(content)


@pytest.fixture(scope="module")
def podman():
    with own_podman() as made:
        made.add_image("localhost/bare")
        yield made


async def output_of(podman, argv, **needs):
    container = Container(image="localhost/bare", has_program=True, **needs)
    runtime = ContainerRuntime(tuple(podman.command), ("--rm", *podman.args), {"PATH": "/usr/bin:/usr/sbin"})
    argv, env = await runtime.run_command(container, argv, {}, [])
    return subprocess.run(argv, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("model", "cache"), [(SNAPSHOT, "cache"), (SNAPSHOT, "hub"), ("some/where/else/current", "cache")]
)
async def test_every_link_leads_to_the_same_file_and_nothing_else_is_seen(podman, tmp_path, model, cache):
    write_tree(tmp_path, TREE)
    args = ["--lora-scaled", f"{tmp_path}/a.gguf:0.5,{tmp_path}/b.gguf:1", f'{{"model": "{tmp_path}/draft"}}']
    wanted = [*(f"{model}/{name}" for name in IN_THE_MODEL), "a.gguf", "b.gguf", "draft/config.json"]
    hidden = ["private", "unused/private", *(["hub/blobs/aa/other"] if cache != "hub" else [])]
    result = await output_of(
        podman,
        ["/bin/grep", "", *(f"{tmp_path}/{name}" for name in wanted + hidden)],
        reads=(f"{tmp_path}/{model}/alias", f"{tmp_path}/{model}", *paths_in(args)),
        caches={"HF_HUB_CACHE": str(tmp_path / cache)},
    )
    expected = [f"{tmp_path}/{name}:{(tmp_path / name).read_text()}" for name in wanted]
    assert result.stdout.splitlines() == expected, result.stderr


def test_two_files_that_would_meet_at_one_path_are_refused(tmp_path):
    tree = {}
    for name in "ab":
        tree |= {f"{name}/x": name, f"{name}/m/x": Path("../x"), f"models/{name}": Path(f"../{name}/m")}
    write_tree(tmp_path, tree)
    with pytest.raises(EngineFailure, match="by their real paths"):
        mount_flags(Container(image="i", has_program=True, reads=(f"{tmp_path}/models/a", f"{tmp_path}/models/b")))


async def test_a_container_has_no_limit_on_its_processes(podman):
    result = await output_of(podman, ["/bin/cat", "/sys/fs/cgroup/pids.max", "/sys/fs/cgroup/pids/pids.max"])
    assert result.stdout == "max\n"


def test_a_link_to_a_program_of_the_host_does_not_replace_the_images_own(tmp_path):
    write_tree(tmp_path, {"model/config.json": "{}", "secret": "", "model/.git/hook": Path("/secret")})
    (tmp_path / "model/env/bin").mkdir(parents=True)
    (tmp_path / "model/env/bin/sh").symlink_to("/bin/sh")
    model = str(tmp_path / "model")
    flags = mount_flags(Container(image="image", has_program=False, reads=(model,)))
    assert [each for each in flags if "dst=" in each] == [f"type=bind,dst={model},src={model},ro=true"]
