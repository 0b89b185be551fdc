"""A plan says what then happens."""

from tests.support.commands import poold


def places(model):
    return sorted(f"{each['worker_id']} GPU {each['gpu_id']}" for each in model["instances"])


async def test_the_plans_of_an_add_an_edit_and_a_drain_come_true(nodes):
    head, *_ = await nodes.cluster(2, worker={"simulated_gpus": [24, 24]})

    async def edit(alias, **changes):
        planned = await head.post(f"/admin/models/{alias}/plan", changes)
        await head.call("PATCH", f"/admin/models/{alias}", changes)
        old = {*planned["replaced"], *planned["removed"]}
        model = await head.model_when(
            alias, lambda model: all(each["id"] not in old and each["pid"] for each in model["instances"])
        )
        return planned, places(model)

    # The old engine holds its GPU until the new one serves, so that GPU is not the one that is used.
    await head.register("a", memory_gib=14, always_on=True, worker_id="w1")
    assert "would go to w1 GPU 1" in (await poold(head, "plan", "a", "memory_gib=15")).out
    assert "no new instance. If it were placed anew, a would go to w1 GPU 0" in (await poold(head, "plan", "a")).out
    planned, got = await edit("a", memory_gib=15)
    assert (planned["plan"]["worker_id"], planned["plan"]["gpu_id"], got) == ("w1", "1", ["w1 GPU 1"])

    fields = {"memory_gib": 15, "always_on": True, "min_replicas": 3}
    planned = await head.post("/admin/models/plan", {"alias": "b", "fake": True} | fields)
    await head.register("b", **fields)
    got = places(await head.model_when("b", lambda model: len(model["instances"]) == 3))
    assert all(each in planned["reason"] for each in got)
    planned, got = await edit("b", min_replicas=1, max_replicas=1)
    assert (len(planned["removed"]), planned["replaced"], len(got)) == (2, [], 1)
    await head.call("DELETE", "/admin/models/b")

    # Each of the two has room on w2, but not both.
    await head.register("b", memory_gib=15, always_on=True, worker_id="w1")
    for alias in "ab":
        assert (await edit(alias, worker_id=None))[0]["replaced"] == []
    await head.register("c", memory_gib=15, always_on=True, worker_id="w2", gpu_id=0)
    planned, _ = await edit("c", memory_gib=16)
    assert "stops first" in planned["plan"]["warnings"][0]
    assert "Moving: a to w2 GPU 1." in (await poold(head, "workers", "drain", "w1", "--dry-run")).out
    planned = await head.post("/admin/workers/w1/plan")
    assert (planned["places"], list(planned["stuck"])) == ({"a": ["w2 GPU 1"]}, ["b"])
    assert (await head.post("/admin/workers/w1/drain"))["stuck"] == planned["stuck"]
    await head.model_when("a", lambda model: places(model) == ["w2 GPU 1"])
    assert (await head.model("b"))["error"] == planned["stuck"]["b"]


async def test_dry_runs_of_a_rollback_and_a_canary_change_nothing(nodes):
    node = await nodes(worker={"simulated_gpus": [24, 24]})
    await node.register("m", memory_gib=14, always_on=True)
    await poold(node, "models", "set", "m", "memory_gib=15")

    async def dry_run(*words):
        return " ".join((await poold(node, "models", *words, "--dry-run")).out.split())

    assert "15.0 -> 14.0 1 instance would restart. m would go to node-1 GPU 0" in await dry_run("rollback", "m")
    assert "would use the engines of m" in await dry_run("canary", "m", "system_prompt=Hi")
    assert "The canary would go to node-1 GPU 0" in await dry_run("canary", "m", "memory_gib=16")
    model = await node.model("m")
    assert (model["version"], model.get("canary_note"), places(model)) == (2, None, ["node-1 GPU 1"])
    await poold(node, "models", "canary", "m", "memory_gib=16")
    assert "The canary needs no new instance." in await dry_run("canary", "m", "--percent", "50")
