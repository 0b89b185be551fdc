"""People's own keys and allowance, and what ends them."""

import json
import signal
import stat

import aiohttp
import pytest

from tests.support.commands import poold, running
from tests.support.inprocess import running_here
from tests.support.pool import Node, say
from tests.support.sign_in import own_key, with_sign_in
from tests.support.stand_ins.provider import StandInProvider
from tests.support.waiting import until


async def start_batch(node, headers, model):
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", json.dumps(line | {"body": {"model": model, "messages": say("Hi")}}), filename="in.jsonl")
    file = await node.post("/v1/files", headers=headers, data=form)
    asked = {"input_file_id": file["id"], "endpoint": line["url"], "completion_window": "24h"}
    return file["id"], (await node.post("/v1/batches", asked, headers=headers))["id"]


async def test_nobody_reaches_what_is_anothers(company):
    node, provider = company
    await node.register("m")
    ann = await provider.sign_in(node, "ann", ["staff", "blue-group"])
    key = await own_key(node, ann)
    assert (await node.chat("m", headers=key)).text
    file, batch = await start_batch(node, key, "m")
    assert {row["key"] for row in (await node.get("/v1/usage", headers=ann))["usage"]} == {"ann/laptop"}

    bob = await provider.sign_in(node, "bob", ["staff", "blue-group"])
    lead = await provider.sign_in(node, "ann2", ["staff", "red-leads"])
    for other in (bob, lead, await own_key(node, bob)):
        for path in (
            "/v1/me/keys",
            "/v1/usage",
            "/v1/files",
            "/v1/batches",
            "/admin/keys",
            "/admin/usage",
            "/admin/people",
        ):
            body = (await node.get(path, headers=other)).body.decode()
            assert not any(each in body for each in ("ann/", '"ann"', file, batch)), path
        for verb, path in (
            ("DELETE", "/v1/me/keys/ann/laptop"),
            ("DELETE", "/admin/keys/ann/laptop"),
            ("PATCH", "/admin/keys/ann/laptop"),
            ("DELETE", "/admin/people/ann"),
            ("GET", f"/v1/files/{file}/content"),
            ("DELETE", f"/v1/files/{file}"),
            ("POST", f"/v1/batches/{batch}/cancel"),
        ):
            assert (await node.call(verb, path, headers=other)).status in (401, 403, 404), path
    for name in ("ann", "ann/desktop"):
        assert (await node.post("/admin/keys", {"name": name}, headers=lead)).status == 409
    assert [each["name"] for each in (await node.get("/v1/me/keys", headers=ann))["keys"]] == ["ann/laptop"]
    assert (await node.call("DELETE", "/v1/me/keys/laptop", headers=ann)).status == 200
    assert (await node.chat("m", headers=key)).status == 401


async def test_a_persons_key_is_a_plain_client_in_their_team(company):
    node, provider = company
    root = await provider.sign_in(node, "root", ["platform", "red-group"])
    key = await own_key(node, root, rpm=5)
    assert (await node.get("/v1/me", headers=key)).json == {"name": "root/laptop", "role": "client", "team": "red"}
    # A key that has leaked must not be able to outlive its revocation.
    assert (await node.post("/v1/me/keys", {"name": "more"}, headers=key)).status == 403
    for fields in ({"role": "admin"}, {"team": "blue"}, {"networks": ["10.0.0.0/8"]}):
        assert (await node.post("/v1/me/keys", {"name": "more"} | fields, headers=root)).status == 400
        assert (await node.call("PATCH", "/admin/keys/root/laptop", fields)).status == 400
    assert (await node.post("/v1/me/keys", {"name": "more", "priority": 9}, headers=root)).status == 400
    await provider.sign_in(node, "root", ["platform", "blue-group"])
    assert (await node.get("/v1/me", headers=key))["team"] == "blue"
    for number in range(19):
        await own_key(node, root, f"key-{number}")
    assert "20 keys" in (await node.post("/v1/me/keys", {"name": "more"}, headers=root)).message


async def test_a_team_stays_while_people_are_in_it(tmp_path):
    async with StandInProvider().running() as provider:
        node = with_sign_in(Node(tmp_path), provider.table, oidc={"teams": {"green-group": "green"}})
        try:
            async with running_here(node):
                await node.call("PUT", "/admin/teams/green", {"local_only": True})
                await provider.sign_in(node, "ann", ["staff", "green-group"])
                assert "such as 'ann'" in (await node.call("DELETE", "/admin/teams/green")).message
                await node.call("DELETE", "/admin/people/ann")
                assert (await node.call("DELETE", "/admin/teams/green")).status == 200
        finally:
            await node.close()


async def test_a_member_cannot_flood_the_audit(company, monkeypatch):
    node, provider = company
    monkeypatch.setattr("poold.manager.oversight._MOST_A_DAY", 2)
    ann, bob = await provider.sign_in(node, "ann"), await provider.sign_in(node, "bob")
    made = [await node.post("/v1/me/keys", {"name": name}, headers=ann) for name in "abc"]
    assert [each.status for each in made] == [200, 200, 429]
    assert (await node.call("DELETE", "/v1/me/keys/a", headers=ann)).status == 200
    await own_key(node, bob)


@pytest.mark.slow
async def test_one_allowance_over_keys_routers_and_restarts_until_the_person_is_removed(nodes):
    async with StandInProvider().running() as provider:
        limits = {"member_limits": {"budget": {"tokens": 1, "period": "month"}}}
        head = with_sign_in(nodes.make(), provider.table, cluster={"token": nodes.TOKEN}, oidc=limits)
        await head.start()
        joining = {"token": nodes.TOKEN, "managers": [head.url("manager")]}
        second = await nodes(role="router", cluster=joining, router={"admin_key": "other"})
        await head.register("m")
        ann, bob = await provider.sign_in(head, "ann"), await provider.sign_in(head, "bob")

    async def status(node, headers, expected, path="/v1/me"):
        async def holds():
            return (await node.get(path, headers=headers)).status == expected

        await until(holds)

    assert (await head.chat("m", headers=await own_key(head, ann, "first"))).text
    assert (await head.call("DELETE", "/v1/me/keys/ann/first", headers=ann)).status == 200
    await head.restart(signal.SIGUSR2)
    key = await own_key(second, ann | {"Origin": second.url()}, "second")
    await status(head, key, 200)

    async def has_heard():
        return (await second.get("/v1/usage", headers=key))["budgets"][0]["tokens_left"] == 0

    await until(has_heard)
    for node, headers in ((head, ann), (head, key), (second, key)):
        refused = await node.chat("m", headers=headers)
        assert refused.status == 429, (node.name, headers)
        assert "The person 'ann'" in refused.message

    await head.register("slow", fake_delay_ms=600_000, wait=False)
    batches = [(await start_batch(head, each, "slow"))[1] for each in (bob, await own_key(head, bob))]
    assert "bob/laptop" in (await poold(head, "keys")).out
    await poold(head, "people", "rm", "bob")
    await status(second, {"Cookie": bob["Cookie"]}, 401)

    async def have_ended():
        states = {each["id"]: each["status"] for each in (await head.get("/admin/batches"))["data"]}
        return all(states[each] in ("cancelled", "failed") for each in batches)

    await until(have_ended)
    assert [each["name"] for each in (await head.get("/admin/keys"))["keys"]] == ["ann/second"]

    head.write_config(oidc={"roles": {"staff": "viewer"}})
    await poold(head, "reload")
    await status(second, {"Cookie": ann["Cookie"]}, 200, "/admin/models")
    assert "viewer" in (await poold(head, "people")).out
    await head.exit(signal.SIGUSR2)
    await second.restart(signal.SIGTERM)
    await status(second, {"Cookie": ann["Cookie"]}, 200)


async def test_the_command_line_signs_in_and_out(company, tmp_path):
    node, provider = company
    provider.claims = {"sub": "ann", "groups": ["oncall"]}
    env = {"XDG_CONFIG_HOME": str(tmp_path / "home"), "POOLD_CONFIG": ""}
    with running(node, "login", "--url", node.url(), env=env) as login:
        await login.shows(f"{provider.issuer}/authorize")
        # As a browser, which follows the redirects and has no cookie.
        async with node.session.get(next(each for each in login.output.split() if "/authorize" in each)) as page:
            assert "Go back to the terminal" in await page.text()
        assert await login.exit() == 0
        assert "as ann, with the role viewer" in login.output
    assert stat.S_IMODE((tmp_path / "home/poold/logins.json").stat().st_mode) == 0o600
    assert "ann" in (await poold(None, "people", env=env)).out
    assert "'ann' has the role viewer" in (await poold(None, "people", "rm", "ann", env=env, code=4)).err
    await poold(None, "logout", env=env)
    assert (await node.get("/admin/people"))["people"][0]["sessions"] == 0
