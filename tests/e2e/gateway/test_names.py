"""Where a name leads: splits, fallbacks, adapters, and the replica that has the prompt cached."""

import asyncio
import signal
from collections import Counter

import pytest


async def put_split(node, name, **targets):
    return await node.call("PUT", f"/admin/splits/{name}", {"targets": targets})


async def test_a_split_shares_requests_and_passes_unknown_fields(pool):
    assert (await put_split(pool, "trial", a=1, b=1, narrow=0)).status == 200
    assert (await pool.get("/v1/models/trial"))["id"] == "trial"
    served = Counter([(await pool.chat("trial", max_tokens=1, invented={"x": 1}))["model"] for _ in range(40)])
    assert set(served) == {"a", "b"}
    assert (await pool.engine("b"))["last"]["body"]["invented"] == {"x": 1}

    await put_split(pool, "trial", **{"a-legal": 1})
    assert (await (await pool.stream("trial")).rest()).events[0]["model"] == "a-legal"
    assert (await pool.call("DELETE", "/admin/splits/trial")).status == 200
    assert (await pool.chat("trial")).error == (404, "model_not_found")


async def test_a_split_is_sticky_by_user_and_by_session(pool):
    await put_split(pool, "sticky", a=1, b=1)
    served = set()
    for user in map(str, range(12)):
        session = pool.headers("/v1") | {"X-Session-Id": user}
        replies = [await pool.chat("sticky", user=user), await pool.chat("sticky", headers=session, user="other")]
        assert replies[0]["model"] == replies[1]["model"]
        served.add(replies[0]["model"])
    assert served == {"a", "b"}


async def test_a_bad_split_is_refused(pool):
    assert (await put_split(pool, "bad", absent=1)).error == (404, "model_not_found")
    for targets in ({}, {"a": 0}, {"a": 2, "b": -1}, {"a": "1"}, {"bad": 1}, {"declared": 1}):
        assert (await put_split(pool, "bad", **targets)).error == (400, "invalid_request")
    for taken in ("b", "a-legal"):
        assert (await put_split(pool, taken, a=1)).error == (409, "alias_exists")
    assert (await pool.post("/admin/models/register", {"alias": "declared", "fake": True})).status == 409
    for reply in (await put_split(pool, "declared", a=1), await pool.call("DELETE", "/admin/splits/declared")):
        assert (reply.status, "poold.toml" in reply.message) == (403, True)


async def test_a_split_outlives_one_of_its_models(pool):
    await pool.register("old", wait=False, min_replicas=0)
    await put_split(pool, "renamed", old=99, b=1)
    await put_split(pool, "orphan", old=1)
    await pool.call("DELETE", "/admin/models/old")
    assert (await pool.chat("renamed"))["model"] == "b"
    assert (await pool.chat("orphan")).error == (404, "model_not_found")


async def test_a_model_that_cannot_serve_falls_back_in_order(pool, make_key):
    key = await make_key(pool, models=["first"])
    await pool.register("second", wait=False, min_replicas=0, fallbacks=["first", "a"])
    await pool.admin("second", "stop")
    await pool.register("first", fallbacks=["absent", "second", "b"], loras={"first-tuned": "org/tuned"})
    assert (await pool.chat("first", headers=key.headers))["model"] == "first"
    assert (await pool.chat("first", temperature=-1)).status == 400

    await pool.admin("first", "stop")
    assert (await pool.chat("first", headers=key.headers))["model"] == "b"
    assert (await (await pool.stream("first", headers=key.headers)).rest()).events[0]["model"] == "b"
    assert {model: counts[0] for model, counts in (await key.usage()).items()} == {"first": 1, "b": 2}
    assert (await pool.chat("first-tuned")).error == (503, "model_not_ready")
    for alias in ("first", "second"):
        await pool.call("DELETE", f"/admin/models/{alias}")


async def test_a_broken_unplaced_or_full_model_falls_back(nodes):
    spare = {"fake": True, "fallbacks": ["spare"]}
    models = {
        "spare": {"fake": True},
        "broken": spare | {"args": ["--fake-fail-start=no luck"]},
        "unplaced": spare | {"labels": {"rack": "none"}},
        "full": spare | {"capacity": 1},
    }
    node = await nodes(models=models, worker={"max_queue": 1, "crash_limit": 1})
    await node.running("spare")
    holder = await node.stream("full", fake={"hold_after": 1})
    waiting = asyncio.create_task(node.chat("full"))
    await node.instance_when("full", queued_requests=1)
    for alias in ("broken", "unplaced", "full"):
        assert (await node.chat(alias))["model"] == "spare"
    holder.close()
    assert (await waiting)["model"] == "full"


async def test_adapters_are_listed_and_routed_as_models(pool):
    cards = {card["id"]: card for card in (await pool.get("/v1/models"))["data"]}
    assert (cards["a-legal"]["parent"], "parent" in cards["a"]) == ("a", False)
    await pool.admin("a", "sleep")
    replies = [await pool.chat(name) for name in ("a-legal", "a-medical", "a")]
    assert [reply["model"] for reply in replies] == ["a-legal", "a-medical", "a"]
    assert len({reply.text for reply in replies}) == 3
    taken = await pool.post("/admin/models/register", {"alias": "c", "fake": True, "loras": {"a-legal": "org/x"}})
    assert taken.error == (409, "alias_exists")


async def test_a_new_adapter_waits_for_the_engine_that_has_it(pool):
    await pool.register("growing")
    await pool.call("PATCH", "/admin/models/growing", {"loras": {"grown": "org/grown"}})
    assert (await pool.chat("grown")).text
    await pool.call("DELETE", "/admin/models/growing")
    assert (await pool.chat("grown")).error == (404, "model_not_found")


async def test_an_adapter_can_move_to_another_model_in_one_reload(nodes):
    tuned = {"tuned": "org/tuned"}
    node = await nodes(models={"m": {"fake": True}, "n": {"fake": True, "loras": tuned}})
    await node.running("n")
    node.config["models"] = {"m": {"fake": True, "loras": tuned}, "n": {"fake": True}}
    node.write_config()
    node.process.send_signal(signal.SIGHUP)
    await node.model_when("m", lambda model: any(each["loras"] for each in model["instances"]))
    assert (await node.chat("tuned")).text
    assert (await node.get("/v1/models/tuned"))["parent"] == "m"


async def test_a_file_cannot_give_an_adapter_a_name_that_is_taken(nodes):
    node = nodes.make(models={"m": {"fake": True, "loras": {"n": "org/tuned"}}, "n": {"fake": True}})
    node.launch()
    assert await node.exit() == 2
    assert "uses 'n' twice" in node.log


async def instance_for(node, text, **options):
    return (await node.chat("m", text, max_tokens=1, **options)).headers["X-Poold-Instance"]


@pytest.mark.slow
async def test_a_prefix_or_a_session_stays_on_its_replica_unless_that_is_full_or_asleep(nodes):
    node = await nodes(models={"m": {"fake": True, "min_replicas": 3, "capacity": 1}})
    await node.running("m", 3)
    documents = [f"document {number} " * 100 for number in range(6)]
    homes = [await instance_for(node, document) for document in documents]
    assert sorted(Counter(homes).values()) == [2, 2, 2]
    for document, home in reversed(list(zip(documents, homes, strict=True))):
        assert await instance_for(node, document + "and a question") == home
    assert len({await instance_for(node, str(turn), headers={"X-Session-Id": "s"}) for turn in range(5)}) == 1

    holder = await node.stream("m", documents[0], fake={"hold_after": 1})
    assert holder.instance == homes[0] != await instance_for(node, documents[0])
    holder.close()

    await node.post(f"/instances/{homes[1]}/sleep", role="worker")
    await node.model_when("m", lambda model: any(each["sleep_level"] for each in model["instances"]))
    new_home = await instance_for(node, documents[1])
    assert new_home != homes[1]
    await node.admin("m", "wake")
    assert await instance_for(node, "another document " * 100) == homes[1]
    assert {await instance_for(node, documents[1]) for _ in range(4)} == {new_home}


async def test_affinity_can_be_turned_off(nodes):
    node = await nodes(router={"prefix_affinity": False}, models={"m": {"fake": True, "min_replicas": 2}})
    await node.running("m", 2)
    assert len({await instance_for(node, "the same document " * 100) for _ in range(4)}) == 2


async def test_a_workers_odd_report_cannot_break_the_list_of_models(nodes):
    node = await nodes(role="router,manager")
    report = {"worker_id": "w", "worker_url": node.url("worker")}
    refused = await node.post("/workers/register", report | {"instances": {"two words": {}}}, role="manager")
    assert (refused.status, refused["error"]["param"]) == (400, "instances")
    await node.post("/workers/register", report | {"instances": {"m": {"model_name": "a/b/c"}}}, role="manager")
    assert [model["alias"] for model in (await node.get("/admin/models"))["models"]] == ["m"]
