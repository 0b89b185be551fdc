"""Changes of a model that serves: rollbacks, adapters and commits."""

import json
import shutil

import pytest

from tests.support.cluster import Load, pids_of
from tests.support.commands import poold
from tests.support.real import write_adapter
from tests.support.stand_ins.hub import COMMIT
from tests.support.stand_ins.models.model_folders import QWEN_SMALL, QWEN_SMALL_BYTES, model_folder

pytestmark = pytest.mark.slow

ONE_ENGINE = {"fake": True, "memory_gib": 16}
NEWER = "d" * 40


async def test_a_flag_that_does_not_exist_fails_no_request(nodes):
    node = await nodes(worker={"simulated_gpus": [24]}, router={"admin_key": "admin-key-for-tests"})
    await node.register("m", **ONE_ENGINE, env={"HF_TOKEN": "a-long-secret"})
    async with Load([node], "m") as load:
        failed = await poold(node, "models", "set", "m", "args=--fake-nonsense", code=1)
        await load.carries_on()
    assert "Version 2 of m cannot start, so version 1 serves again" in failed.err
    assert "--fake-nonsense" in failed.err
    assert len(await node.events("rolled_back")) == 1
    assert "version 1 serves again" in (await poold(node, "status")).out

    await poold(node, "models", "set", "m", "priority=3")
    await node.restart()
    history = await poold(node, "models", "history", "m", "--json")
    assert "a-long-secret" not in history.out
    by_hand = "the admin key, from 127.0.0.1"
    assert [(each["changed_by"], each["has_run"]) for each in history.json["history"]] == [
        (by_hand, True),
        (by_hand, False),
        ("poold", True),
        (by_hand, True),
    ]
    assert "priority=3" in (await poold(node, "models", "history", "m")).out
    model = (await poold(node, "models", "rollback", "m", "--json")).json
    assert (model["priority"], model["args"], model["rolled_back"]) == (0, [], None)
    assert "are 1, 2, 3, 4" in (await node.admin("m", "rollback", {"version": 9})).message
    assert (await node.call("PATCH", "/admin/models/m", {"version": 4, "priority": 1})).status == 409


@pytest.mark.parametrize("bad", [{"args": ["--fake-nonsense"]}, {"model_path": "/no/such/folder"}])
async def test_a_file_is_left_as_it_is_and_holds_again_once_it_is_mended(nodes, bad):
    node = await nodes(worker={"simulated_gpus": [24]}, models={"m": ONE_ENGINE})
    await node.running("m")
    async with Load([node], "m"):
        node.write_config(models={"m": bad})
        written = node.config_file.read_text()
        await poold(node, "reload")
        await node.model_when("m", lambda model: model["rolled_back"])
    await node.restart()
    assert (await node.chat("m")).text
    assert "Its config file is unchanged" in (await poold(node, "reload")).err
    assert node.config_file.read_text() == written

    node.config["models"]["m"] = ONE_ENGINE | {"fake_response": "mended"}
    node.write_config()
    await poold(node, "reload")
    await node.model_when("m", lambda model: not (model["rolled_back"] or model["is_on_trial"]))
    assert (await node.chat("m")).text == "mended"


async def test_adapters_change_while_the_engine_runs(nodes, tmp_path):
    def adapter(name, **sizes):
        return write_adapter(tmp_path / name, **({"width": 896, "layers": 1} | sizes))

    async def change(*words, code=0):
        return await poold(node, "models", "set", "m", *words, code=code)

    node = await nodes(worker={"simulated_gpus": [24]})
    base = model_folder(tmp_path / "base", QWEN_SMALL, QWEN_SMALL_BYTES)
    pids = pids_of(
        await node.register("m", model_path=base, loras={"a": str(adapter("a"))}, args=["--fake-crash-on=unloadable"])
    )
    async with Load([node], "a"):
        await change(f"loras.b={adapter('b')}")
        first = (await node.chat("b")).text
        in_flight = await (await node.stream("b", fake={"hold_after": 2})).read(2)
        await change(f"loras.b={adapter('b2')}")
        assert (await node.chat("b")).text != first
        await node.release("m")
        assert (await in_flight.rest()).text == first
        await change("--unset", "loras.b")
        assert (await node.chat("b")).status == 404

        dora, cut = adapter("dora"), adapter("cut")
        (dora / "adapter_config.json").write_text(json.dumps({"r": 8, "use_dora": True}))
        (cut / "adapter_config.json").write_text("{")
        bad = {
            dora: "DoRA",
            cut: "not valid JSON",
            adapter("narrow", width=64): "do not fit",
            tmp_path / "none": "does not exist",
        }
        for path, says in bad.items():
            assert says in (await change(f"loras.b={path}", code=2)).err
        assert "failed to load" in (await change(f"loras.b={adapter('unloadable')}", code=1)).err

    await poold(node, "models", "sleep", "m")
    await change(f"loras.c={adapter('c')}")
    assert (await node.instance("m"))["sleep_level"] == 1
    assert (await node.chat("c")).text
    assert pids_of(await node.model("m")) == pids

    await change(f"loras.wide={adapter('wide', rank=24)}")
    assert pids_of(await node.model("m")) != pids
    assert "--max-lora-rank 32" in " ".join((await node.engine("m"))["argv"])
    assert [(await node.chat(name)).status for name in ("a", "c", "wide")] == [200] * 3
    assert node.violations() == ""


async def test_a_change_that_fails_beside_the_old_engine_is_rolled_back_and_leaves_that_engine_alone(nodes):
    node = await nodes(worker={"simulated_gpus": [24, 24]})
    before = pids_of(await node.register("m", **ONE_ENGINE))
    async with Load([node], "m") as load:
        failed = await poold(node, "models", "set", "m", "args=--fake-nonsense", code=1)
        await load.carries_on()
    assert "Version 2 of m cannot start, so version 1 serves again" in failed.err and "--fake-nonsense" in failed.err
    assert pids_of(await node.running("m")) == before
    in_effect = (await node.get("/admin/models/m/history"))["history"][-1]
    assert (in_effect["spec"]["args"], in_effect["changed_by"]) == ([], "poold")


@pytest.mark.parametrize("gpus", [[24], [24, 24]], ids=["in place of the old engine", "beside it"])
async def test_a_rollback_keeps_the_edits_that_came_after_the_failed_one(nodes, gpus):
    node = await nodes(worker={"simulated_gpus": gpus})
    await node.register("m", **ONE_ENGINE, fallbacks=["other"])
    # While the host is drained, no engine can try the edit.
    await node.post(f"/admin/workers/{node.name}/drain")
    for edit in ({"args": ["--fake-nonsense"], "priority": 5}, {"fallbacks": None}, {"price": {"input": 2}}):
        assert (await node.call("PATCH", "/admin/models/m", edit)).status == 200
    await node.post(f"/admin/workers/{node.name}/undrain")

    model = await node.model_when("m", lambda model: model["rolled_back"])

    assert (model["args"], model["priority"], model["fallbacks"], model["price"]["input"]) == ([], 0, [], 2)
    assert "version 1 serves again, with the later changes of price, fallbacks." in model["rolled_back"]
    assert (await node.chat("m")).text


async def test_a_file_that_still_holds_a_failed_edit_can_change_other_fields(nodes):
    node = await nodes(worker={"simulated_gpus": [24, 24]}, models={"m": ONE_ENGINE})
    before = pids_of(await node.running("m"))
    for version, edit in ((3, {"args": ["--fake-nonsense"], "priority": 5}), (5, {"price": {"input": 2}})):
        node.write_config(models={"m": edit})
        await poold(node, "reload")
        await node.model_when("m", lambda model, version=version: model["version"] == version)

    await node.restart()
    model = await node.running("m")
    assert (model["version"], model["args"], model["priority"], model["price"]["input"]) == (5, [], 0, 2)
    assert pids_of(model) == before


async def test_a_change_that_the_api_refuses_touches_no_engine_when_it_comes_from_a_file(nodes, tmp_path):
    base = model_folder(tmp_path / "base", QWEN_SMALL, QWEN_SMALL_BYTES)
    spec, narrow = ONE_ENGINE | {"model_path": base}, write_adapter(tmp_path / "narrow", width=64, layers=1)
    node = await nodes(worker={"simulated_gpus": [24]}, models={"filed": spec})
    await node.register("added", **spec, min_replicas=0, wait=False)
    before = pids_of(await node.running("filed"))

    for number, edit in enumerate(({"memory_gib": 100}, {"loras": {"a": str(narrow)}, "max_model_len": 512})):
        refused = await node.call("PATCH", "/admin/models/added", edit)
        node.config["models"]["filed"] = spec | edit
        node.write_config()
        await poold(node, "reload")
        model = await node.model_when("filed", lambda model, number=number: model["version"] == 3 + 2 * number)
        assert refused.status >= 400 and model["rolled_back"].endswith(refused.message.replace("added", "filed"))
        assert pids_of(model) == before

    shutil.rmtree(narrow)
    write_adapter(narrow, width=896, layers=1)
    node.write_config(models={"filed": {"description": "mended"}})
    await poold(node, "reload")
    await node.model_when("filed", lambda model: not model["is_on_trial"])
    assert (await node.chat("a")).text


@pytest.mark.slow
async def test_replicas_keep_one_commit_until_the_operator_asks(nodes, hub, hub_host, tmp_path):
    async def commits(replicas):
        instances = (await node.running("m", replicas))["instances"]
        assert [(await node.engine(each))["argv"][-2:] for each in instances] == [
            ["--revision", each["revision"]] for each in instances
        ]
        return {each["revision"] for each in instances}

    node = await nodes(**hub_host(simulated_gpus=[24, 24]))
    await poold(node, "models", "add", "org/open", "--alias", "m")
    hub.push(NEWER)
    await node.restart()
    await poold(node, "models", "set", "m", "min_replicas=2")
    await poold(node, "models", "restart", "m")
    assert await commits(2) == {COMMIT}
    await poold(node, "models", "set", "m", "min_replicas=1")

    await poold(node, "models", "update", "m")
    assert await commits(1) == {NEWER}
    await poold(node, "models", "rollback", "m")
    assert await commits(1) == {COMMIT}
    await poold(node, "models", "set", "m", f"revision={NEWER}")
    assert await commits(1) == {NEWER}

    foreign = write_adapter(tmp_path / "foreign", width=896, layers=1)
    (foreign / "adapter_config.json").write_text(
        json.dumps({"r": 8, "base_model_name_or_path": "meta-llama/Llama-3-8B"})
    )
    assert (
        "made for meta-llama/Llama-3-8B" in (await poold(node, "models", "set", "m", f"loras.x={foreign}", code=2)).err
    )


async def test_an_update_that_finds_no_newer_commit_replaces_no_engine(nodes, hub, hub_host):
    node = await nodes(**hub_host())
    before = (await poold(node, "models", "add", "org/open", "--alias", "m", "--json")).json
    assert f"already has the newest commit, {COMMIT[:10]}" in (await poold(node, "models", "update", "m")).err
    await hub.server.close()
    assert "Hugging Face does not answer" in (await poold(node, "models", "update", "m", code=1)).err
    after = await node.running("m")
    assert (after["version"], after["instances"][0]["id"]) == (before["version"], before["instances"][0]["id"])


async def test_a_model_that_is_not_from_the_hub_has_no_newest_commit(nodes, hub_host, tmp_path):
    node = await nodes(**hub_host())
    for spec in ({"fake": True}, {"fake": True, "model_name": "org/open"}, {"model_path": str(tmp_path)}):
        reply = await node.post("/weights/commit", {"alias": "m"} | spec, role="worker")
        assert (reply.status, reply.json.get("commit")) == (200, None)
