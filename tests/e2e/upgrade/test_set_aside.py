"""Stored entries that this poold cannot use, as after going back from a newer one."""

import os
import signal
import sqlite3
from contextlib import closing

from poold.store.sqlite.store import SqliteStore
from tests.support.guide import poold_with_tiny_engine, tiny_spec
from tests.support.stand_ins.batch_files import Batch, lines
from tests.support.waiting import alive

GPUS = {"simulated_gpus": [24]}
NEWER_PERIOD = b'"period":"day"', b'"period":"year"'


async def test_a_stored_model_of_an_unknown_engine_is_set_aside_whole_until_the_next_upgrade(nodes, tmp_path):
    tiny = poold_with_tiny_engine(tmp_path)
    node = await nodes(command=tiny, worker=GPUS, models={"filed": tiny_spec(tmp_path)})
    await node.register("shout", **tiny_spec(tmp_path))
    await node.register("plain")
    await node.running("filed")
    pids = set(node.recorded_pids())

    def stored():
        with closing(sqlite3.connect(node.state_dir / "poold.db")) as db:
            return db.execute("SELECT * FROM entries WHERE key LIKE 'models/%' ORDER BY key").fetchall()

    before = stored()
    filed, node.config["models"], node.command = node.config["models"], {}, nodes.make().command
    await node.restart(signal.SIGUSR2)

    assert (await node.chat("plain")).status == 200
    assert (
        "The stored model 'shout' is set aside" in node.log and "An instance of shout needs a newer poold" in node.log
    )
    assert "Upgrade the manager" in (await node.get("/admin/models/shout")).message
    assert (await node.post("/admin/models/register", {"alias": "shout", "fake": True})).status == 409
    assert stored() == before and all(map(alive, pids))

    node.config["models"], node.command = filed, tiny
    await node.restart(signal.SIGUSR2)

    assert [(await node.chat(name, "hi")).text for name in ("shout", "filed")] == ["HI", "HI"]
    assert (await node.instance("shout"))["pid"] in pids


async def replace_in_store(node, old, new, *prefixes):
    await node.exit(signal.SIGUSR2)
    store = SqliteStore(node.state_dir / "poold.db")
    await store.open()
    try:
        await store.lead("")
        entries = await store.read_range("", None)
        await store.commit(
            {path: data.replace(old, new) for path, data in entries.items() if path.startswith(prefixes)}
        )
    finally:
        await store.close()
    await node.start()


async def test_a_key_or_a_team_that_is_set_aside_lets_nobody_in(nodes):
    node = await nodes(router={"admin_key": "admin"}, models={"m": {"fake": True}})
    budget = {"budget": {"tokens": 1000, "period": "day"}}
    await node.call("PUT", "/admin/teams/t", budget)
    made = [await node.post("/admin/keys", spec) for spec in ({"name": "own"} | budget, {"name": "in", "team": "t"})]

    await replace_in_store(node, *NEWER_PERIOD, "keys/", "teams/")

    assert "The stored team 't' is set aside" in node.log and "budget.period must be one of" in node.log
    assert [key["name"] for key in (await node.get("/admin/keys"))["keys"]] == ["in"]
    for headers in ({}, *({"Authorization": f"Bearer {each['key']}"} for each in made)):
        assert (await node.chat("m", headers=headers)).status == 401
    await node.call("PUT", "/admin/teams/t", budget)
    assert (await node.chat("m", headers={"Authorization": f"Bearer {made[1]['key']}"})).text


async def test_a_files_models_stay_while_its_submission_is_set_aside(nodes):
    head = await nodes("head", worker=GPUS)
    file = {"models": {"m": {"fake": True}}, "teams": {"t": {"budget": {"tokens": 1, "period": "day"}}}}
    router = await nodes("router", role="router", cluster={"managers": [head.url("manager")]}, **file)
    [before] = (await head.running("m"))["instances"]
    await router.exit(signal.SIGTERM)

    await replace_in_store(head, *NEWER_PERIOD, "submissions/")

    assert "The stored submission 'router' is set aside" in head.log
    assert (await head.running("m"))["instances"][0]["pid"] == before["pid"]
    assert [team["name"] for team in (await head.get("/admin/teams"))["teams"]] == ["t"]


async def test_the_files_of_an_entry_that_is_set_aside_are_not_taken_for_abandoned_ones(nodes):
    node = await nodes(models={"m": {"fake": True}})
    batch = await Batch.submit(node, lines(2))
    results = await batch.results()
    for path in (node.state_dir / "batch").rglob("*"):
        os.utime(path, (0, 0))
    spellings = b'"segments":', b'"segments":0,"newer":'

    await replace_in_store(node, *spellings, "batch-files/")
    assert (await node.get("/v1/files"))["data"] == []
    await (await Batch.submit(node, lines(1))).results()

    await replace_in_store(node, *reversed(spellings), "batch-files/")
    assert await batch.results() == results
