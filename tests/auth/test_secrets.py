"""Where a key's secret comes from, how it is presented, and what stands in for it."""

import time
from base64 import b64encode

import pytest
from aiohttp.test_utils import make_mocked_request
from attrs import evolve

from poold.auth.keyring import Keyring
from poold.config.loading import config_from
from poold.domain.access import KeyView, RetiredSecret, hash_key
from poold.domain.errors import PoolError, StartupError
from poold.router.table import RouteTable
from poold.wire.routes import Policy
from tests.auth.test_roles import key
from tests.support.commands import poold

PROXY, OFFICE, OUTSIDE = "10.1.0.9", "10.1.2.3", "192.0.2.7"


def basic(password):
    return {"Authorization": f"Basic {b64encode(f'any:{password}'.encode()).decode()}"}


@pytest.mark.parametrize(
    ("address", "headers", "expected"),
    [
        (OFFICE, {}, "office"),
        (f"::ffff:{OFFICE}", {"Host": "ollama:11434"}, "office"),
        ("10.1.5.1", key("any text"), "lab"),
        ("10.9.0.1", {}, "has expired"),
        (OUTSIDE, {}, "is needed"),
        (OUTSIDE, key("known"), "own"),
        (OFFICE, key("known"), "own"),
        (OUTSIDE, basic("known"), "own"),
        (OFFICE, {"Authorization": "Basic not base64 é"}, "office"),
        (OFFICE, key("sk-poold-revoked"), "not known"),
        (OFFICE, key("revoked"), "not known"),
        (OFFICE, basic("revoked"), "not known"),
        (OFFICE, {"x-api-key": "expired"}, "has expired"),
        (OFFICE, {"Origin": "https://evil.example"}, "cors_origins"),
        (OFFICE, {"Origin": "null"}, "cors_origins"),
        (OFFICE, {"Sec-Fetch-Site": "cross-site"}, "another site"),
        (OFFICE, {"Origin": "https://chat.example"}, "office"),
        (PROXY, {"Origin": "https://llm.example", "X-Forwarded-For": OFFICE}, "office"),
        (OFFICE, {"Host": "evil.example", "Origin": "http://evil.example"}, "public_url"),
        (OFFICE, {"Host": "LLM.example:443"}, "office"),
        (OFFICE, {"Host": "[fd00::1]:8000"}, "office"),
        (OFFICE, {"X-Forwarded-For": OUTSIDE}, "trusted_proxies"),
        (OFFICE, {"Forwarded": f"for={OUTSIDE}"}, "trusted_proxies"),
        (OUTSIDE, {"X-Forwarded-For": OFFICE}, "is needed"),
        (PROXY, {}, "no client"),
        (PROXY, {"X-Forwarded-For": f"{OFFICE}, unknown"}, "no client"),
        (PROXY, {"X-Forwarded-For": f"{OFFICE}, {OUTSIDE}"}, "is needed"),
        (PROXY, {"X-Forwarded-For": f"{OUTSIDE}, {OFFICE}:5000, {PROXY}"}, "office"),
    ],
)
def test_a_network_stands_in_for_a_key_only_where_the_address_is_the_authors(address, headers, expected):
    router = {
        "trusted_proxies": [PROXY],
        "cors_origins": ["https://chat.example", "*"],
        "public_url": "https://llm.example/pool/",
    }
    keys = {
        "1": KeyView(name="office", networks=("10.1.0.0/16",)),
        "2": KeyView(name="lab", networks=("10.1.5.0/24",)),
        hash_key("known"): KeyView(name="own"),
        hash_key("expired"): KeyView(name="old", networks=("10.9.0.0/16",), expires_at=1),
    }
    table = RouteTable()
    table.apply(evolve(table.whole(), policy=Policy(keys=keys, retired={hash_key("revoked"): RetiredSecret("gone")})))
    request = make_mocked_request("GET", "/v1/models", {"Host": "10.0.0.1:8000"} | headers).clone(remote=address)
    try:
        outcome = Keyring(config_from({"router": router}, None, {}), table).identify(request).name
    except PoolError as error:
        outcome = error.message
    assert expected in outcome if " " in outcome else expected == outcome


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({}, "no sha256"),
        ({"sha256": "the-secret-itself"}, "64 hex digits"),
        ({"sha256": "a" * 64, "secret": "the-secret-itself"}, "secret is not a known key"),
        ({"sha256": "a" * 64, "networks": ["10.1.2.3/16"]}, "host bits"),
        ({"sha256": "a" * 64, "networks": ["10.0.0.0/8"], "role": "viewer"}, "only for the role client"),
    ],
)
def test_a_bad_key_in_a_file_is_named(fields, problem):
    with pytest.raises(StartupError, match=problem) as refused:
        config_from({"keys": {"k": fields}}, None, {})
    assert "the-secret-itself" not in str(refused.value)


async def test_a_rotated_key_keeps_all_but_its_secret(pool, monkeypatch):
    await pool.register("m")
    budget = {"tokens": 1000, "period": "month"}
    made = await pool.post("/admin/keys", {"name": "k", "secret": "first", "budget": budget})
    await pool.post("/admin/keys", {"name": "anyone", "networks": ["127.0.0.0/8"]})
    assert made["hint"] == ""
    assert (await pool.post("/admin/keys", {"name": "twin", "sha256": hash_key("first").upper()})).status == 409
    used = (await pool.chat("m", headers=key("first")))["usage"]["total_tokens"]
    async with pool.openai("first") as client:
        file = await client.files.create(file=("in.jsonl", b"{}\n"), purpose="batch")

    async def names(*secrets):
        return [(await pool.get("/v1/me", headers=key(each))).json.get("name") for each in secrets]

    second = (await poold(pool, "keys", "rotate", "k", "--overlap", "1h")).out.strip()
    assert await names("first", second, "other") == ["k", "k", "anyone"]
    assert (await pool.get("/v1/usage", headers=key(second)))["budgets"][0]["spent_tokens"] == used
    assert (await pool.get(f"/v1/files/{file.id}", headers=key(second))).status == 200
    third = (await pool.post("/admin/keys/k/rotate", {"overlap_s": 60}))["key"]
    assert await names("first", second, third) == [None, "k", "k"]
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert await names(second, third) == [None, "k"]


@pytest.mark.slow
async def test_a_files_key_follows_the_file_and_what_it_has_spent_counts_once(nodes, tmp_path):
    pool = await nodes(teams={"red": {}})

    async def reload(**keys):
        pool.config |= {"keys": keys}
        pool.write_config()
        return await pool.post("/admin/reload")

    async def spent(secret):
        return (await pool.get("/v1/usage", headers=key(secret)))["budgets"][0]["spent_cost"]

    filed = {"sha256": hash_key("sk-old"), "team": "red", "budget": {"cost": 10, "period": "month"}, "spent": 2.5}
    await pool.post("/admin/keys", {"name": "anyone", "networks": ["127.0.0.1"]})
    refused = (await reload(k=filed, anyone={"sha256": "a" * 64}, lost={"sha256": "b" * 64, "team": "x"}))["refused"]
    assert ["is taken" in refused[0], "no team 'x'" in refused[1]] == [True, True]
    assert await spent("sk-old") == 2.5
    assert "is defined in" in (await pool.call("DELETE", "/admin/keys/k")).message
    await reload()
    assert (await pool.get("/v1/me", headers=key("sk-old"))).status == 401
    await reload(k=filed | {"rpm": 5, "spent": 7})
    await pool.restart()
    assert await spent("sk-old") == 2.5

    (file := tmp_path / "keys.toml").write_text(f'[keys.applied]\nsha256 = "{hash_key("sk-two")}"\nrpm = 3\n')
    assert "add key applied" in (await poold(pool, "apply", file)).out
    assert "Nothing to change" in (await poold(pool, "apply", file)).out
    assert (await pool.get("/v1/me", headers=key("sk-two")))["name"] == "applied"
    file.write_text(f'[keys.applied]\nsha256 = "{hash_key("sk-three")}"\n')
    assert "Revoke it first" in (await poold(pool, "apply", file, code=2)).err
