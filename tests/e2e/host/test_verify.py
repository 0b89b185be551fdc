"""`poold verify`, on fake engines."""

import signal

import pytest

from tests.support.commands import poold, running
from tests.support.waiting import until

pytestmark = pytest.mark.slow

SECRET = "hf_a_secret_token"


def outcomes(report):
    return {each["step"]: each["outcome"] for each in report["checks"]}


async def aliases(node):
    return set((await node.get("/info", role="worker"))["instances"])


async def test_a_sound_model_passes_and_the_pool_is_left_as_it_was(host):
    node = await host()
    pid = (await node.register("m", memory_gib=16, env={"HF_TOKEN": SECRET}))["instances"][0]["pid"]

    report = await poold(node, "verify")

    assert report.out.count(" ok") == 10 and SECRET not in report.out
    assert report.row("pause")[1] == "ok"
    assert report.row("residue")[4:] == ["1.20", "GiB", "1.50", "GiB"]
    assert report.row("pinned")[2:4] == ["not", "checked"]
    instance = await node.instance("m")
    assert (await aliases(node), instance["pid"], instance["sleep_level"]) == ({"m"}, pid, 0)


@pytest.mark.parametrize(
    ("flag", "failed"),
    [
        ("--fake-residue-gib=6", ["memory freed at level 1", "memory freed at level 2"]),
        ("--fake-broken-reload", ["wake from level 2"]),
        ("--fake-fail-wake", ["wake from level 1"]),
        (f"--fake-fail-start=ValueError:{SECRET}", ["start"]),
    ],
)
async def test_a_faulty_engine_is_caught(host, flag, failed):
    node = await host()
    fields = "fake=true", "memory_gib=8", f"args={flag}", f"env.HF_TOKEN={SECRET}"

    report = await poold(node, "verify", "trial", *fields, "--json", code=1)

    assert [step for step, outcome in outcomes(report.json).items() if outcome == "failed"] == failed
    assert SECRET not in report.out and not await aliases(node)


async def test_a_model_in_use_is_not_disturbed(host):
    node = await host()
    await node.register("m", memory_gib=16)
    await node.chat("m")
    assert "no room beside the models that are in use" in (await poold(node, "verify", "m", code=1)).err
    await poold(node, "verify", "m", "memory_gib=4")
    assert (await node.engine("m"))["sleeps"] == 0
    assert "Did you mean 'm'" in (await poold(node, "verify", "mm", code=2)).err


async def test_a_level_that_the_host_cannot_use_is_not_checked(host):
    node = await host(worker={"sleep_ram_gib": 1})
    found = outcomes((await poold(node, "verify", "trial", "fake=true", "memory_gib=8", "--json")).json)
    assert (found["sleep at level 1"], found["wake from level 2"]) == ("not checked", "ok")


@pytest.mark.parametrize("ended", ["command", "daemon"])
async def test_an_interrupted_trial_leaves_nothing_behind(host, ended):
    node = await host()
    with running(node, "verify", "trial", "fake=true", "args=--fake-start-s=600") as command:
        await until(node.recorded_pids)
        await (command.exit(signal.SIGINT) if ended == "command" else node.restart(signal.SIGKILL))
    await until(lambda: not node.records())
