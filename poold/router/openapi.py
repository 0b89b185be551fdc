"""The OpenAPI description of all three roles, made from the operations and their attrs classes."""

import ast
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, get_args

import attrs
import msgspec
from attrs import frozen

import poold
from poold.config.schema import Config, Role
from poold.domain import operations as ops
from poold.domain.endpoints import ENDPOINTS, Endpoint
from poold.domain.gpus import GpuSet
from poold.domain.operations import Operation
from poold.domain.spec import ModelSpec

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_GPU_SET = {
    "description": 'GPU indices. Replies give them sorted, as "0,2,3".',
    "anyOf": [
        {"type": "string", "pattern": r"^[0-9]{1,4}(, ?[0-9]{1,4})*$"},
        {"type": "integer", "minimum": 0},
        {"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1, "uniqueItems": True},
    ],
}
_SECRETS = {"admin": "adminKey", "manager": "clusterToken", "worker": "clusterToken"}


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


def describe(config: Config) -> Json:
    """Reads the classes' source for their fields' docstrings, so it belongs off the event loop."""
    groups = {"admin": (*ops.ADMIN, *ops.DAEMON), "manager": ops.MANAGER, "worker": ops.WORKER}
    shapes = [shape for group in groups.values() for each in group for shape in (each.request, each.reply)]
    schemas = _schemas(list(dict.fromkeys([*shapes, ErrorReply])))
    servers = {role: _server(role, config) for role in Role}
    paths: dict[str, Json] = {}

    def add(group: str, method: str, path: str, entry: Json) -> None:
        role = Role(group) if group in tuple(Role) else Role.ROUTER
        entry["responses"]["default"] = _reply("An error.", {"$ref": _SCHEMAS + ErrorReply.__name__})
        paths.setdefault(path, {"servers": [servers[role]]})[method.lower()] = entry | {
            "operationId": "_".join([group, method.lower(), *re.findall(r"\w+", path.removeprefix("/admin"))]),
            "tags": [group],
            "security": [] if path == ops.WORKER_HEALTH.path else [{_SECRETS[group]: []}],
        }

    for group, operations in groups.items():
        for operation in operations:
            prefix = "/admin" if group == "admin" else ""
            add(group, operation.method, prefix + operation.path, _operation(operation, schemas))
    for endpoint in ENDPOINTS:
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


def _operation(operation: Operation[Any, Any], schemas: Mapping[str, Json]) -> Json:
    in_path = re.findall(r"{(\w+)}", operation.path)
    whole = schemas[operation.request.__name__]
    fields = {name: schema for name, schema in whole["properties"].items() if name not in in_path}
    required = [name for name in whole["required"] if name in fields]
    entry: Json = {
        "summary": operation.summary,
        "parameters": [_in_path(name) for name in in_path],
        "responses": {str(operation.status): _reply("Done.", {"$ref": _SCHEMAS + operation.reply.__name__})},
    }
    if operation.internal:
        entry["description"] = "Daemons call this among themselves."
    if operation.method == "GET":
        entry["parameters"] += [{"name": name, "in": "query", "schema": _not_null(fields[name])} for name in fields]
    elif fields:
        if operation is ops.CHANGE_MODEL:
            spec = schemas[ModelSpec.__name__]["properties"]
            fields, required = {name: {"anyOf": [_not_null(spec[name]), {"type": "null"}]} for name in spec}, []
        body = {"type": "object", "properties": fields, "required": required}
        if not in_path:
            body = {"$ref": _SCHEMAS + operation.request.__name__}
        entry["requestBody"] = {"required": bool(required), "content": {"application/json": {"schema": body}}}
    return entry


def _inference(endpoint: Endpoint) -> Json:
    fields: Json = {"model": {"type": "string"}}
    if endpoint.multipart:
        fields["file"] = {"type": "string", "format": "binary"}
    media_type = "multipart/form-data" if endpoint.multipart else "application/json"
    body = {"type": "object", "properties": fields, "required": list(fields)}
    return {
        "summary": f"Relay to an engine's {endpoint.path}",
        "description": "The other fields, the reply and any refusal are the engine's own.",
        "parameters": [_in_path("alias")],
        "requestBody": {"required": True, "content": {media_type: {"schema": body}}},
        "responses": {"200": {"description": "The engine's reply, whole or as server-sent events."}},
    }


def _in_path(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


def _reply(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _not_null(schema: Json) -> Json:
    """A field's schema for a place where to leave it out is the only way to say "none"."""
    plain = {key: value for key, value in schema.items() if key != "default" or value is not None}
    options = [option for option in plain.pop("anyOf", [{}]) if option != {"type": "null"}]
    return plain | (options[0] if len(options) == 1 else {"anyOf": options})


def _schemas(shapes: list[type]) -> dict[str, Json]:
    _, schemas = msgspec.json.schema_components(shapes, schema_hook=_custom_schema, ref_template=_SCHEMAS + "{name}")
    for cls in {cls for shape in shapes for cls in _classes_in(shape)}:
        for base in reversed(cls.__mro__):
            for name, text in _field_docs(base).items():
                schemas[cls.__name__]["properties"][name]["description"] = text
    return schemas


def _custom_schema(cls: type) -> Json:
    if cls is not GpuSet:
        raise NotImplementedError
    return dict(_GPU_SET)


def _classes_in(shape: Any) -> Iterator[type]:
    inner = get_args(shape)
    if not inner and isinstance(shape, type) and attrs.has(shape):
        yield shape
        inner = tuple(field.type for field in attrs.fields(shape))
    for each in inner:
        yield from _classes_in(each)


def _field_docs(cls: type) -> dict[str, str]:
    """Python keeps no docstring of a field, and an installation may lack the source."""
    docs = {}
    with suppress(OSError, TypeError):
        body = ast.parse(inspect.getsource(cls)).body[0]
        for statement, following in pairwise(ast.iter_child_nodes(body)):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    docs[name] = " ".join(text.split())
    return docs
