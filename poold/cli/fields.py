"""A model spec from the command line: flags for the usual fields, and FIELD=VALUE for any."""

import json
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, get_origin

import attrs
import click

from poold.cli.options import stacked
from poold.domain import codec
from poold.domain.checks import shown
from poold.domain.errors import invalid
from poold.domain.models.arguments import COMMAND_LINES
from poold.domain.models.spec import alias_for
from poold.domain.presets import merged
from poold.engines.registry import rules_named
from poold.models.spec import ModelSpec
from poold.wire.messages import ModelView

_TEXT_TABLES = ("env", "headers", "labels", "loras")
TABLES = (*_TEXT_TABLES, "sleep", "price", "defaults", "overrides", "sleep_call", "wake_call")

FIELDS_HELP = (
    f"Fields: {', '.join(field.name for field in attrs.fields(ModelSpec) if field.name != 'alias')}. "
    "Write an entry of a table as labels.rack=a or sleep.level1_after_s=60, a list as fallbacks=a,b, "
    'hours as awake_hours="Mon-Fri 08:00-18:00; Sat 10:00-14:00", '
    'and flags as args="--flag value" or command="server --port {port}".'
)


spec_options = stacked(
    click.argument("source"),
    click.argument("assignments", metavar="[FIELD=VALUE]...", nargs=-1),
    click.option("--alias", metavar="NAME", help="What clients send as `model`. Default: from SOURCE."),
    click.option("--gpu", "gpu_id", metavar="0,1", help="Pin it to these GPUs."),
    click.option("--worker", "worker_id", metavar="ID", help="Only on this host."),
    click.option("--memory-gib", type=float, help="On each GPU. Default: sized from its files."),
    click.option("--max-model-len", type=int, help="Its context, in tokens."),
    click.option("--replicas", "min_replicas", type=int, help="Default: 1. With 0 it waits for a request."),
    click.option("--always-on", is_flag=True, help="Never put it to sleep."),
    click.option("--args", metavar="FLAGS", help="Further flags for the engine, in quotes."),
    click.option("--env", metavar="NAME[=VALUE]", multiple=True, help="For the engine. NAME alone takes yours."),
    click.option("--fake", is_flag=True, help="Use the fake engine, which needs no GPU or files."),
)
"""The arguments of `spec_from`."""


def spec_from(
    source: str,
    assignments: Iterable[str],
    env: Iterable[str],
    args: str | None,
    base: dict[str, Any] | None = None,
    **flags: Any,
) -> ModelSpec:
    """`base` holds the fields of a model that is known as `source`."""
    spelt_out = [*map(_env_assignment, env), *([f"args={args}"] if args else []), *assignments]
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    fields = given | fields_from(spelt_out)
    if base is None and rules_named(str(fields.get("engine"))).is_foreign and not source.startswith(("/", "~", ".")):
        # Such a server has no files of poold's to load, so the source only names it.
        base = {"alias": source}
    return codec.read_strictly((base or fields_of_source(source)) | fields, ModelSpec)


def fields_of_source(source: str) -> dict[str, Any]:
    # A path need not exist here, since it is the worker's.
    is_path = source.startswith(("/", "~", ".")) or os.access(source, os.F_OK)
    if is_path and not source.startswith(("/", "~")):
        source = str(Path(source).resolve())
    return {"alias": alias_for(source), "model_path" if is_path else "model_name": source}


def fields_from(assignments: Iterable[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise invalid(f"{shown(assignment)} is not FIELD=VALUE.")
        field, dot, entry = name.partition(".")
        field = field.replace("-", "_")
        if not dot:
            fields[field] = _value(field, text)
        elif field in TABLES and isinstance(fields.setdefault(field, {}), dict):
            *outer, last = [entry] if field in _TEXT_TABLES else entry.split(".")
            is_text = field in _TEXT_TABLES or (field.endswith("_call") and outer == ["headers"])
            value = {last: text if is_text else _json_or_text(text)}
            fields[field] = merged(fields[field], reduce(lambda inner, name: {name: inner}, reversed(outer), value))
        else:
            raise invalid(f"{shown(name)} is no entry of a table. The tables are {', '.join(TABLES)}.")
    return fields


def change_options(command: Callable[..., None]) -> Callable[..., None]:
    """The last arguments of `changes_from`."""
    unset = "Restore a default, or drop an entry such as env.NAME."
    click.option("--unset", metavar="FIELD", multiple=True, help=unset)(command)
    return click.argument("assignments", metavar="[FIELD=VALUE]...", nargs=-1)(command)


def changes_from(model: ModelView, assignments: Sequence[str], unset: Sequence[str]) -> dict[str, Any]:
    """The API replaces a table whole, so the entries that are not named are sent as they are."""
    changes = fields_from(assignments)
    before = codec.write(model)
    for name in {each.partition(".")[0] for each in (*assignments, *unset)} & set(TABLES):
        if isinstance(entries := changes.get(name, {}), dict):
            changes[name] = merged(before[name] or {}, entries)
    for name, dot, entry in (each.partition(".") for each in unset):
        if not dot:
            changes[name] = None
        elif name not in TABLES or entry not in (before[name] or {}):
            raise invalid(f"{model.alias} has no {name}.{entry}.")
        elif name == "sleep" and changes[name]:
            changes[name][entry] = None
        elif changes[name]:
            changes[name].pop(entry, None)
    if any(changes.get(name) is not None for name in TABLES):
        # These hold the entries that were read.
        changes["version"] = before["version"]
    return changes


def spec_fields(model: ModelView) -> dict[str, Any]:
    """The fields of its spec that differ from their defaults. A view's `worker_id` is where it runs."""
    names = attrs.fields_dict(ModelSpec)
    written = codec.write_briefly(attrs.evolve(model, worker_id=model.pinned_worker_id))
    return {name: value for name, value in written.items() if name in names}


def _env_assignment(variable: str) -> str:
    if "=" in variable:
        return f"env.{variable}"
    if variable not in os.environ:
        raise invalid(f"{shown(variable)} is not set here. Set it, or give --env NAME=VALUE.")
    return f"env.{variable}={os.environ[variable]}"


def _value(field: str, text: str) -> Any:
    known = attrs.fields_dict(ModelSpec).get(field)
    if known and known.type in (str, str | None):
        return text
    if not known or get_origin(known.type) is not tuple or text.startswith("["):
        return _json_or_text(text)
    if field == "awake_hours":
        return [entry.strip() for entry in text.split(";") if entry.strip()]
    try:
        return shlex.split(text) if field in COMMAND_LINES else text.replace(",", " ").split()
    except ValueError as error:
        raise invalid(f"{field} cannot be split into words: {error}.") from None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
