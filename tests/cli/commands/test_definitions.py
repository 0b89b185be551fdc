"""`poold export` and `poold apply`."""

import tomllib

import tomli_w

from tests.support.commands import poold

SECRET = "hf_a_long_secret"
IDLE = {"fake": True, "min_replicas": 0}


async def applying(node, tables, *flags, code=0):
    (file := node.folder / "wanted.toml").write_text(tomli_w.dumps(tables))
    return await poold(node, "apply", file, "--json", *flags, code=code)


async def test_applying_an_export_changes_nothing(nodes, tmp_path):
    node = await nodes(
        worker={"simulated_gpus": [24, 24]},
        models={"filed": IDLE | {"env": {"HF_TOKEN": SECRET}}},
        splits={"filed-split": {"targets": {"filed": 1}}},
    )
    odd = {"fake_response": 'a "b"\n\x1b[2J\x9b é', "sleep": {"level1_after_s": 600}, "env": {"HF_TOKEN": SECRET}}
    await node.register("org/a.b:v1", memory_gib=4, gpu_id=0, **odd)
    await node.register("pinned", wait=False, min_replicas=0, worker_id=node.name)
    await node.register("loaded", wait=False, min_replicas=0, memory_gib=4)
    await poold(node, "models", "load", "loaded", "--gpu", "1")
    await poold(node, "splits", "set", "both", "pinned=1", "filed=2.5")
    assert (await node.post("/instances/start", {"alias": "stray", "fake": True}, role="worker")).status == 202
    await node.running("stray")

    exported = (await poold(node, "export")).out
    (file := tmp_path / "export.toml").write_text(exported)
    changes = await node.events("model_changed")

    assert SECRET not in exported and "\x1b" not in exported and "\x9b" not in exported
    models = tomllib.loads(exported)["models"]
    assert {alias: model.get("worker_id") for alias, model in models.items()} == {
        "filed": None,
        "org/a.b:v1": None,
        "pinned": node.name,
        "loaded": None,
    }
    assert models["org/a.b:v1"]["fake_response"] == odd["fake_response"]
    await poold(None, "check", file)
    for source in (file, node.config_file):
        assert (await poold(node, "apply", source)).out == "Nothing to change.\n"
    assert (await poold(node, "apply", file, "--prune")).out == "Nothing to change.\n"
    assert await node.events("model_changed") == changes

    other = await nodes(node.name, worker={"simulated_gpus": [24, 24]})
    assert "is hidden" in (await poold(other, "apply", file, code=2)).err
    assert not (await other.get("/admin/models"))["models"]
    file.write_text(exported.replace('= "***"', f'= "{SECRET}"'))
    await poold(other, "apply", file)
    assert (await poold(other, "export")).out == exported


async def test_apply_adds_changes_and_prunes(nodes):
    node = await nodes(models={"filed": IDLE}, splits={"filed-split": {"targets": {"filed": 1}}})
    sleep = {"level1_after_s": 500, "min_awake_s": 1}
    await node.register("kept", capacity=3, env={"FAKE_A": "first"}, sleep=sleep)
    await node.register("dropped", min_replicas=0, wait=False)
    kept = {"fake": True, "priority": 2, "env": {"FAKE_A": "first"}, "sleep": {"min_awake_s": 1}}
    wanted = {"models": {"kept": kept, "new": IDLE}, "splits": {"s": {"targets": {"new": 1}}}}

    planned = (await applying(node, wanted, "--dry-run")).json["changes"]
    assert (await node.model("kept"))["capacity"] == 3
    done = (await applying(node, wanted, "--prune")).json["changes"]

    assert planned == ["change model kept (capacity, sleep, priority)", "add model new", "add split s"]
    assert done == ["remove model dropped", *planned]
    model = await node.model("kept")
    assert (model["capacity"], model["priority"], model["sleep"]["level1_after_s"]) == (256, 2, None)
    assert (await applying(node, wanted, "--prune")).json["changes"] == []

    kept["env"]["FAKE_A"] = "second"
    assert (await applying(node, wanted)).json["changes"] == ["change model kept (env)"]
    refused = await applying(node, {"models": {"filed": IDLE | {"capacity": 1}}}, code=1)
    assert str(node.config_file) in refused.err
    await applying(node, {"models": {"fine": IDLE, "bad": {"fakke": True}}}, code=2)
    assert "error" in await node.model("fine") and "status" not in await node.model("fine")


async def test_apply_knows_the_env_of_a_model_without_instances_and_ignores_other_tables(nodes):
    node = await nodes(models={"filed": IDLE | {"env": {"HF_TOKEN": SECRET}}})
    wanted = {"models": {"m": IDLE | {"env": {"HF_TOKEN": SECRET}}}, "router": {"of_a_newer_version": 1}}

    assert [(await applying(node, wanted)).json["changes"] for _ in range(2)] == [["add model m"], []]
    differing = {"models": {"filed": IDLE | {"env": {"HF_TOKEN": "another"}}}}
    assert str(node.config_file) in (await applying(node, differing, code=1)).err
    assert "Did you mean 'models'?" in (await applying(node, {"model": {"m": IDLE}}, "--prune", code=2)).err


async def test_a_split_that_was_put_outlives_its_twin_in_a_file(nodes):
    node = await nodes(models={"m": IDLE}, splits={"s": {"targets": {"m": 1}}})
    await poold(node, "splits", "set", "s", "m=1")

    del node.config["splits"]
    node.write_config()
    await poold(node, "reload")

    assert [split["name"] for split in (await node.get("/admin/splits"))["splits"]] == ["s"]


async def test_the_gpus_of_a_load_can_be_given_up(nodes):
    sized = IDLE | {"memory_gib": 4}
    node = await nodes(worker={"simulated_gpus": [24, 24]}, models={"filed": sized})
    await node.register("m", wait=False, **sized)

    async def after(*command):
        await poold(node, "models", *command, "--no-wait")
        model = await node.model(command[1])
        return model["gpu_id"], model["exclusive"]

    assert await after("load", "m", "--gpu", "1") == ("1", True)
    assert await after("set", "m", "priority=1") == ("1", True)
    assert await after("set", "m", "exclusive=false") == ("1", False)
    assert await after("load", "m", "--gpu", "0") == ("0", True)
    assert await after("set", "m", "--unset", "gpu_id") == (None, False)
    assert await after("load", "filed", "--gpu", "1", "--shared") == ("1", False)
    assert await after("load", "filed") == ("1", False)
    assert await after("load", "filed", "--unpin") == (None, False)
