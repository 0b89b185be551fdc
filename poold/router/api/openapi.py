"""The OpenAPI description of all three roles, made from the operations and their attrs classes."""

import ast
import inspect
import re
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import attrs
from attrs import frozen

import poold
from poold.config.schema import Config, Role
from poold.domain import codec
from poold.domain.access import KeySpec
from poold.domain.endpoints import ENDPOINTS, Endpoint
from poold.domain.gpus import GpuSet
from poold.domain.models.spec import ModelSpec
from poold.domain.wire import operations as ops
from poold.domain.wire.operations import Operation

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
_PLAIN: dict[Any, Json] = {
    Any: {},
    NoneType: {"type": "null"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    str: {"type": "string"},
    bytes: {"type": "string", "contentEncoding": "base64"},
    GpuSet: _GPU_SET,
}
_SECRETS = {"client": "apiKey", "admin": "adminKey", "manager": "clusterToken", "worker": "clusterToken"}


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
    groups = {"admin": (*ops.ADMIN, *ops.DAEMON), "manager": ops.MANAGER, "worker": ops.WORKER}
    schemas: dict[str, Json] = {}
    error = _reply("An error.", _schema_of(ErrorReply, schemas))
    servers = {role: _server(role, config) for role in Role}
    paths: dict[str, Json] = {}

    def add(group: str, method: str, path: str, entry: Json) -> None:
        role = Role(group) if group in tuple(Role) else Role.ROUTER
        entry["responses"].setdefault("default", error)
        paths.setdefault(path, {"servers": [servers[role]]})[method.lower()] = entry | {
            "operationId": "_".join([group, method.lower(), *re.findall(r"\w+", path.removeprefix("/admin"))]),
            "tags": [group],
            "security": [] if path == ops.WORKER_HEALTH.path else [{_SECRETS[group]: []}],
        }

    for group, operations in groups.items():
        for operation in operations:
            prefix = "/admin" if group == "admin" else ""
            add(group, operation.method, prefix + operation.path, _operation(operation, schemas))
    for each in (ops.OWN_USAGE, *ops.BATCH_FOR_CLIENTS):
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


def _operation(operation: Operation[Any, Any], schemas: dict[str, Json]) -> Json:
    in_path = re.findall(r"{(\w+)}", operation.path)
    request = _schema_of(operation.request, schemas)
    whole = schemas[operation.request.__name__]
    fields = {name: schema for name, schema in whole["properties"].items() if name not in in_path}
    required = [name for name in whole["required"] if name in fields]
    entry: Json = {
        "summary": operation.summary,
        "parameters": [_in_path(name) for name in in_path],
        "responses": {str(operation.status): _reply("Done.", _schema_of(operation.reply, schemas))},
    }
    if operation.pages:
        entry["responses"]["200"]["content"]["text/csv"] = {"schema": {"type": "string"}}
    if operation.internal:
        entry["description"] = "Daemons call this among themselves."
    if operation.method == "GET":
        entry["parameters"] += [{"name": name, "in": "query", "schema": _not_null(fields[name])} for name in fields]
    elif fields:
        if operation.body:
            spec = _record(KeySpec if operation is ops.CHANGE_KEY else ModelSpec, schemas)["properties"]
            fields, required = {name: {"anyOf": [_not_null(spec[name]), {"type": "null"}]} for name in spec}, []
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
        "parameters": [_in_path("alias")],
        "requestBody": {"required": True, "content": {media_type: {"schema": body}}},
        "responses": {
            "200": {"description": "The engine's reply: whole, as server-sent events, or as audio."},
            "default": _reply("The engine's error, or else an ErrorReply.", {"type": "object"}),
        },
    }


def _in_path(name: str) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


def _reply(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}


def _not_null(schema: Json) -> Json:
    """A field's schema without null, for places where an absent value is left out."""
    plain = dict(schema)
    options = [option for option in plain.pop("anyOf", [{}]) if option != {"type": "null"}]
    return plain | (options[0] if len(options) == 1 else {"anyOf": options})


def _schema_of(shape: Any, named: dict[str, Json]) -> Json:
    """The JSON schema of a type. Each class is described once, in `named`, and referenced elsewhere."""
    origin, inner = get_origin(shape), get_args(shape)
    if origin is Annotated:
        return {"enum": list(inner[1].choices())}
    if origin is tuple:
        return {"type": "array", "items": _schema_of(inner[0], named)}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema_of(inner[1], named)}
    if origin in (Union, UnionType):
        return {"anyOf": [_schema_of(each, named) for each in inner]}
    if shape in _PLAIN:
        return dict(_PLAIN[shape])
    if issubclass(shape, Enum):
        return {"enum": [member.value for member in shape]}
    if shape.__name__ not in named:
        named[shape.__name__] = _record(shape, named)
    return {"$ref": _SCHEMAS + shape.__name__}


def _record(cls: type, named: dict[str, Json]) -> Json:
    docs = {name: text for base in reversed(cls.__mro__) for name, text in _field_docs(base).items()}
    fields, properties = attrs.fields(cls), {}
    for field in fields:
        properties[field.name] = schema = _schema_of(field.type, named)
        if field.name in docs:
            schema["description"] = docs[field.name]
        if isinstance(field.default, str | int | float):
            schema["default"] = codec.write(field.default)
    required = [field.name for field in fields if field.default is attrs.NOTHING]
    return {"type": "object", "properties": properties, "required": required}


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
