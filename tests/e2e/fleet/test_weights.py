import asyncio
import sys

import pytest

from tests.support.commands import poold
from tests.support.stand_ins.hub import COMMIT
from tests.support.waiting import until

pytestmark = pytest.mark.slow

MIB_IN_GIB = 1024


async def held(node):
    return {each["source"]: each for each in (await node.get("/admin/weights"))["weights"]}


async def test_only_what_poold_downloaded_and_nothing_needs_is_removed(nodes, hub, hub_host, tmp_path):
    tables = hub_host()
    by_hand = "import huggingface_hub as hub; hub.hf_hub_download('org/open-theirs', 'model.safetensors')"
    assert await (await asyncio.create_subprocess_exec(sys.executable, "-c", by_hand, env=tables["env"])).wait() == 0
    node, neighbour = await asyncio.gather(nodes("host", **tables), nodes("neighbour", **tables))
    await poold(node, "models", "add", "org/open", "--alias", "m")
    await poold(node, "models", "sleep", "m")

    hub.may_finish.clear()
    await poold(node, "weights", "pull", "org/open-ahead", "--no-wait")

    async def progresses():
        return "downloading" in (await poold(node, "weights")).out

    await until(progresses)
    hub.may_finish.set()
    assert "is on host" in (await poold(node, "weights", "pull", "org/open-ahead")).out
    assert "has no model 'org/nothing'" in (await poold(node, "weights", "pull", "org/nothing", code=1)).err
    row = (await held(node))["org/open"]
    assert (row["worker_id"], row["revision"], row["models"], row["downloaded"]) == ("host", COMMIT, ["m"], True)
    assert row["bytes"] > len(hub.WEIGHTS)

    assert "since 'm' needs it" in (await poold(node, "weights", "rm", "m", code=1)).err
    assert "shares the cache" in (await poold(neighbour, "weights", "rm", "org/open", code=1)).err
    assert "poold has not downloaded it" in (await poold(node, "weights", "rm", "org/open-theirs", code=1)).err
    await poold(node, "models", "stop", "m")
    await node.model_when("m", lambda model: not model["instances"])
    assert [each["source"] for each in (await poold(node, "weights", "prune", "--json")).json["weights"]] == [
        "org/open-ahead"
    ]
    await poold(node, "weights", "rm", "org/open")
    assert list(await held(node)) == ["org/open-theirs"]
    assert not (tmp_path / "hf/models--org--open").exists()


@pytest.mark.slow
async def test_the_limit_removes_the_least_recently_used_and_refuses_before_a_download(nodes, hub, hub_host):
    node = await nodes(**hub_host(weights_limit_gib=60 / MIB_IN_GIB))
    for name in ("org/open-old", "org/open-new"):
        await poold(node, "weights", "pull", name)
    await poold(node, "models", "add", "org/open")
    assert set(await held(node)) == {"org/open", "org/open-new"}

    node.write_config(worker={"weights_limit_gib": 30 / MIB_IN_GIB})
    await poold(node, "reload")
    hub.downloaded.clear()
    assert "weights_limit_gib allows" in (await poold(node, "models", "add", "org/open-more", code=1)).err
    assert "model.safetensors" not in hub.downloaded

    async def is_trimmed():
        return set(await held(node)) == {"org/open"}

    await until(is_trimmed)


async def test_weights_that_a_model_without_an_instance_or_an_earlier_version_names_stay(nodes, hub_host, tmp_path):
    node = await nodes(**hub_host())
    names = [f"org/open-{each}" for each in ("on-demand", "stopped", "earlier", "unused")]
    await asyncio.gather(*(poold(node, "weights", "pull", name) for name in names))
    on_demand, stopped, earlier, _ = (str(next(tmp_path.rglob(f"*{name[4:]}/snapshots/*"))) for name in names)
    await node.register("on-demand", model_path=on_demand, min_replicas=0, wait=False)
    await node.register("changed", args=["--tokenizer", earlier], min_replicas=0, wait=False)
    await poold(node, "models", "set", "changed", "--unset", "args", "--no-wait")
    await node.register("stopped", env={"MODEL": stopped})
    await poold(node, "models", "stop", "stopped")
    await node.model_when("stopped", lambda model: not model["instances"])

    node.write_config(worker={"weights_limit_gib": 1 / MIB_IN_GIB})
    await poold(node, "reload")

    async def is_trimmed():
        return "org/open-unused" not in await held(node)

    await until(is_trimmed)
    assert "Nothing to remove" in (await poold(node, "weights", "prune")).out
    assert "since 'changed' needs it" in (await poold(node, "weights", "rm", "org/open-earlier", code=1)).err
    rows = await held(node)
    assert [rows[name]["models"] for name in names[:3]] == [["on-demand"], ["stopped"], ["changed"]]
