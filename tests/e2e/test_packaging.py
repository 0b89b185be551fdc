"""Each way to install poold gives one that serves a model, away from the checkout."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.support.pool import ROOT
from tests.support.programs import program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("packaging")]

# Node would otherwise point the daemon at the checkout.
AWAY = {"PYTHONPATH": ""}


def run(*command, cwd, env=AWAY):
    ran = subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def bare_environment(folder):
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    return folder / "bin"


def pip_install(folder, requirement):
    programs = bare_environment(folder)
    pip = [sys.executable, "-m", "pip", "--python", programs / "python"]
    run(*pip, "install", "--quiet", "--no-compile", requirement, cwd=folder)
    return programs / "poold"


def from_wheel(folder, repository):
    run("git", "clone", "--quiet", repository, "clone", cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone", cwd=folder)
    [wheel] = folder.glob("poold-*.whl")
    shutil.rmtree(folder / "clone")
    return pip_install(folder / "env", wheel)


def from_git(folder, repository):
    return pip_install(folder / "env", f"git+{repository.as_uri()}")


def as_binary(folder, repository):
    run("make", "binary", f"PYTHON={sys.executable}", f"BINARY={folder}/poold", cwd=repository)
    return folder / "poold"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """All three are made from what a commit would hold."""
    for name in ("git", "make"):
        program(name, f"install {name}")
    repository = tmp_path_factory.mktemp("repository")
    for folder in ("poold", "scripts"):
        shutil.copytree(ROOT / folder, repository / folder)
    for file in ("setup.cfg", "pyproject.toml", "README.md", "Makefile", ".gitignore"):
        shutil.copy(ROOT / file, repository)
    committer = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*committer, "commit", "--message=test"]):
        run("git", *step, cwd=repository)
    # Reading an index is most of pip's work, so that is done once.
    wheels = tmp_path_factory.mktemp("wheels")
    run(sys.executable, "-m", "pip", "download", "--dest", wheels, ".[tracing]", "shiv", "setuptools", cwd=repository)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    with patch.dict(os.environ, offline), ThreadPoolExecutor() as threads:
        ways = (from_wheel, from_git, as_binary)
        made = {way: threads.submit(way, tmp_path_factory.mktemp(way.__name__), repository) for way in ways}
    shutil.rmtree(repository)
    return made


async def serves_a_model_and_the_dashboard(router, worker):
    [instance] = (await router.register("m", fake_response="It works."))["instances"]
    assert (await router.chat("m")).text == "It works."
    assert instance["worker_id"] == worker.name
    assert str(ROOT) not in Path(f"/proc/{instance['pid']}/cmdline").read_text().split("\0")

    page = await router.get("/")
    folder = re.search(r'src="[./]*([^"]*)main\.js"', page.body.decode())[1]
    static = ROOT / "poold/dashboard/static"
    for file in set(static.rglob("*.*")) - {static / "index.html"}:
        assert (await router.get(f"/{folder}{file.relative_to(static)}")).body == file.read_bytes(), file


@pytest.mark.parametrize("way", [from_wheel, from_git])
async def test_pip_installs_one_that_serves(installed, nodes, way):
    command = installed[way].result()

    node = await nodes(command=[command], env=AWAY)

    await serves_a_model_and_the_dashboard(node, node)
    assert "RUNNING" in run(command, "status", cwd=node.folder)


async def test_the_binary_runs_every_role_on_a_host_with_only_python(installed, nodes, tmp_path):
    binary = installed[as_binary].result()
    programs = bare_environment(tmp_path / "python")
    # A host may have other versions of poold's libraries.
    [packages] = tmp_path.glob("python/lib/python*/site-packages")
    (packages / "aiohttp.py").write_text("raise ImportError('This is the one of the host.')")
    host = {"command": [binary], "env": AWAY | {"PATH": str(programs), "SHIV_ROOT": str(tmp_path / "unpacked")}}

    manager = await nodes(role="manager", **host)
    joining = {"cluster": {"managers": [manager.url("manager")]}}
    router, worker = await asyncio.gather(*(nodes(role=role, **host, **joining) for role in ("router", "worker")))

    await serves_a_model_and_the_dashboard(router, worker)
    assert "RUNNING" in run(binary, "status", cwd=router.folder, env=host["env"])
