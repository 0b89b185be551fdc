"""JSON schemas of poold's attrs classes, with their fields' docstrings."""

import ast
import inspect
from contextlib import suppress
from enum import Enum
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import attrs

from poold.domain import codec
from poold.domain.gpus import GpuSet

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


def not_null(schema: Json) -> Json:
    """A field's schema without null, for places where an absent value is left out."""
    plain = dict(schema)
    options = [option for option in plain.pop("anyOf", [{}]) if option != {"type": "null"}]
    return plain | (options[0] if len(options) == 1 else {"anyOf": options})


def schema_of(shape: Any, named: dict[str, Json]) -> Json:
    """The JSON schema of a type. Each class is described once, in `named`, and referenced elsewhere."""
    origin, inner = get_origin(shape), get_args(shape)
    if origin is Annotated:
        return {"enum": list(inner[1].choices())}
    if origin is tuple:
        return {"type": "array", "items": schema_of(inner[0], named)}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema_of(inner[1], named)}
    if origin in (Union, UnionType):
        return {"anyOf": [schema_of(each, named) for each in inner]}
    if shape in _PLAIN:
        return dict(_PLAIN[shape])
    if issubclass(shape, Enum):
        return {"enum": [member.value for member in shape]}
    if shape.__name__ not in named:
        # A class may refer to itself.
        named[shape.__name__] = {}
        named[shape.__name__] = record_schema(shape, named)
    return {"$ref": _SCHEMAS + shape.__name__}


def record_schema(cls: type, named: dict[str, Json]) -> Json:
    docs = {name: text for base in reversed(cls.__mro__) for name, text in _field_docs(base).items()}
    fields, properties = attrs.fields(cls), {}
    for field in fields:
        properties[field.name] = schema = schema_of(field.type, named)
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
