"""`poold import litellm`. The keys are rows in the form that LiteLLM's API gives them."""

import codecs
import hashlib
import json
import tomllib

import pytest
from aiohttp import web

from tests.support.commands import poold

CONFIG = """
include: [more/models.yaml]
credential_list:
  - {credential_name: shared, credential_values: {api_base: "${SERVICE}/b/", api_key: os.environ/SERVICE_KEY}}
model_list:
  - model_name: chat
    litellm_params: &local {model: hosted_vllm/org/big, api_base: os.environ/LOCAL, weight: 3, order: 1}
    model_info: {input_cost_per_token: 2e-6, output_cost_per_token: "0.000008", access_groups: [usual]}
  - model_name: chat
    litellm_params: {<<: *local, model: openai/small, weight: 1, temperature: '0.2', extra_body: {top_k: 5}}
    model_info: {access_groups: [usual]}
  - model_name: chat
    litellm_params: {model: openai/spare, litellm_credential_name: shared, order: 2}
    model_info: {access_groups: [usual]}
  - model_name: gpt-4o
    litellm_params:
      model: azure/our deployment
      api_base: os.environ/SERVICE
      api_version: 2024-10-21
      api_key: os.environ/SERVICE_KEY
      cache_read_input_token_cost: 0.0000001
      additional_drop_params: [seed]
      timeout: 300
  - model_name: any/*
    litellm_params: {model: "openai/first-*", api_base: "${SERVICE}/down"}
  - model_name: any/*
    litellm_params: {model: "openai/their-*", litellm_credential_name: shared}
  - {model_name: any/own, litellm_params: {model: sagemaker/own}}
  - {model_name: google, litellm_params: {model: vertex_ai/gemini-2.5-pro}}
  - {model_name: nowhere, litellm_params: {model: openai/x, api_base: os.environ/NOT_SET, organization: os.environ/ORG}}
router_settings:
  timeout: 20
  fallbacks: [{gpt-4o: [any/last, google]}]
  model_group_alias: {smart: {model: gpt-4o, hidden: true}, talk: chat, chat: chat, gone: google}
general_settings: {master_key: os.environ/MASTER, database_url: "postgresql://u:sk-password@db"}
"""
INCLUDED = 'model_list: [{model_name: llama, litellm_params: {model: "ollama_chat/llama3:8b"}}]\ninclude: [../c.yaml]'
ENV = {
    "LOCAL": "http://127.0.0.1:1/a",
    "SERVICE": "http://127.0.0.1:1",
    "SERVICE_KEY": "sk-service",
    "MASTER": "sk-1234",
}
LATER = "2999-01-01T00:00:00Z"
MONTHLY = {"budget_duration": "30d", "budget_reset_at": LATER}


def key(name, **fields):
    row = {"token": hashlib.sha256(f"sk-{name}".encode()).hexdigest(), "key_alias": name, "spend": 0.0, "models": []}
    return row | dict.fromkeys(("max_budget", "expires", "team_id", "blocked", "rpm_limit", "budget_id")) | fields


TEAMS = [
    {"team_id": "t1", "team_alias": "R & D", "models": ["usual"], "rpm_limit": 600, "max_budget": 10, "spend": 7}
    | MONTHLY,
    {"team_id": "t2", "team_alias": "closed", "blocked": True},
]
KEYS = [
    key("free"),
    key("limited", models=["gpt-4o", "google"], rpm_limit=60, max_budget=5, spend=1.5, expires=LATER, **MONTHLY),
    key("spent", max_budget=1, spend=1, budget_duration="1d", budget_reset_at=LATER),
    key("member", team_id="t1", models=["all-team-models"], spend=4),
    key("wild", models=["any/*"]),
    key("narrow", models=["any/one", "any/t*"]),
    key("expired", expires="2020-01-01T00:00:00"),
    key("blocked", blocked=True),
    key("of-closed", team_id="t2"),
]


async def imported(folder, *options, source=CONFIG, code=0, **env):
    (folder / "more").mkdir(exist_ok=True)
    (folder / "more/models.yaml").write_text(INCLUDED)
    (file := folder / "c.yaml").write_bytes(source if isinstance(source, bytes) else source.encode())
    outcome = await poold(None, "import", "litellm", file, *options, env=ENV | env, code=code)
    if not code:
        (result := folder / "imported.toml").write_text(outcome.out)
        await poold(None, "check", result)
    assert "sk-" not in outcome.out + outcome.err
    return tomllib.loads(outcome.out), " ".join(outcome.err.split())


async def with_keys(folder, reply, **options):
    (file := folder / "keys.json").write_text(reply if isinstance(reply, str) else json.dumps(reply))
    return await imported(folder, "--keys", file, **options)


async def test_each_model_is_carried_over_or_named(tmp_path):
    config, notes = await imported(tmp_path)
    models = config["models"]
    assert (splits := dict(config["splits"])).pop("any/last") == {"targets": {"any/last@1": 1, "any/last@2": 1}}
    assert splits == {name: {"targets": {"chat@1": 3, "chat@2": 1}} for name in ("chat", "talk")}
    assert models["chat@1"] == {
        "engine": "remote",
        "url": "http://127.0.0.1:1/a",
        "served_name": "org/big",
        "price": {"input": 2, "output": 8},
        "fallbacks": ["chat@2", "chat@3"],
    }
    assert (models["chat@2"]["defaults"], models["chat@2"]["overrides"]) == ({"temperature": 0.2}, {"top_k": 5})
    assert models["gpt-4o"] == {
        "engine": "remote",
        "url": "http://127.0.0.1:1/openai/deployments/our%20deployment?api-version=2024-10-21",
        "api_key_env": "SERVICE_KEY",
        "headers": {"api-key": "{key}"},
        "served_name": "our deployment",
        "price": {"cached_input": 0.1},
        "drop_params": ["seed"],
        "aliases": ["smart"],
        "fallbacks": ["any/last@1", "any/last@2"],
    }
    assert (models["llama"]["url"], models["any/last@2"]["served_name"]) == ("http://localhost:11434/v1", "their-last")
    assert (models["any/any"]["fallbacks"], config["worker"]) == (["any/any@2"], {"hang_timeout_s": 300})
    assert models["any/own"]["url"] == "http://127.0.0.1:1/v1"
    assert config["keys"] == {"master": {"sha256": hashlib.sha256(b"sk-1234").hexdigest()}}
    named = (
        "google: ",
        "nowhere: ",
        "NOT_SET is not set",
        "export NOT_SET=... ORG=...",
        "any/own: A model that cannot answer holds its name, so that its prompts do not go to 'any/*'",
        "gone: ",
        "database_url",
        "workers: SERVICE_KEY.",
    )
    assert [words for words in named if words not in notes] == []
    for saved in (codecs.BOM_UTF8 + CONFIG.replace("\n", "\r\n").encode(), CONFIG.encode("utf-16")):
        assert await imported(tmp_path, source=saved) == (config, notes)


async def test_a_secret_in_a_header_stays_a_reference(tmp_path):
    params = {"model": "hosted_vllm/m", "api_base": "${LOCAL}", "extra_headers": {"X-Auth": "Token ${SERVICE_KEY}"}}
    config, _ = await imported(
        tmp_path, source=json.dumps({"model_list": [{"model_name": "m", "litellm_params": params}]})
    )
    assert (config["models"]["m"]["api_key_env"], config["models"]["m"]["headers"]) == (
        "SERVICE_KEY",
        {"X-Auth": "Token {key}"},
    )


async def test_a_pool_stays_closed_when_its_master_key_is_not_known(tmp_path):
    config, notes = await imported(tmp_path, MASTER="")
    assert list(config["keys"]) == ["master"] and "has no secret" in notes


async def test_no_key_gains_rights(tmp_path):
    keys = [
        key("for-ever", max_budget=5, spend=2),
        key("hourly", max_budget=5, spend=2, budget_duration="1h"),
        key("quarterly", max_budget=90, spend=80, budget_duration="90d"),
        key("renewed", max_budget=5, spend=5, budget_duration="7d", budget_reset_at="2020-01-06T00:00:00Z"),
        key("linked", budget_id="tier", tpm_limit=9),
        key("mine", user_id="u"),
        key("mine-too", user_id="u", rpm_limit=2),
        key("capped", models=["chat", "gpt-4o"], model_max_budget={"gpt-4o": {"budget_limit": 1}}),
        key("aliased", models=["smart"]),
        key("admin"),
        key("no-tier", budget_id="unknown"),
        key("no-team", team_id="unknown"),
        key("no-organization", organization_id="unknown"),
        key("no-model", models=["google"]),
        key("no-default", models=["no-default-models"]),
        key("no-rate", rpm_limit=0),
        key("no-inference", allowed_routes=["info_routes"]),
        key("no-time", expires="soon"),
    ]
    others = {
        "budgets": [{"budget_id": "tier", "rpm_limit": 3, "tpm_limit": 100}],
        "users": [{"user_id": "u", "models": ["llama"], "rpm_limit": 10, "max_budget": 8, "spend": 2} | MONTHLY],
    }
    config, notes = await with_keys(tmp_path, f"{json.dumps({'keys': keys, 'total_count': 99})}\n{json.dumps(others)}")
    found = {name: {at: value for at, value in row.items() if at != "sha256"} for name, row in config["keys"].items()}
    shared = {"models": ["llama"], "budget": {"cost": 4, "period": "month"}, "spent": 1}
    assert found == {
        "for-ever": {"budget": {"cost": 5, "period": "total"}, "spent": 2},
        "hourly": {"budget": {"cost": 5, "period": "day"}, "spent": 2},
        "quarterly": {"budget": {"cost": 30, "period": "month"}, "spent": 20},
        "renewed": {"budget": {"cost": 5, "period": "week"}},
        "linked": {"rpm": 3, "tpm": 9},
        "mine": shared | {"rpm": 5},
        "mine-too": shared | {"rpm": 2},
        "capped": {"models": ["chat", "talk", "chat@3"]},
        "aliased": {"models": ["smart"]},
        "admin-2": {},
        "master": {},
    }
    assert [row for row in keys if row["key_alias"].startswith("no-") and f"key {row['key_alias']}" not in notes] == []
    assert "Only 18 of LiteLLM's 99 keys" in notes


@pytest.mark.parametrize(
    ("source", "reply", "cause"),
    [
        ("models: {a: 1}", "[]", "has no model_list"),
        ("include: [gone.yaml]", "[]", "gone.yaml: No such file"),
        ("model_list: [a]", "[]", "Each entry of model_list must be a table"),
        ("model_list: [{litellm_params: {model: a}}]", "[]", "Entry 1 of model_list has no model_name"),
        (CONFIG, '{"keys": ["ab12"]}', "return_full_object=true"),
        (CONFIG, "token,key_alias", "is not valid JSON"),
        (CONFIG, '{"error": {"message": "no"}}', "neither a key with its token nor a team"),
    ],
    ids=lambda value: value[:20],
)
async def test_a_bad_file_names_its_cause_and_prints_no_config(tmp_path, source, reply, cause):
    config, said = await with_keys(tmp_path, reply, source=source, code=2)
    assert cause in said and not config


async def test_old_names_and_secrets_serve_with_their_old_limits(tmp_path, nodes, aiohttp_server):
    async def litellm(request):
        if request.headers["Authorization"] != "Bearer sk-1234":
            raise web.HTTPUnauthorized
        at = 5 * int(request.query.get("page", 1))
        prices = {"model_name": "gpt-4o", "litellm_params": {"model": "azure/our deployment"}}
        replies = {
            "/key/list": {"keys": KEYS[at - 5 : at], "total_count": len(KEYS), "total_pages": 2},
            "/team/list": TEAMS,
            "/model/info": {"data": [prices | {"model_info": {"input_cost_per_token": 1e-6}}, {"model_name": "in-db"}]},
        }
        return web.json_response(replies.get(request.path), status=200 if request.path in replies else 404)

    async def service(request):
        if request.path.startswith("/down"):
            raise web.HTTPTooManyRequests
        return web.json_response({"asked": (await request.json())["model"], "key": "api-key" in request.headers})

    app = web.Application()
    app.router.add_get("/{route:.*}", litellm)
    app.router.add_post("/{route:.*}", service)
    url = str((await aiohttp_server(app)).make_url(""))
    assert "Check LITELLM_MASTER_KEY" in (await imported(tmp_path, "--keys", url, MASTER="wrong", code=2))[1]
    config, notes = await imported(tmp_path, "--keys", url, SERVICE=url, LOCAL=url)
    assert config["models"]["gpt-4o"]["price"] == {"input": 1, "cached_input": 0.1}
    assert [name for name in ("key blocked", "key of-closed", "in-db", "llama") if name not in notes] == []

    node = await nodes(**config, router={"admin_key": "admin-key-for-tests"}, env={"SERVICE_KEY": "sk-service"})

    async def ask(name, model):
        reply = await node.chat(model, headers={"Authorization": f"Bearer sk-{name}"})
        return reply["asked"] if reply.status == 200 else reply.status

    expected = {
        ("1234", "smart"): "our deployment",
        ("free", "any/org/m:1"): "their-org/m:1",
        ("free", "other/m"): 404,
        ("limited", "gpt-4o"): "our deployment",
        ("limited", "chat"): 403,
        ("limited", "any/m"): 403,
        ("spent", "gpt-4o"): 429,
        ("member", "gpt-4o"): 403,
        ("wild", "any/m"): "their-m",
        ("narrow", "any/one"): "their-one",
        ("narrow", "any/other"): 403,
        ("expired", "chat"): 401,
        ("blocked", "chat"): 401,
        ("of-closed", "chat"): 401,
    }
    assert {case: await ask(*case) for case in expected} == expected
    assert await ask("member", "talk") in ("org/big", "small")
    [team] = (await node.get("/admin/teams"))["teams"]
    assert (team["name"], team["rpm"], round(team["spending"]["spent_cost"])) == ("R & D", 600, 7)
