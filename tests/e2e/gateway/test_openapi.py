"""Schemathesis against the OpenAPI description, on all three roles of a poold that is fenced in.

Specs name programs' flags, paths and hosts, so each generated request is made harmless before it is sent.
"""

import asyncio
import re
import socket
from collections import Counter
from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from poold.protocols.ollama.replies import REPLIES
from poold.protocols.registry import ENDPOINTS
from poold.wire import operations as ops

ROLES = {"admin": "router", "client": "router", "manager": "manager", "worker": "worker"}
RELAYED = ("/proxy", "/api", *(each.path for each in ENDPOINTS))
EXAMPLES = 8
REPAIRS = 12
# Random names would meet only 404s.
KNOWN = {"alias": "known", "model_id": "known", "worker_id": "elsewhere", "name": "known-name"}


def harmless(value, folder, dead_url):
    """Only fake engines, no flags or environment, no path outside `folder`, and no host but `dead_url`."""
    if isinstance(value, list):
        return [harmless(each, folder, dead_url) for each in value]
    if not isinstance(value, dict):
        return value
    fixed = {"args": [], "env": {}, "loras": {}, "fake": True, "engine": "vllm", "model_name": "org/absent"}
    fixed |= {"min_replicas": 0, "command": [], "image": None, "url": dead_url, "base_url": dead_url}
    fixed |= {"model_path": str(folder / "absent"), "worker_url": dead_url}
    fields = {name: fixed.get(name, harmless(each, folder, dead_url)) for name, each in value.items()}
    is_spec = fields.keys() & {"alias", "model_name", "model_path"}
    return fields | {"fake": True, "min_replicas": 0} if is_spec else fields


def repair(body, param, statuses):
    """Few random bodies are valid, so the field at fault is mended, and the other odd values get further."""
    field = re.match(r"\w*", param or "")[0]
    if not isinstance(body, dict) or not body:
        return False
    if field in ("alias", "name"):
        body[field] = f"made-{statuses.total()}"
    elif field == "targets":
        body[field] = {KNOWN["alias"]: 1}
    elif field not in ("fake", "min_replicas"):
        # Any other parameter is a quoted name that is no field's.
        for name in [field] if field in body else [name for name in body if not name.isidentifier()]:
            del body[name]
    return bool(param)


async def test_the_description_covers_every_operation(pool):
    description = (await pool.get("/openapi.json", headers={})).json
    schemathesis.openapi.from_dict(description).validate()
    for prefix, operations in (("/admin", ops.ADMIN), ("", ops.MANAGER), ("", ops.WORKER)):
        for operation in operations:
            assert description["paths"][prefix + operation.path][operation.method.lower()]["summary"]
    assert {*REPLIES, "/api/tags", "/api/ps", "/api/show", "/api/version"} < description["paths"].keys()
    for path in (each.path for each in ENDPOINTS):
        at_the_router = description["paths"][path]
        assert (at_the_router["servers"][0]["url"], at_the_router["post"]["security"]) == ("/", [{"apiKey": []}])
    assert description["paths"]["/v1/models/{alias}"]["get"]["parameters"][0]["name"] == "alias"
    assert "keep_alive" in description["components"]["schemas"]["OllamaChatRequest"]["properties"]
    assert description["paths"]["/info"]["servers"][0]["variables"]["port"]["default"] in pool.url("worker")
    assert "per minute" in description["components"]["schemas"]["KeyRequest"]["properties"]["rpm"]["description"]


def fuzz(node, operation, dead_url, statuses):
    role = ROLES[operation.tags[0]]
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])

    @settings(
        max_examples=2 if operation.path.startswith(RELAYED) else EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(cases, st.booleans())
    def attempt(case, with_known_names):
        case.body = harmless(case.body, node.folder, dead_url)
        case.query = harmless(case.query, node.folder, dead_url)
        if "wait_s" in (case.query or ()):
            case.query["wait_s"] = 0
        for fields in (case.path_parameters, case.body) if with_known_names else ():
            if isinstance(fields, dict):
                fields.update({name: KNOWN[name] for name in fields.keys() & KNOWN})
        for _ in range(REPAIRS):
            response = case.call(base_url=node.url(role), headers=node.headers(operation.path, role), timeout=60)
            statuses[operation.label, response.status_code] += 1
            case.validate_response(response, checks=[not_a_server_error, response_schema_conformance])
            # Ollama's errors are plain text.
            error = response.status_code == 400 and response.json().get("error")
            if not isinstance(error, dict) or not repair(case.body, error.get("param"), statuses):
                break

    attempt()


async def set_the_stage(node, dead_url):
    """One running model and one other worker, whatever the last operation did."""
    for worker in (await node.get("/admin/workers"))["workers"]:
        if worker["worker_id"] not in (node.name, KNOWN["worker_id"]):
            await node.call("DELETE", f"/admin/workers/{quote(worker['worker_id'], safe='')}")
    for model in (await node.get("/admin/models"))["models"]:
        if (model["alias"], model["status"], model["pinned_worker_id"]) != ("known", "RUNNING", node.name):
            await node.call("DELETE", f"/admin/models/{quote(model['alias'], safe='')}")
            for instance in model["instances"]:
                await node.post(f"/instances/{quote(instance['id'], safe='')}/stop", role="worker")
    await node.post("/workers/register", {"worker_id": KNOWN["worker_id"], "worker_url": dead_url}, role="manager")
    await node.post("/admin/models/register", {"alias": "known", "fake": True, "worker_id": node.name})
    await node.model_when("known", lambda model: model["status"] == "RUNNING")


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_schemathesis_finds_no_server_error(nodes, tmp_path):
    absent = str(tmp_path / "absent")
    node = await nodes(
        engine_ports=6,
        env={"HF_HUB_OFFLINE": "1", "HF_HOME": absent, "HF_HUB_CACHE": absent, "CUDA_VISIBLE_DEVICES": ""},
        vllm={"python": absent},
        llamacpp={"command": [absent]},
        router={"admin_key": "admin-key-for-tests"},
    )
    description = (await node.get("/openapi.json")).json
    for methods in description["paths"].values():
        for method in methods.keys() - {"servers"}:
            # Or half of the requests would spend themselves on a wrong key.
            del methods[method]["security"]
    schema = schemathesis.openapi.from_dict(description)
    statuses, failures = Counter(), []
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        dead_url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for operation in (result.ok() for result in schema.get_all_operations()):
            await set_the_stage(node, dead_url)
            try:
                await asyncio.to_thread(fuzz, node, operation, dead_url, statuses)
            except (Exception, BaseExceptionGroup) as failure:
                failures.append(f"{operation.label}: {failure}")
    assert not failures, "\n".join(failures)
    for reached in (("POST /admin/models/register", 202), ("POST /admin/keys", 200), ("POST /instances/start", 202)):
        assert statuses[reached], statuses
