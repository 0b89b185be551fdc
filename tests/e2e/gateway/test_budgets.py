"""Teams, prices and budgets."""

import asyncio
import csv
import io
import signal
import tomllib

import aiohttp
import openai
import pytest
from aiohttp import web

from poold.wire import operations as ops
from tests.support.commands import poold
from tests.support.pool import say
from tests.support.waiting import until

PRICED = {"fake": True, "price": {"input": 2, "output": 10}}
ADMIN = {"admin_key": "admin-key"}


def rows_of(data):
    assert data.startswith(b"\xef\xbb\xbf") and data.endswith(b"\r\n")
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))


async def spend(node, key, model="m", tokens=10):
    return await node.chat(model, headers=key.headers, max_tokens=tokens)


@pytest.mark.slow
async def test_two_routers_and_two_keys_spend_one_budget_through_a_restart_of_each_daemon(
    nodes, make_key, aiohttp_server
):
    hooks, budget, answers = [], 30_000, []

    async def hook(request):
        hooks.append((await request.json())["kind"])
        return web.Response()

    app = web.Application()
    app.router.add_post("/", hook)
    cluster = {"token": nodes.TOKEN}
    teams = {"research": {"budget": {"tokens": budget, "period": "month"}}}
    webhook = {"url": str((await aiohttp_server(app)).make_url("/"))}
    head = await nodes("head", router=ADMIN, cluster=cluster, teams=teams, models={"m": PRICED}, webhook=webhook)
    second = await nodes("second", role="router", router=ADMIN, cluster=cluster | {"managers": [head.url("manager")]})
    await head.running("m")
    keys = [await make_key(second, team="research") for _ in range(2)]

    async def client(node, key):
        while True:
            try:
                reply = await spend(node, key, tokens=50)
            except aiohttp.ClientError:
                reply = None
            if reply and reply.status == 429:
                return
            if reply and reply.status == 200:
                answers.append(reply["usage"])
            await asyncio.sleep(0.1)

    def spent():
        return sum(usage["total_tokens"] for usage in answers)

    clients = asyncio.gather(*(client(node, key) for node in (head, second) for key in keys))
    for node, share in ((second, 0.15), (head, 0.4)):
        await until(lambda share=share: spent() > share * budget)
        await node.restart(signal.SIGUSR2)
    await clients

    assert budget <= spent() <= budget + 2 * answers[0]["total_tokens"]
    await second.get("/admin/usage")
    rows = rows_of((await head.get("/admin/usage?format=csv&team=research")).body)
    sums = [sum(float(row[name]) for row in rows) for name in ("prompt_tokens", "completion_tokens", "cost")]
    prompt, completion = (sum(usage[name] for usage in answers) for name in ("prompt_tokens", "completion_tokens"))
    assert sums == [prompt, completion, pytest.approx((2 * prompt + 10 * completion) / 1e6)]
    await until(lambda: len(hooks) >= 2)
    assert hooks == ["budget_low", "budget_spent"]

    # Without the manager, and over its own restart, the router still refuses. The client asks only once.
    await head.exit(signal.SIGUSR2)
    await second.restart(signal.SIGTERM)
    sent = []
    http_client = openai.DefaultAsyncHttpxClient(
        event_hooks={"request": [lambda request: asyncio.sleep(0, sent.append(1))]}
    )
    with pytest.raises(
        openai.RateLimitError, match=r"The team 'research' has spent .* renews at \d{4}-\d\d-01T00:00:00Z"
    ) as refusal:
        await (
            second.openai(keys[0].secret)
            .with_options(max_retries=3, http_client=http_client)
            .chat.completions.create(model="m", messages=say("Hi"))
        )
    assert (refusal.value.code, refusal.value.type, len(sent)) == ("insufficient_quota", "insufficient_quota", 1)
    own = await second.get("/v1/usage", headers=keys[0].headers)
    assert (own["usage"], own["budgets"][0]["tokens_left"]) == (None, 0)

    head.write_config(teams={"research": {"budget": {"tokens": 2 * budget}}})
    await head.start()

    async def is_served():
        return (await spend(second, keys[0])).status == 200

    await until(is_served)


async def test_a_key_changes_without_a_new_secret_and_history_stays(nodes, make_key):
    node = await nodes(router=ADMIN)
    await node.register("m", price=PRICED["price"])
    for team in ("=cmd|' /C calc'!A0", "Büro 2"):
        await poold(node, "teams", "set", team)
    key, other = await make_key(node, team="=cmd|' /C calc'!A0", rpm=1), await make_key(node)
    used = (await spend(node, key))["usage"]["prompt_tokens"]
    await spend(node, other)
    assert (await spend(node, key)).error == (429, "rate_limit_exceeded")

    await poold(node, "models", "set", "m", "price.output=20")
    await poold(
        node, "keys", "set", key.name, "--team", "Büro 2", "--unset", "rpm", "--cost", "0.0003", "--period", "day"
    )
    assert (await spend(node, key)).status == 200
    refusal = await spend(node, key)
    assert (refusal.error, refusal.headers["x-should-retry"]) == ((429, "insufficient_quota"), "false")
    assert (await spend(node, other)).status == 200

    costs = [(2 * used + 10 * price) / 1e6 for price in (10, 20)]
    own = await node.get("/v1/usage", headers=key.headers)
    assert [(row["key"], row["team"][0], row["cost"]) for row in own["usage"]] == [
        (key.name, "=", costs[0]),
        (key.name, "B", costs[1]),
    ]
    assert [(each["scope"], each["spent_cost"], each["cost_left"]) for each in own["budgets"]] == [
        ("key", pytest.approx(sum(costs)), 0)
    ]
    assert (await node.get(f"/v1/usage?key={other.name}", headers=key.headers)).status == 400
    assert (await node.get("/v1/usage", headers={})).status == 401
    by_team = rows_of((await poold(node, "usage", "--by", "team", "--csv")).out.replace("\n", "\r\n").encode())
    assert [(row["team"], row["requests"]) for row in by_team] == [
        ("", "2"),
        ("'=cmd|' /C calc'!A0", "1"),
        ("Büro 2", "1"),
    ]

    await poold(node, "keys", "set", key.name, "--cost", "1")
    assert (await spend(node, key)).status == 200
    assert "1 in cost a day" in (await poold(node, "keys")).out
    await node.call("PATCH", f"/admin/keys/{key.name}", {"models": ["other"]})
    assert (await spend(node, key)).status == 403
    await node.call("PATCH", f"/admin/keys/{key.name}", {"models": None, "expires_at": 1})
    assert (await spend(node, key)).status == 401


async def test_a_budget_that_is_set_later_counts_what_was_spent_before_it(pool, make_key):
    key = await make_key(pool)
    await spend(pool, key, "a", 100)
    await pool.call("PATCH", f"/admin/keys/{key.name}", {"budget": {"tokens": 100, "period": "week"}})
    assert (await spend(pool, key, "a")).error == (429, "insufficient_quota")
    await pool.call("DELETE", f"/admin/keys/{key.name}")


async def test_bad_budgets_are_refused_and_a_model_without_a_price_is_named(nodes, make_key):
    node = await nodes(router=ADMIN, models={"free": {"fake": True, "min_replicas": 0}})
    for budget, cause in (
        ({"tokens": -1, "period": "day"}, "budget.tokens must be 0 or more"),
        ({"cost": "5", "period": "day"}, "budget.cost must be a number"),
        ({"tokens": True, "period": "day"}, "must be a whole number"),
        ({"tokens": 1, "period": "year"}, "must be one of 'day', 'week', 'month'"),
        ({"tokens": 1}, "budget.period is required"),
        ({"period": "day"}, "budget.tokens or cost is required"),
    ):
        assert cause in (await node.call("PUT", "/admin/teams/t", {"budget": budget})).message
    await poold(node, "teams", "set", "t", "--cost", "nan", "--period", "day", code=2)
    assert "no price" in (await poold(node, "teams", "set", "team", "--cost", "5", "--period", "month")).err
    assert "Did you mean 'team'?" in (await node.post("/admin/keys", {"name": "k", "team": "Team"})).message
    key = await make_key(node, team="team")
    assert "has no price" in (await node.register("also-free", min_replicas=0, wait=False))["warnings"][0]
    assert f"such as {key.name!r}" in (await node.call("DELETE", "/admin/teams/team")).message
    await poold(node, "keys", "set", key.name, "--unset", "team")
    await poold(node, "teams", "rm", "team")
    assert (await node.get("/admin/teams")).json == {"teams": []}


async def test_teams_come_from_a_config_and_go_through_export_and_apply(nodes, make_key):
    filed = {"filed": {"budget": {"cost": 2.5, "period": "week"}}}
    node = await nodes(router=ADMIN, teams=filed)
    await poold(node, "teams", "set", "R&D / lab")
    assert "Change it there" in (await poold(node, "teams", "set", "filed", "--cost", "9", code=1)).err
    (file := node.folder / "export.toml").write_text((await poold(node, "export")).out)
    assert tomllib.loads(file.read_text()) == {"teams": filed | {"R&D / lab": {}}}
    assert "Nothing to change" in (await poold(node, "apply", file)).out
    file.write_text('[teams.new]\nbudget = { tokens = 5, period = "day" }\n')
    assert (await poold(node, "apply", file, "--prune", "--json")).json["changes"] == [
        "add team new",
        "remove team R&D / lab",
    ]

    await make_key(node, team="filed")
    del node.config["teams"]
    node.write_config()
    assert "still has keys, so it stays" in (await poold(node, "reload", code=5)).err
    await node.restart()
    assert [(team["name"], team["budget"]["period"]) for team in (await node.get("/admin/teams"))["teams"]] == [
        ("filed", "week"),
        ("new", "day"),
    ]


async def test_a_total_counts_earlier_months_and_never_renews(nodes, make_key):
    node = await nodes(router=ADMIN, models={"m": PRICED})
    await poold(node, "teams", "set", "old")
    key = await make_key(node, team="old")
    row = {"day": "2020-01-01", "key": "gone", "team": "old", "model": "m", "prompt_tokens": 1000}
    sent = await node.post(ops.ADD_USAGE.path, {"router": "late", "id": "1", "rows": [row]}, role="manager")
    assert sent.status == 200, sent
    await poold(node, "teams", "set", "old", "--tokens", "1000", "--period", "total")

    async def spent():
        return (await node.get("/v1/usage", headers=key.headers))["budgets"][0]["spent_tokens"]

    for _ in ("set later", "found at the start"):
        await until(spent)
        reply = await spend(node, key)
        assert (await spent(), reply.error) == (1000, (429, "insufficient_quota"))
        assert "1,000 tokens in total. It does not renew." in reply["error"]["message"]
        await node.restart()
