"""The pool's memory of its requests, the report, and the replay, on real daemons."""

import asyncio
import csv
import io
import signal
import time

import pytest

from poold.store.archive import REQUESTS_FILE
from poold.store.history.requests import RequestLog
from poold.wire.history.requests import RequestsQuery
from tests.e2e.watch.planted import plant_causes
from tests.support.cluster import leader_among, quick
from tests.support.commands import poold
from tests.support.etcd import EtcdCluster
from tests.support.waiting import until

pytestmark = pytest.mark.slow


async def past(node, query=""):
    return (await node.get(f"/admin/requests?{query}")).json.get("requests", [])


async def hours_agree(node, aliases):
    """Within 2%. The engines are read before and after the report, since their clocks run on meanwhile."""

    async def engines():
        return await asyncio.gather(*map(node.engine, aliases))

    before, report, after = await engines(), await node.get("/admin/report?advice=false"), await engines()
    agree = True
    for kind in ("awake", "busy"):
        ours = sum(3600 * each[f"{kind}_gpu_hours"] for each in report["models"] if each["model"] in aliases)
        least, most = (sum(engine[f"{kind}_s"] for engine in reading) for reading in (before, after))
        print(f"{kind}: {ours:.2f} s reported, {least:.2f} to {most:.2f} s in the engines")
        agree &= 0.98 * least <= ours <= 1.02 * most
    return agree


async def test_the_search_and_the_report_name_each_planted_cause(nodes, tmp_path):
    began = time.time()
    node = await plant_causes(nodes)
    await until(lambda: past(node, "id=plain-69"))

    found = {each["id"]: each for each in await past(node, "limit=1000")}
    causes = {name: (found[name]["cause"], found[name]["held_by"]) for name in ("cold", "evicts", "paused", "refused")}
    assert causes == {
        "cold": ("start", None),
        "evicts": ("eviction", "second"),
        "paused": ("pause", "second"),
        "refused": ("queue_full", None),
    }
    assert found["queued"]["cause"] == "queue" and found["queued"]["queue_s"] > 0.5
    assert found["paused"]["pause_s"] > 0.6
    parts = ("queue_s", "wake_s", "pause_s", "first_token_s", "generation_s")
    assert all(each["duration_s"] == pytest.approx(sum(each[p] for p in parts), abs=0.001) for each in found.values())
    assert b"private" not in b"".join(each.read_bytes() for each in node.state_dir.glob("requests.db*"))

    assert "a pause, as second held the GPU" in (await poold(node, "requests", "--id", "paused")).out
    refused = await poold(node, "requests", "--status", 429, "--model", "narrow", "--since", "1h", "--json")
    assert [each["id"] for each in refused.json["requests"]] == ["refused"]
    assert "paused" in [each["id"] for each in await past(node, "min_duration_s=2")]
    assert await past(node, f"until={began}") == await past(node, "key=nobody") == []
    assert "to wake first" in (await poold(node, "events", "--since", "1h")).out
    assert not (await poold(node, "events", "--since", "2000-01-01", "--until", "2000-01-02")).out

    text = (await poold(node, "report")).out
    for said in ("a cold start", "an eviction, as second", "a pause, as second", "a full queue", "keep evicting"):
        assert said in text
    assert "poold models set idle always_on=false" in text
    rows = list(csv.DictReader(io.StringIO((await poold(node, "report", "--csv")).out.removeprefix("\ufeff"))))
    assert [(row["requests"], row["failed"]) for row in rows if (row["kind"], row["model"]) == ("model", "narrow")] == [
        ("3", "1")
    ]
    await poold(node, "report", "--html", tmp_path / "report.html")
    assert (page := (tmp_path / "report.html").read_text()).count("<svg") > 3 and "a full queue" in page

    replayed = (await poold(node, "simulate", "--pool", "--wait-s", 0.3, "--add-hosts", 1, "--json")).json
    assert replayed["real"]["late_percent"] > 5 and replayed["difference_points"] <= 3
    assert replayed["what_if"]["late_percent"] < replayed["reproduced"]["late_percent"]
    changes = ("--rate-scale", 2, "--add-model", "first")
    assert (await poold(node, "simulate", "--pool", *changes)).out.startswith("The simulation reproduces")
    await poold(node, "simulate", "--pool", "--add-hosts", -1, code=2)
    await poold(node, "models", "set", "idle", "always_on=false")
    assert "always_on" not in (await poold(node, "report")).out

    # Workers report each change late, more so on a busy machine. A longer run outgrows that, but not a wrong rate.
    awake = ("first", "narrow", "idle")
    for seconds in (1, 2, 4, 8, 16, 32):
        await asyncio.gather(*(node.chat(each, max_tokens=seconds, fake={"token_ms": 1000}) for each in awake))
        if await hours_agree(node, (*awake, "second")):
            return
    pytest.fail("The reported hours differ from those of the engines.")


async def test_requests_outlast_an_absent_manager_and_restarts(nodes):
    head, _ = await nodes.cluster(1, worker={"simulated_gpus": [24]})
    router = await nodes("edge", role="router", cluster={"token": nodes.TOKEN, "managers": [head.url("manager")]})
    (instance,) = (await head.register("m", memory_gib=8))["instances"]
    await head.chat("m", headers={"X-Request-Id": "before"})
    await router.chat("m", headers={"X-Request-Id": "elsewhere"})

    async def kept():
        return sorted(each["id"] for each in await past(head))

    async def has(*names):
        return await kept() == sorted(names)

    await until(lambda: has("before", "elsewhere"))
    await head.exit(signal.SIGKILL)
    killed_at = time.monotonic()
    assert (await router.chat("m", headers={"X-Request-Id": "meanwhile"})).status == 200
    await until(lambda: list(router.state_dir.glob("requests.d/*.json")))
    await router.restart(signal.SIGKILL)
    await head.start()
    away_s = time.monotonic() - killed_at
    await until(lambda: has("before", "elsewhere", "meanwhile"))
    await head.running("m")
    (model,) = (await head.get("/admin/report?advice=false"))["models"]
    assert model["requests"] == 3
    assert 3600 * model["awake_gpu_hours"] == pytest.approx((await head.engine(instance))["awake_s"], abs=away_s / 2)


async def test_the_next_leader_has_the_requests_of_one_that_is_gone(nodes, tmp_path):
    first, second = (nodes.make(name, **quick()) for name in ("first", "second"))
    async with EtcdCluster(tmp_path, members=1) as etcd:
        for node in nodes.all:
            managers = [each.url("manager") for each in nodes.all]
            node.write_config(manager={"etcd": etcd.endpoints}, cluster={"managers": managers})
        await first.start()
        await leader_among([first])
        await first.register("m")
        await first.chat("m", headers={"X-Request-Id": "early"})
        await second.start()
        copied = RequestLog(second.state_dir / REQUESTS_FILE)
        await until(lambda: copied.search(RequestsQuery(id="early")))
        await copied.close()

        await first.exit(signal.SIGTERM)
        await leader_among([second])

        assert [each["id"] for each in await past(second)] == ["early"]
        (model,) = (await second.get("/admin/report?advice=false"))["models"]
        assert model["requests"] == 1
