"""The upgrade of one host, from real daemons of earlier releases."""

import asyncio
import signal

from tests.e2e.servers.conftest import command
from tests.e2e.upgrade.releases import FIRST, PREVIOUS, install, start_from, upgrade
from tests.support.cluster import Load
from tests.support.commands import poold
from tests.support.pool import ROOT
from tests.support.stand_ins.batch_files import Batch, line, lines
from tests.support.waiting import until

HOST = {
    "router": {"admin_key": "admin"},
    "worker": {"simulated_gpus": [24, 24, 24]},
    "models": {"filed": {"fake": True, "memory_gib": 4, "loras": {"tuned": "org/tuned"}, "env": {"A": "secret-value"}}},
}
OF_INSTANCES = ("id", "pid", "sleep_level", "launch_hash", "spec_hash", "generation", "allocation", "loras")


def lost(old, new, at=""):
    """Where `new` differs from `old`. It may have more fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [each for name in old for each in lost(old[name], new.get(name, "missing"), f"{at}/{name}")]
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), at)
    return [] if old == new else [(at, old, new)]


async def state_of(node, *paths):
    state = {path: (await node.get(f"/admin/{path}")).json for path in ("models", "keys", "splits", "usage", *paths)}
    assert not any("error" in each for each in state.values()), state
    for model in state["models"]["models"]:
        # A new manager finds out anew why a model has no place.
        del model["error"]
        model["instances"] = [{name: each[name] for name in OF_INSTANCES} for each in model["instances"]]
    state["workers"] = [
        {name: each[name] for name in ("status", "lent_gpus") if name in each}
        for each in (await node.get("/admin/workers"))["workers"]
    ]
    for each in state.values():
        if isinstance(each, dict):
            each.pop("warnings", None)
    return state


async def fill_as_in_every_release(node, tmp_path):
    """Returns a key's headers, and the names that it can ask for."""
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    await asyncio.gather(
        node.running("filed"),
        node.register("asleep", memory_gib=4, gpu_id="0,1", args=["--seed", "1"]),
        node.register("gguf", engine="llamacpp", memory_gib=1, gpu_layers=3),
        node.register("cold", model_path=str(folder), memory_gib=1),
        node.register("stopped", min_replicas=0, wait=False),
    )
    await node.admin("stopped", "stop")
    await node.call("PUT", "/admin/splits/mix", {"targets": {"filed": 1}})
    key = (await node.post("/admin/keys", {"name": "plain", "rpm": 60_000}))["key"]
    return {"Authorization": f"Bearer {key}"}, ["filed", "tuned", "mix", "gguf", "cold", "asleep"]


async def answers_of(node, names, key):
    answers = [(await node.chat(name, headers=key)).text for name in names]
    await node.admin("asleep", "sleep")
    await node.admin("cold", "sleep", {"level": 3})
    await node.model_when("cold", lambda model: model["instances"][0]["pid"] is None)
    await node.model_when("asleep", lambda model: model["instances"][0]["sleep_level"] == 1)
    return answers


async def requests_counted(node):
    return sum(row["requests"] for row in (await node.get("/admin/usage"))["usage"])


async def test_the_state_of_the_first_release_opens_whole(nodes, release, tmp_path):
    node = await start_from(release(FIRST), nodes, **HOST)
    key, names = await fill_as_in_every_release(node, tmp_path)
    answers = await answers_of(node, names, key)
    await node.post(f"/admin/workers/{node.name}/drain")
    before, pids = await state_of(node), set(node.recorded_pids())

    install(ROOT, node)
    await node.restart(signal.SIGUSR2)

    assert lost(before, await state_of(node)) == []
    assert set(node.recorded_pids()) == pids
    assert await answers_of(node, names, key) == answers
    assert (await node.chat("filed")).status == 401
    assert await requests_counted(node) == 2 * len(names)
    assert node.violations() == ""


async def test_the_state_of_the_previous_release_opens_whole_and_opens_there_again(nodes, release, tmp_path):
    service = await nodes("service", models={"far": {"fake": True}})
    node = await start_from(release(PREVIOUS), nodes, **HOST, teams={"filed": {}})
    key, names = await fill_as_in_every_release(node, tmp_path)
    await node.register("any", fake=False, **command(aliases=["other-name"]))
    remote = {"engine": "remote", "url": f"{service.url()}/v1", "api_key": "service-key", "served_name": "far"}
    await node.register("paid", fake=False, price={"input": 1e4, "output": 2e4}, **remote)
    await node.call("PATCH", "/admin/models/gguf", {"priority": 2, "description": "changed"})
    await node.post("/admin/models/load", {"model_id": "gguf", "exclusive": False})
    node.write_config(models={"filed": {"priority": 5}})
    await poold(node, "reload")
    await node.admin("filed", "rollback")
    await node.call("PUT", "/admin/teams/team", {"budget": {"cost": 100, "period": "month"}})
    spent = await node.post(
        "/admin/keys", {"name": "spent", "team": "team", "budget": {"tokens": 1, "period": "month"}}
    )
    spent = {"Authorization": f"Bearer {spent['key']}"}
    assert (await node.chat("paid", headers=spent)).text
    batch = await Batch.submit(node, lines(3, "filed") + line("bad", "filed", max_tokens=-1), key)
    results = await batch.results()
    answers = await answers_of(node, names := [*names, "paid"], key)
    for part in (None, {"gpu_id": "2", "for_s": 3600}):
        await node.post(f"/admin/workers/{node.name}/drain", part)

    async def whole_state():
        state = await state_of(node, "teams", *(f"models/{alias}/history" for alias in ("filed", "gguf", "paid")))
        return state | {path: (await node.get(f"/v1/{path}", headers=key))["data"] for path in ("files", "batches")}

    before, pids = await whole_state(), set(node.recorded_pids())
    assert (
        len(before["files"]) == 3 and before["workers"][0]["status"] == "DRAINING" and before["workers"][0]["lent_gpus"]
    )

    async def history():
        events = (await node.get("/admin/events/search?limit=2000"))["events"]
        periods = (await node.get("/admin/timeline"))["periods"]
        return {each["message"] for each in events} | {(each["id"], each["began"]) for each in periods}

    for source in (ROOT, release(PREVIOUS)):
        assert (past := await history())
        install(source, node)
        await poold(node, "restart")
        await node.running("paid")

        assert lost(before, await whole_state()) == []
        assert past <= await history()
        assert set(node.recorded_pids()) == pids
        assert await batch.results() == results
        assert (await node.chat("paid", headers=spent)).error == (429, "insufficient_quota")
        assert (await node.chat("other-name", headers=key)).status == 200
        assert await answers_of(node, names, key) == answers
        before["usage"] = {}
    assert node.violations() == ""


async def test_a_restart_from_the_previous_release_replaces_no_engine_and_cuts_no_request(nodes, release):
    models = {"m": {"fake": True, "memory_gib": 4}, "held": {"fake": True, "memory_gib": 4, "aliases": ["long"]}}
    node = await start_from(release(PREVIOUS), nodes, worker={"simulated_gpus": [24]}, models=models)
    await asyncio.gather(*map(node.running, models))
    expected = (await node.chat("long", max_tokens=30)).text

    # Until it restarts, the old daemon starts its child processes from the new files.
    install(ROOT, node)
    await node.register("late", memory_gib=1)
    pids = set(node.recorded_pids())

    async with Load([node], "m") as load:
        held = await (await node.stream("long", max_tokens=30, fake={"hold_after": 1})).read(1)
        await upgrade(node)
        await load.carries_on()
        # The old daemon still relays that stream, and holds up no change.
        assert (await node.call("PATCH", "/admin/models/late", {"priority": 1})).status == 200
        await node.release("held")
        assert (await held.rest()).text == expected and held.done

    await until(lambda: not list(node.state_dir.glob("draining-*.sock")))
    assert set(node.recorded_pids()) == pids
    assert (await node.get("/admin/workers"))["workers"][0]["version"] != "0.1.0"
    # The load's first six requests fetch the texts to expect.
    assert await requests_counted(node) == load.finished + 6 + 2


async def test_an_upgrade_by_signal_keeps_the_engines_and_stores_no_prompt_from_its_first_request(nodes, release):
    router, models = {"api_keys": ["key"]}, {"m": {"fake": True, "memory_gib": 4}}
    node = await start_from(release(PREVIOUS), nodes, router=router, worker={"simulated_gpus": [24]}, models=models)
    await node.running("m")
    pids = set(node.recorded_pids())

    install(ROOT, node)
    node.write_config(responses={"keep_days": 0})
    await node.restart(signal.SIGUSR2)

    reply = await node.post("/v1/responses", {"model": "m", "input": "Hi"}, headers={"Authorization": "Bearer key"})
    assert reply.status == 200 and reply["output"]
    assert list(node.state_dir.glob("responses/*")) == []
    assert set(node.recorded_pids()) == pids


async def test_starts_that_fail_between_the_upgrade_and_the_restart_are_made_again(nodes, release, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    model = {"fake": True, "model_path": str(folder), "memory_gib": 4}
    worker = {"simulated_gpus": [24], "crash_limit": 1}
    node = await start_from(release(PREVIOUS), nodes, worker=worker, models={"running": model, "cold": model})
    await asyncio.gather(node.running("running"), node.running("cold"))
    await node.admin("cold", "sleep", {"level": 3})
    pid = (await node.instance("running"))["pid"]

    # The old daemon reads a model's files with a module that the new files lack.
    install(ROOT, node)
    await node.register("late", model_path=str(folder), memory_gib=4, wait=False)
    assert (await node.chat("cold")).status != 200
    await node.model_when("late", lambda late: "No module named" in str(late))
    assert (await node.chat("running")).text

    await poold(node, "restart")

    await asyncio.gather(node.running("late"), node.running("cold"))
    assert all([(await node.chat(name)).text for name in ("late", "cold", "running")])
    assert (await node.instance("running"))["pid"] == pid
