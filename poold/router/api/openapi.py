"""The OpenAPI description of all three roles, made from the operations and their attrs classes."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from attrs import frozen

import poold
from poold.config.schema import Config, Role
from poold.domain.access import KeySpec
from poold.domain.endpoints import REALTIME, Endpoint
from poold.models.spec import ModelSpec
from poold.protocols.ollama.replies import LINES, REPLIES
from poold.protocols.ollama.requests import AboutModel
from poold.protocols.registry import ENDPOINTS
from poold.router.api.schemas import Json, not_null, record_schema, schema_of
from poold.wire import operations as ops
from poold.wire.access.roles import Permission, roles_that_may
from poold.wire.operations import Operation

_SECRETS = {"client": "apiKey", "admin": "adminKey", "manager": "clusterToken", "worker": "clusterToken"}
_PAGING = {"after": "string", "before": "string", "limit": "integer", "order": "string"}
_RESPONSE = "/v1/responses/{id}"
_AS_IN_OPENAI: list[tuple[str, str, str, dict[str, str]]] = [
    ("GET", "/v1/models", "List the models that the key may use", {}),
    ("GET", "/v1/models/{alias}", "Describe a model", {}),
    ("GET", _RESPONSE, "Show a stored response, or stream it", {"stream": "boolean", "starting_after": "integer"}),
    ("DELETE", _RESPONSE, "Delete a stored response", {}),
    ("GET", f"{_RESPONSE}/input_items", "List its input, with that of earlier turns", _PAGING),
    ("POST", f"{_RESPONSE}/cancel", "Cancel a background response", {}),
]
_OLLAMA = {
    "/api/chat": "Continue a chat",
    "/api/generate": "Answer a prompt",
    "/api/embed": "Embed texts",
    "/api/embeddings": "Embed one text, without normalising",
    "/api/tags": "List the models",
    "/api/ps": "List the models that are awake",
    "/api/show": "Describe a model",
    "/api/pull": "Confirm that a model exists",
    "/api/version": "Name the release of Ollama that poold follows",
}
_KEYLESS = (ops.WORKER_HEALTH.path, "/api/version")


@frozen
class Problem:
    message: str
    """The cause and, where there is one, the fix."""
    type: str
    param: str | None
    code: str


@frozen
class ErrorReply:
    error: Problem
    in_doubt: bool = False
    """The call may have taken effect all the same."""


def describe(config: Config) -> Json:
    """Reads the classes' source for their fields' docstrings, so it belongs off the event loop."""
    groups = {"admin": (*ops.ADMIN, *ops.ROUTER, *ops.DAEMON), "manager": ops.MANAGER, "worker": ops.WORKER}
    schemas: dict[str, Json] = {}
    error = _reply("An error.", schema_of(ErrorReply, schemas))
    servers = {role: _server(role, config) for role in Role}
    paths: dict[str, Json] = {}

    def add(group: str, method: str, path: str, entry: Json) -> None:
        role = Role(group) if group in tuple(Role) else Role.ROUTER
        entry["responses"].setdefault("default", error)
        entry["parameters"] = [*map(_in_path, _names_in(path)), *entry.get("parameters", ())]
        paths.setdefault(path, {"servers": [servers[role]]})[method.lower()] = entry | {
            "operationId": "_".join([group, method.lower(), *re.findall(r"\w+", path.removeprefix("/admin"))]),
            "tags": [group],
            "security": [] if path in _KEYLESS else [{_SECRETS[group]: []}],
        }

    for group, operations in groups.items():
        for operation in operations:
            prefix = "/admin" if group == "admin" else ""
            add(group, operation.method, prefix + operation.path, _operation(operation, schemas))
    for_clients: list[Operation[Any, Any]] = [
        ops.OWN_USAGE,
        ops.GET_ME,
        ops.OWN_SETTINGS,
        *ops.OWN_KEYS,
        *ops.BATCH_FOR_CLIENTS,
    ]
    for each in for_clients:
        add("client", each.method, f"/v1{each.path}", _operation(each, schemas))
    upload = {
        "type": "object",
        "properties": {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}},
    }
    paths["/v1/files"]["post"]["requestBody"] = {
        "required": True,
        "content": {"multipart/form-data": {"schema": upload}},
    }
    paths["/v1/files/{id}/content"]["get"]["responses"]["200"]["content"] = {"application/octet-stream": {}}
    for method, path, summary, query in _AS_IN_OPENAI:
        in_query = [{"name": name, "in": "query", "schema": {"type": kind}} for name, kind in query.items()]
        reply = {"200": _reply("As in OpenAI's API.", {"type": "object"})}
        add("client", method, path, {"summary": summary, "parameters": in_query, "responses": reply})
    model = {"name": "model", "in": "query", "required": True, "schema": {"type": "string"}}
    opened = {"101": {"description": "The WebSocket is open. Its events are the engine's own."}}
    add("client", "GET", REALTIME.path, {"summary": "Open a WebSocket", "parameters": [model], "responses": opened})
    for path, entry in _ollama(schemas):
        add("client", "POST" if "requestBody" in entry else "GET", path, entry)
    for endpoint in ENDPOINTS:
        add("client", "POST", endpoint.path, _inference(endpoint))
        add("worker", "POST", "/proxy/{alias}" + endpoint.path, _inference(endpoint))
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "poold",
            "version": poold.__version__,
            "description": "Each path names the role that serves it. The router and the manager answer /health too.",
        },
        "servers": [servers[Role.ROUTER]],
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {name: {"type": "http", "scheme": "bearer"} for name in _SECRETS.values()},
        },
    }


def _server(role: Role, config: Config) -> Json:
    if role is Role.ROUTER:
        return {"url": "/", "description": "This router."}
    variables = {"host": {"default": "127.0.0.1"}, "port": {"default": str(config.address_of(role)[1])}}
    return {"url": config.tls.scheme + "://{host}:{port}", "description": f"A {role}.", "variables": variables}


def _operation(operation: Operation[Any, Any], schemas: dict[str, Json]) -> Json:
    in_path = _names_in(operation.path)
    request = schema_of(operation.request, schemas)
    whole = schemas[operation.request.__name__]
    fields = {name: schema for name, schema in whole["properties"].items() if name not in in_path}
    required = [name for name in whole["required"] if name in fields]
    entry: Json = {
        "summary": operation.summary,
        "responses": {str(operation.status): _reply("Done.", schema_of(operation.reply, schemas))},
    }
    if operation.pages:
        entry["responses"]["200"]["content"]["text/csv"] = {"schema": {"type": "string"}}
    if (needs := operation.needs) is Permission.OWN_KEYS:
        entry["description"] = "It needs a person's session."
    elif needs not in (Permission.USE, Permission.CLUSTER):
        entry["description"] = f"On a router, it needs the role {roles_that_may(needs)}."
    if operation.internal:
        entry["description"] = "Daemons call this among themselves."
    if operation.method == "GET":
        entry["parameters"] = [{"name": name, "in": "query", "schema": not_null(fields[name])} for name in fields]
    elif fields:
        if operation.body:
            spec = record_schema(KeySpec if operation is ops.CHANGE_KEY else ModelSpec, schemas)["properties"]
            fields, required = {name: {"anyOf": [not_null(spec[name]), {"type": "null"}]} for name in spec}, []
            fields["version"] = {"type": "integer", "description": "The version that was read. Another one gives 409."}
        body = {"type": "object", "properties": fields, "required": required} if in_path else request
        entry["requestBody"] = {"required": bool(required), "content": {"application/json": {"schema": body}}}
    return entry


def _inference(endpoint: Endpoint) -> Json:
    fields: Json = {"model": {"type": "string"}}
    if endpoint.multipart:
        fields["image" if endpoint.path.startswith("/v1/images/") else "file"] = {"type": "string", "format": "binary"}
    media_type = "multipart/form-data" if endpoint.multipart else "application/json"
    body = {"type": "object", "properties": fields, "required": list(fields)}
    return {
        "summary": f"Relay to an engine's {endpoint.path}",
        "description": "The other fields, the reply and any refusal are the engine's own.",
        "requestBody": {"required": True, "content": {media_type: {"schema": body}}},
        "responses": {
            "200": {"description": "The engine's reply: whole, as server-sent events, or as audio."},
            "default": _reply("The engine's error, or else an ErrorReply.", {"type": "object"}),
        },
    }


def _ollama(schemas: dict[str, Json]) -> Iterator[tuple[str, Json]]:
    requests = {path: each.reads for path, each in REPLIES.items()} | {"/api/show": AboutModel, "/api/pull": AboutModel}
    references, named = msgspec.json.schema_components(
        requests.values(), ref_template="#/components/schemas/Ollama{name}"
    )
    schemas |= {f"Ollama{name}": schema for name, schema in named.items()}
    bodies = dict(zip(requests, references, strict=True))
    error = _reply("An error.", {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]})
    for path, summary in _OLLAMA.items():
        reply = _reply("As in Ollama's API.", {"type": "object"})
        if path in ("/api/chat", "/api/generate", "/api/pull"):
            reply["content"][LINES] = {}
        entry: Json = {"summary": summary, "responses": {"200": reply, "default": error}}
        if path in bodies:
            entry["requestBody"] = {"required": True, "content": {"application/json": {"schema": bodies[path]}}}
        yield path, entry


def _names_in(path: str) -> list[str]:
    return re.findall(r"{(\w+)}", path)


def _in_path(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


def _reply(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
