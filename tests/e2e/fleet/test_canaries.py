"""A changed spec on a share of a model's requests."""

import asyncio

from tests.support.cluster import Load, pids_of
from tests.support.commands import poold
from tests.support.waiting import alive, until

ADMIN = {"router": {"admin_key": "admin-key-for-tests"}}
CANARY = "/admin/models/m/canary"


async def start(node, changes, **more):
    async def serves():
        view = await node.get(CANARY)
        assert view.status == 200, view
        return view["canary"]["status"] == "RUNNING" and view

    assert (reply := await node.post(CANARY, {"changes": changes, **more})).status == 200, reply
    view = await until(serves)
    # Any change makes this router catch up with the manager's routes.
    await node.post(CANARY, {})
    return view


async def counted(node, **requests):
    async def holds():
        view = await node.get(CANARY)
        return all(view[side]["requests"] == count for side, count in requests.items()) and view

    return await until(holds)


async def ended(node):
    async def is_gone():
        return (reply := await node.get(CANARY)).status == 404 and reply.message

    return await until(is_gone)


async def key_for(node, name, **limits):
    return {"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name, **limits}))['key']}"}


async def test_sessions_keep_their_side_on_two_routers_and_a_promotion_keeps_the_engine(nodes):
    async def sides(router):
        replies = [await router.chat("m", headers={"X-Session-Id": f"s{each}"}) for each in range(30)]
        assert {each["model"] for each in replies} == {"m"}
        return [each.text.strip() for each in replies]

    head, _ = await nodes.cluster(1, **ADMIN)
    joining = {"token": nodes.TOKEN, "managers": [head.url("manager")]}
    second = await nodes(role="router", cluster=joining, **ADMIN)
    (old,) = pids_of(await head.register("m", fake_response="old")).values()
    await poold(head, "models", "canary", "m", "fake_response=new", "fake_delay_ms=40", "--percent", "50")
    for router in (head, second):
        await router.post(CANARY, {})
    first = await sides(head)
    assert set(first) == {"old", "new"} and await sides(second) == first
    view = await counted(head, stable=2 * first.count("old"), canary=2 * first.count("new"))
    assert view["canary"]["duration_s"]["median"] >= 0.04
    assert (view["confidence"]["failed"], view["confidence"]["reply_tokens"]) == (0, 0)
    assert [each["id"] for each in (await head.get("/v1/models"))["data"]] == ["m"]
    assert {row["model"] for row in (await head.get("/admin/usage"))["usage"]} == {"m"}
    new = pids_of(view["canary"])

    await head.restart()
    assert (await head.get(CANARY))["canary"]["requests"] == view["canary"]["requests"]
    assert pids_of((await start(head, {}, percent=80))["canary"]) == pids_of(view["canary"])
    assert ("new", "old") not in zip(first, await sides(head), strict=True)
    assert "gets 80% of the sessions" in (await poold(head, "models", "canary", "m")).out
    for method, path, body in (("PATCH", "m", {"priority": 1}), ("POST", "m/canary", {"changes": {"priority": 1}})):
        assert "Promote or abort" in (await head.call(method, f"/admin/models/{path}", body)).message

    await poold(head, "models", "promote", "m")
    assert pids_of(await head.model("m")) == new and set(await sides(head)) == {"new"}
    await until(lambda: not alive(old))
    assert await ended(head) == "'m' has no canary."
    audit = (await head.get("/admin/audit?subject=m"))["changes"]
    assert [each["action"] for each in audit] == ["model.add", "model.canary", "model.canary", "model.promote"]
    assert audit[1]["after"]["canary"]["changes"] == {"fake_response": "new", "fake_delay_ms": 40}


async def test_a_broken_canary_ends_by_itself_and_fails_no_request(nodes):
    node = await nodes(worker={"simulated_gpus": [24]}, **ADMIN)
    pids = pids_of(await node.register("m", memory_gib=8))
    viewer = await key_for(node, "viewer", role="viewer")
    node.config["router"]["api_keys"] = [viewer["Authorization"].split()[1]]
    for body, cause in (
        ({"changes": {}}, "needs changes"),
        ({"changes": {"priorty": 1}}, "Did you mean 'priority'"),
        ({"changes": {"priority": 1}, "percent": 0}, "percent must be above 0"),
        ({"changes": {"memory_gib": 20}}, "needs room beside the stable version"),
    ):
        assert cause in (await node.post(CANARY, body)).message
    async with Load([node], "m", token_ms=5) as load:
        failed = await poold(
            node, "models", "canary", "m", "args=--fake-fail-start some-secret", "--percent", "100", code=1
        )
        assert "it cannot serve" in failed.err and "some-secret" in failed.err
        for path in (CANARY, "/admin/events", "/admin/audit", "/admin/models/m"):
            assert b"some-secret" not in (await node.get(path, headers=viewer)).body, path
        for changes in ({"max_model_len": 8}, {"overrides": {"fake": {"status": 500}}}):
            assert (reply := await node.post(CANARY, {"changes": changes, "percent": 50})).status == 200, reply
            assert "requests, and the stable version 0 of" in await ended(node)
        await load.carries_on()
    assert len(await node.events("canary_failed")) == 3

    whole = (await node.chat("m", max_tokens=40)).text
    view = await start(node, {"args": ["--fake-crash-on", "poison"]}, percent=100)
    held = await (await node.stream("m", fake={"hold_after": 2}, max_tokens=40)).read(2)
    assert held.instance == view["canary"]["instances"][0]["id"]
    poisoned = asyncio.create_task(node.chat("m", "poison"))
    # The rest of the stream is held again, now by the stable version.
    await node.engine_when("m", held=1)
    await node.release("m")
    assert ((await poisoned).status, (await held.rest()).text) == (200, whole)
    assert (await counted(node, canary=2))["canary"]["failed"] == 2
    await poold(node, "models", "abort", "m")
    await until(lambda: len(node.records()) == 1)
    assert pids_of(await node.model("m")) == pids


async def test_a_mirror_costs_clients_nothing_and_obeys_their_limits(nodes):
    node, service = await asyncio.gather(nodes(**ADMIN), nodes())
    await asyncio.gather(node.register("m", fake_response="old"), service.register("m", fake_response="new"))
    free, viewer = await key_for(node, "free"), await key_for(node, "viewer", role="viewer")
    confined = [await key_for(node, "local", local_only=True), await key_for(node, "listed", models=["m"])]
    remote = {"engine": "remote", "fake": None, "fake_response": None, "url": f"{service.url()}/v1"}
    await start(node, remote | {"price": {"input": 1, "output": 1}}, percent=100, mirror=True)
    for key in confined:
        assert (await node.chat("m", headers=key)).text.strip() == "old"
    assert (await node.chat("m", "A whole reply", headers=free)).text.strip() == "old"
    await counted(node, stable=3, canary=1)
    assert (await (await node.stream("m", "A stream", headers=free)).rest()).text.strip() == "old"
    assert (await counted(node, stable=4, canary=2))["canary"]["cost"] > 0
    pairs = (await poold(node, "models", "canary", "m", "--pairs", "--json")).json["pairs"]
    assert [(each["stable"].strip(), each["canary"].strip()) for each in pairs] == [("old", "new")] * 2
    assert "A stream" in (await poold(node, "models", "canary", "m", "--pairs")).out
    assert (await node.get(f"{CANARY}/pairs", headers=viewer)).status == 403
    assert not any(b"A whole reply" in each.read_bytes() for each in node.state_dir.rglob("*") if each.is_file())
    usage = (await node.get("/admin/usage"))["usage"]
    assert (sum(row["requests"] for row in usage), sum(row["cost"] for row in usage)) == (4, 0)

    await poold(node, "models", "canary", "m", "--no-mirror")
    assert [(await node.chat("m", headers=key)).text.strip() for key in (*confined, free)] == ["old", "old", "new"]
    assert (await service.engine(await service.instance("m")))["requests"] == 3


async def test_a_file_promotes_or_ends_a_canary_and_a_stop_covers_both_sides(nodes):
    node = await nodes(models={"m": {"fake": True}}, **ADMIN)
    pids = pids_of(await node.running("m"))
    view = await start(node, {"overrides": {"max_tokens": 2}}, percent=100, mirror=True)
    assert pids_of(view["canary"]) == pids
    assert (await node.chat("m", max_tokens=9))["usage"]["completion_tokens"] == 9
    assert (await counted(node, canary=1))["canary"]["reply_tokens"]["median"] == 2
    node.write_config(models={"m": {"priority": 1}})
    await poold(node, "reload")
    assert "the model was changed" in await ended(node)

    await start(node, {"fake_response": "new"}, percent=100)
    await poold(node, "models", "stop", "m")
    await until(lambda: not node.records())
    await poold(node, "models", "load", "m")
    view = await start(node, {})
    assert "Make the canary's changes there" in (await node.admin("m", "promote")).message
    node.write_config(models={"m": {"fake_response": "new"}})
    await poold(node, "reload")
    await node.model_when("m", lambda model: pids_of(model) == pids_of(view["canary"]))
    assert await ended(node) == "'m' has no canary."

    await start(node, {"fake_response": "newer"})
    del node.config["models"]["m"]
    node.write_config()
    await poold(node, "reload")
    await until(lambda: not node.records())
