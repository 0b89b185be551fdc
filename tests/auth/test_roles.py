"""What each role may see and do."""

import json
import re
import sys
from fnmatch import fnmatchcase

import pytest

from poold.domain.errors import PoolError, StartupError
from poold.net.server.api import Api
from poold.protocols.registry import ENDPOINTS
from poold.wire import operations as ops
from poold.wire.access.roles import AccessRole, Principal, acting_as
from tests.support.commands import poold
from tests.support.waiting import until
from tests.test_manual import quoted, rows, section

TABLE = [(quoted(routes), roles.split(", ")) for routes, roles in rows(section("running/access.md", "Roles"))]
NOT_IN_OPENAPI = (
    "GET /health, GET /openapi.json, GET /, GET /dashboard/main.js, GET /metrics, "
    "GET /admin/history, GET /admin/batches, POST /admin/batches/{id}/cancel, "
    "GET /admin/files/{id}/content"
)


def key(secret):
    return {"Authorization": f"Bearer {secret}"} if secret else {}


def documented_roles(route):
    if route in (f"POST {each.path}" for each in ENDPOINTS):
        # The manual calls them "the other inference routes".
        route = "POST /v1/completions"
    return next(roles for patterns, roles in TABLE if any(fnmatchcase(route, each) for each in patterns))


async def test_every_route_admits_the_roles_that_the_manual_names(pool):
    paths = (await pool.get("/openapi.json"))["paths"]
    entries = [(verb.upper(), path, each) for path in paths for verb, each in paths[path].items() if verb != "servers"]
    routes = {f"{verb} {path}": each["tags"][0] for verb, path, each in entries}
    routes |= dict.fromkeys(NOT_IN_OPENAPI.split(", "), "admin")
    assert len(routes) > 150
    wrong = {}
    for route, group in routes.items():
        (verb, path), listener = route.split(), group if group in ("manager", "worker") else "router"
        admitted = []
        for role in ("", *AccessRole):
            # Whoever is admitted gets 400 for this body, so nothing changes.
            body = None if verb == "GET" else []
            reply = await pool.call(verb, re.sub(r"{\w+}", "absent", path), body, role=listener, headers=key(role))
            admitted += [role or "anyone"] * (reply.status not in (401, 403))
        # Managers and workers take only the cluster token.
        expected = documented_roles(route) if listener == "router" or path == "/health" else []
        # These callers have keys, and no sessions.
        expected = [] if expected == ["any session"] else expected
        if admitted != (["anyone", *AccessRole] if expected == ["anyone"] else expected):
            wrong[route] = admitted
    assert wrong == {}


async def test_the_manager_checks_the_caller_by_itself(pool):
    for operation in ops.ADMIN:
        for role in set(AccessRole) - set(documented_roles(f"{operation.method} /admin{operation.path}")):
            with acting_as(Principal(name="x", role=role)), pytest.raises(PoolError, match=f"has the role {role}"):
                await pool.leader.call(operation, None)


async def test_a_route_without_a_permission_does_not_start():
    api = Api("router", print, print)
    with pytest.raises(StartupError, match="states no permission"):
        api.mount([ops.HEARTBEAT], None)
    api.app.router.add_get("/forgotten", unreached)
    with pytest.raises(StartupError, match="states no permission"):
        api.finish()


async def unreached(_):
    raise AssertionError


async def test_a_lead_reaches_only_plain_keys_of_their_own_team(pool):
    await pool.register("m")
    theirs = await pool.post("/admin/keys", {"name": "blue-1", "team": "blue"})
    lead = key("lead")
    ours = await pool.post("/admin/keys", {"name": "red-1", "rpm": 5}, headers=lead)
    assert ours["team"] == "red"
    for made in (theirs, ours):
        assert (await pool.chat("m", headers=key(made["key"]))).text

    for path in ("keys", "teams", "usage", "usage?format=csv", "usage?team=blue", "usage?key=blue-1"):
        shown = (await pool.get(f"/admin/{path}", headers=lead)).body
        assert (b"blue" in shown, b"red-1" in shown) == (False, "blue" not in path), path
    for verb in ("PATCH", "DELETE"):
        refused = await pool.call(verb, "/admin/keys/blue-1", {}, headers=lead)
        assert refused.error == (404, "not_found")
        assert (await pool.call(verb, "/admin/keys/a-viewer", {}, headers=lead)).status == 403
    assert "blue" not in (await pool.call("DELETE", "/admin/keys/blu-1", headers=lead)).message
    for fields in ({"team": "blue"}, {"role": "admin"}, {"priority": 9}, {"networks": ["10.0.0.0/8"]}):
        assert (await pool.post("/admin/keys", {"name": "more"} | fields, headers=lead)).status == 403
        assert (await pool.call("PATCH", "/admin/keys/red-1", fields, headers=lead)).status == 403
    assert (await pool.post("/admin/keys", {"name": "more", "secret": "the-admin-key"}, headers=lead)).status == 403
    assert (await pool.call("PATCH", "/admin/keys/red-1", {"team": None}, headers=lead)).status == 403
    assert (await pool.call("PATCH", "/admin/keys/red-1", {"rpm": 9}, headers=lead))["rpm"] == 9
    assert (await pool.call("DELETE", "/admin/keys/red-1", headers=lead)).status == 200
    assert (await pool.post("/admin/keys", {"name": "x", "role": "lead"})).status == 400


async def test_no_role_below_admin_reads_a_secret_or_a_prompt(pool, tmp_path):
    script = "import sys; sys.exit(' '.join(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "{port}", "--token=hush-flag", "hush-word", '{"password": "hush-json"}']
    failing = {"fake": False, "engine": "command", "memory_gib": 0, "command": command, "wait": False}
    await pool.register("fake", args=["--hf-token", "hush-arg"], env={"TOKEN": "hush-env"})
    for alias in ("broken", "gone"):
        await pool.register(alias, **failing)
        await pool.model_when(alias, lambda model: model["status"] == "ERROR")
    assert "hush-word" in (await pool.model("broken"))["error"]
    await pool.call("DELETE", "/admin/models/gone")
    remote = {"url": "http://127.0.0.1:1/v1?k=hush-query", "api_key": "hush-key", "headers": {"X-A": "hush-header"}}
    await pool.register("remote", fake=False, wait=False, engine="remote", **remote)
    await pool.call("PATCH", "/admin/models/remote", {"api_key": "hush-later"})
    await pool.running("fake")
    assert (await pool.admin("fake", "canary", {"changes": {"args": ["--hf-token", "hush-canary"]}})).status == 200

    paths = [each.path for each in (*ops.ADMIN, *ops.ROUTER) if each.method == "GET"]
    shown = {
        path: await pool.get(f"/admin{path}", headers=key("operator"))
        for path in {each.format(alias=alias) for each in paths for alias in ("fake", "broken", "remote")}
    }
    assert {path: reply.status for path, reply in shown.items() if reply.status != 200} == {
        "/logs/broken": 403,
        **{f"/models/{alias}/canary/pairs": 403 for alias in ("fake", "broken", "remote")},
        **{f"/models/{alias}/canary": 404 for alias in ("broken", "remote")},
    }
    assert "may hold prompts" in shown["/logs/broken"].message
    assert shown["/models/fake"]["args"] == ["--hf-token", "***"]
    assert "--hf-token ***" in str(shown["/logs/fake"]["lines"])
    shown["wake"] = await pool.post("/admin/models/broken/wake", headers=key("operator"))
    shown["chat"] = await pool.chat("broken", headers=key("client"))
    shown["audit"] = await pool.get("/admin/audit")
    assert "cannot serve" in shown["chat"].message
    assert {path: re.findall(rb"hush-\w+", reply.body) for path, reply in shown.items() if b"hush" in reply.body} == {}

    exported = await poold(pool, "export", "--admin-key", "viewer")
    assert "hush" not in exported.out
    (file := tmp_path / "viewed.toml").write_text(exported.out)
    assert "Only an admin's export" in (await poold(pool, "apply", file, code=2)).err


async def test_a_failed_canarys_arguments_stay_hidden_after_the_next_one(pool):
    await pool.register("m")
    command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[2])", "{port}", "--token=hush-flag"]
    changes = {"engine": "command", "command": command, "fake": False, "memory_gib": 0}
    started = await pool.post("/admin/models/m/canary", {"changes": changes})
    assert started.status == 200, started

    async def has_ended():
        return "hush-flag" in (await pool.get("/admin/models/m/canary")).json.get("error", {}).get("message", "")

    await until(has_ended)
    assert (await pool.post("/admin/models/m/canary", {"changes": {"system_prompt": "Be brief."}})).status == 200
    assert b"hush" in (await pool.get("/admin/events")).body
    for path in ("events", "events/search", "timeline", "overview", "pool", "models/m/canary", "audit"):
        assert re.findall(rb".{0,200}hush", (await pool.get(f"/admin/{path}", headers=key("viewer"))).body) == [], path


async def test_the_command_line_takes_any_key_and_says_what_it_lacks(pool):
    await pool.register("m")
    env = {"POOLD_URL": pool.url()}
    assert "m" in (await poold(None, "status", env=env | {"POOLD_API_KEY": "viewer"})).out
    refused = await poold(None, "models", "sleep", "m", "--admin-key", "viewer", env=env, code=4)
    assert "'a-viewer' has the role viewer" in refused.err
    assert "needs the role operator or admin" in refused.err
    assert "which has the role client" in (await poold(None, "status", "--admin-key", "client", env=env, code=4)).err
    await poold(None, "models", "sleep", "m", "--admin-key", "operator", env=env)
    pinned = await pool.post("/admin/models/load", {"model_id": "m", "gpu_id": "0"}, headers=key("operator"))
    assert pinned.error == (403, "forbidden")
    assert (await pool.get("/v1/me", headers=key("lead"))).json == {"name": "a-lead", "role": "lead", "team": "red"}
    assert (await pool.get("/v1/me", headers=key("the-admin-key")))["role"] == "admin"
    assert "a-operator  model.sleep m" in (await poold(None, "audit", "--since=1h", "--admin-key=viewer", env=env)).out


@pytest.mark.slow
async def test_a_router_passes_its_caller_to_a_manager_elsewhere(nodes):
    head = await nodes(role="manager", cluster={"token": nodes.TOKEN})
    joining = {"token": nodes.TOKEN, "managers": [head.url("manager")]}
    router = await nodes(role="router", cluster=joining, router={"admin_key": "adm", "open_metrics": True})
    command = {"engine": "command", "command": ["serve", "--port={port}", "hush"], "memory_gib": 0}
    await router.register("m", fake=False, wait=False, **command)
    viewer = key((await router.post("/admin/keys", {"name": "eyes", "role": "viewer"}))["key"])
    # Only a daemon may say for whom it calls.
    forged = {"X-Poold-Principal": json.dumps({"name": "x", "role": "admin"})}
    shown = await router.get("/admin/models/m", headers=viewer | forged)
    assert shown["command"] == ["***", "--port=***", "***"]
    assert [each["via"] for each in (await router.get("/admin/audit"))["changes"]] == [
        "the admin key, from 127.0.0.1"
    ] * 2
    assert (await router.get("/metrics", headers={})).status == 200
