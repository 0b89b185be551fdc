"""Real standbys and real forks, of a small stand-in for vLLM. tests/real has the same with vLLM itself."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.commands import poold
from tests.support.programs import program
from tests.support.stand_ins.small_vllm import SmallVllm
from tests.support.waiting import alive, children_with, until


@pytest.fixture
def vllm(tmp_path):
    return SmallVllm(tmp_path / "venv")


@pytest.fixture
def start(host, vllm, tmp_path):
    (weights := tmp_path / "weights").mkdir()
    (weights / "README.md").write_text("The fake engine reads nothing.")

    async def start(settings=None, **tables):
        node = await host(vllm={"python": vllm.python} | (settings or {}), **tables)

        async def add(alias, **fields):
            await node.register(alias, fake=False, model_path=str(weights), memory_gib=4, **fields)
            return (await node.engine(alias))["env"]

        node.add = add
        return node

    return start


def standbys(node):
    """A fork has its standby's command line, but not its parent."""
    return [each.pid for each in children_with("fork_server", node.daemon_pid())]


async def last_start(node):
    await until(lambda: node.events("started"))
    return (await node.events("started"))[-1]["message"]


async def start_again(node, alias):
    await node.admin(alias, "sleep", {"level": 3})
    assert (await node.chat(alias)).status == 200
    return (await node.engine(alias))["env"]


async def test_a_fork_has_its_own_session_log_and_environment(start):
    node = await start()
    first = await node.add("a", env={"FAKE_MINE": "only-for-model-a", "HF_HUB_OFFLINE": "1"})
    second = await node.add("b")

    assert (first["FAKE_FORKED"], second["FAKE_FORKED"], first["FAKE_MINE"]) == ("True", "True", "only-for-model-a")
    assert "FAKE_MINE" not in second and "HF_HUB_OFFLINE" not in second
    assert second["CUDA_VISIBLE_DEVICES"] == "0"
    [standby] = standbys(node)
    for alias in "ab":
        pid = (await node.instance(alias))["pid"]
        assert (os.getsid(pid), psutil.Process(pid).ppid()) == (pid, standby)
        assert Path(f"/proc/{pid}/fd/1").readlink().name.startswith(f"{alias}.")
    assert "from the standby" in await last_start(node)

    async def is_counted():
        return (await node.get("/info", role="worker"))["standby_bytes"] > 1_000_000

    await until(is_counted)


async def test_a_fork_outlives_its_standby_and_poold(start):
    node = await start()
    await node.add("m")
    pid, [standby] = (await node.instance("m"))["pid"], standbys(node)

    os.kill(standby, signal.SIGKILL)
    [replacement] = await until(lambda: [each for each in standbys(node) if each != standby])
    await node.restart(signal.SIGKILL)
    await until(lambda: not alive(replacement))

    assert (await node.chat("m")).status == 200
    instance = await node.instance("m")
    assert (instance["pid"], instance["crashes"]) == (pid, 0)
    assert (await start_again(node, "m"))["FAKE_FORKED"] == "True"
    assert await node.exit(signal.SIGTERM) == 0


async def test_the_exit_code_of_a_fork_is_reported(start):
    node = await start()
    await node.add("m")
    os.kill((await node.instance("m"))["pid"], signal.SIGKILL)
    [crash] = await until(lambda: node.events("crashed"))
    assert "was killed by SIGKILL" in crash["message"]


@pytest.mark.parametrize("name", ["VLLM_LOGGING_LEVEL", "LD_BIND_NOW", "PYTHONHASHSEED"])
async def test_a_variable_that_matters_at_import_gets_a_plain_launch(start, name):
    node = await start()
    env = await node.add("m", env={name: "1"})
    assert (env["FAKE_FORKED"], env["FAKE_LEVEL"]) == ("False", "1" if name.startswith("VLLM") else "None")
    assert f"by a plain launch, since its environment sets {name}" in await last_start(node)
    assert f"sets {name}" in (await poold(node, "logs", "m")).out


async def test_no_engine_is_forked_from_an_outdated_vllm(start, vllm):
    node = await start()
    await node.add("m")

    vllm.install("2.0")

    assert (await start_again(node, "m"))["FAKE_VERSION"] == "2.0"
    env = await start_again(node, "m")
    assert (env["FAKE_VERSION"], env["FAKE_FORKED"], len(standbys(node))) == ("2.0", "True", 1)
    assert await node.events("crashed") == []


DRIVER = "int cuDeviceGetCount(int *count) { *count = 1; return 0; }"
MODULE = "vllm/v1/engine/core.py"


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("vllm/utils/system_utils.py", "", "_maybe_force_spawn"),
        ("torch/__init__.py", "class cuda:\n    is_initialized = lambda: True\n", "initialised CUDA"),
        (MODULE, "import ctypes; ctypes.CDLL('{driver}')", "initialised CUDA"),
        (MODULE, "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", "started a thread"),
        (MODULE, "import os; os._exit(1)", "it has exited"),
    ],
    ids=["another vLLM", "PyTorch has CUDA", "a library has CUDA", "a thread", "a crash"],
)
async def test_a_standby_that_is_not_safe_to_fork_is_not_used(start, vllm, tmp_path, file, text, cause):
    driver = tmp_path / "libcuda.so.1"
    if "{driver}" in text:
        build = [program("gcc", "apt install gcc"), "-shared", "-xc", "-", "-Wl,-soname,libcuda.so.1", "-o", driver]
        subprocess.run(build, input=DRIVER, text=True, check=True)
    vllm.write(file, text.format(driver=driver))
    node = await start()

    assert (await node.add("m"))["FAKE_FORKED"] == "False"

    assert cause in await last_start(node)
    assert (standbys(node), (await node.instance("m"))["crashes"]) == ([], 0)


async def test_a_failed_fork_is_no_crash_of_the_model(start):
    node = await start(worker={"crash_limit": 1})
    assert (await node.add("m", env={"FAKE_FORK_BREAKS": "1"}))["FAKE_FORKED"] == "False"
    assert "a start from the standby has failed" in await last_start(node)
    assert await node.events("crashed", "crash_loop", "start_failed") == []
    assert (await node.add("other"))["FAKE_FORKED"] == "True"


async def test_a_reload_turns_the_standby_off_and_ends_it(start):
    node = await start()
    await node.add("m")
    node.write_config(vllm={"standby": False})
    assert (await node.post("/admin/reload")).status == 200
    await until(lambda: standbys(node) == [])
    assert (await start_again(node, "m"))["FAKE_FORKED"] == "False"
