"""The audit of changes."""

import pytest

from poold.manager.state import audit
from tests.auth.test_roles import key


async def changes(node, **query):
    found = (await node.get("/admin/audit", params=query))["changes"]
    return [(each["actor"], each["action"], each["subject"], each["before"], each["after"]) for each in found]


async def test_only_the_latest_changes_are_kept(pool, monkeypatch):
    monkeypatch.setattr(audit, "KEPT", 20)
    monkeypatch.setattr(audit, "_PAGE", 3)
    for rpm in range(1, 31):
        await pool.call("PUT", "/admin/teams/t", {"rpm": rpm}, headers=key("admin"))
    assert [after["rpm"] for *_, after in await changes(pool, actor="a-admin")] == list(range(11, 31))
    assert await changes(pool, limit=1) == [("a-admin", "team.change", "t", {"rpm": 29}, {"rpm": 30})]
    assert len(await pool.leader.registry.store.read_range("audit/0", "audit/1")) == 20
    assert await changes(pool, until="2001-01-01T00:00Z") == await changes(pool, since=9e9) == []
    assert "since must be" in (await pool.get("/admin/audit?since=lately")).message


@pytest.mark.slow
async def test_each_change_names_its_own_cause_and_outlasts_a_kill(nodes):
    node = await nodes(router={"admin_key": "adm"}, teams={"red": {"rpm": 5}}, worker={"crash_limit": 1})
    await node.register("m", env={"TOKEN": "one"})
    await node.call("PATCH", "/admin/models/m", {"env": {"TOKEN": "two"}, "args": ["--fake-fail-start"]})
    await node.model_when("m", lambda model: model["rolled_back"])
    made = await node.post("/admin/keys", {"name": "ops", "role": "operator"})
    await node.post("/admin/models/m/stop", headers=key(made["key"]))
    await node.post("/admin/workers/node-1/drain", headers=key(made["key"]))
    await node.post("/admin/keys/ops/rotate")
    assert (await node.post("/admin/keys", {"name": "ops"})).status == 409
    await node.call("DELETE", "/admin/keys/ops")
    await node.restart()

    found, hidden = await changes(node), {"env": {"TOKEN": "***"}}
    assert found[0] == (f"{node.config_file} on node-1", "team.add", "red", None, {"name": "red", "rpm": 5})
    assert found[2][3:] == (hidden | {"args": None}, hidden | {"args": ["--fake-fail-start"]})
    assert [f"{actor} {action}" for actor, action, *_ in found[1:]] == [
        *("admin model.add", "admin model.change", "poold model.rollback", "admin key.add"),
        *("ops model.stop", "ops worker.drain", "admin key.rotate", "admin key.remove"),
    ]
