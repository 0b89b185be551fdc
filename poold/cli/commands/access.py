"""`poold keys` and `poold splits`."""

import re
import time
from typing import Any, TextIO

import click
from attrs import evolve

from poold.cli.budgets import (
    BUDGET_HEADINGS,
    LIMITS,
    budget_cells,
    given_fields,
    limit_options,
    models_cell,
    refusal_lines,
)
from poold.cli.client import Pool
from poold.cli.command import ListingGroup, completing, with_pool
from poold.cli.durations import seconds_in
from poold.cli.fields import fields_from
from poold.cli.options import stacked
from poold.cli.output.screen import Screen, moment, table
from poold.domain import codec
from poold.domain.access import KEY_ROLES, KeyRequest, KeySpec, KeyView
from poold.domain.checks import shown
from poold.domain.errors import invalid
from poold.domain.quotas import Quota
from poold.domain.splits import Split
from poold.wire import operations as ops
from poold.wire.access.spending import KeyChange, KeyRotation
from poold.wire.messages import ByName, Nothing, SplitView

_UNSETTABLE = {name: name for name in (*LIMITS, "priority", "team", "networks")} | {"expires": "expires_at"}
_key_argument = click.argument("name", shell_complete=completing(ops.LIST_KEYS, "keys", "name"))


@click.group(cls=ListingGroup)
def keys() -> None:
    """Make, change and revoke API keys, with limits."""


@keys.command("list")
@with_pool
async def list_keys(pool: Pool, screen: Screen) -> None:
    """List the keys, but for a config's api_keys. This is the default."""
    listed = await pool.call(ops.LIST_KEYS, Nothing())
    left = {each.name: each for each in listed.spending}
    has_roles = any(key.role != "client" or key.networks for key in listed.keys)
    has_teams = bool(left) or any(key.team for key in listed.keys)
    rows = [
        (key.name, key.hint and f"...{key.hint}", models_cell(key), key.rpm, key.tpm, key.priority, _expiry_of(key))
        + ((key.team, *budget_cells(left.get(key.name))) if has_teams else ())
        + (key.role, ", ".join(key.networks)) * has_roles
        for key in listed.keys
    ]
    headings = ("NAME", "KEY", "MODELS", "RPM>", "TPM>", "PRIORITY>", "EXPIRES") + (
        "TEAM",
        *BUDGET_HEADINGS,
    ) * has_teams
    headings += ("ROLE", "NETWORKS") * has_roles
    listing = table(headings, rows) if rows else "No keys. Make one: poold keys add NAME"
    screen.result(listed, listing, *refusal_lines(listed.refusals))
    screen.warn(listed.warnings)


_key_options = stacked(
    click.option("--priority", type=int, help="A higher one is served first. Default: 0."),
    click.option("--expires", metavar="WHEN", help="A date such as 2030-01-31 (UTC), or 12h or 30d from now."),
    click.option("--team", metavar="NAME", help="Count it under this team, and hold it to that team's limits."),
    click.option("--role", type=click.Choice(KEY_ROLES), help="What it may see and do. Default: client."),
    click.option("--network", "networks", metavar="CIDR", multiple=True, help="Requests from here need no key."),
    limit_options,
)


def _key_fields(
    expires: str | None, networks: tuple[str, ...], held: Quota | None = None, **options: Any
) -> dict[str, Any]:
    fields = given_fields(held, expires_at=_expiry_from(expires), networks=networks or None, **options)
    expires_at = codec.read_strictly({"name": "any", "expires_at": fields.get("expires_at")}, KeySpec).expires_at
    if expires_at is not None and expires_at <= time.time():
        raise invalid(f"--expires {shown(expires)} lies in the past.")
    return fields


@keys.command("add")
@click.argument("name")
@_key_options
@click.option("--secret", type=click.File(), metavar="FILE", help="Keep the existing secret in FILE, or - for stdin.")
@click.option("--sha256", metavar="HEX", help="Keep the existing secret that has this hash.")
@with_pool
async def add_key(pool: Pool, screen: Screen, secret: TextIO | None, **options: Any) -> None:
    """Make a key, and print it this once.

    Once the pool has any key, it refuses requests that have none.

    \b
      poold keys add intern --model qwen --rpm 60 --expires 30d
      poold keys add agent --team research --tokens 5000000 --period week
      poold keys add prometheus --role viewer
    """
    given = secret and secret.read().removeprefix("\ufeff").strip()
    spec = codec.read_strictly(_key_fields(secret=given, **options), KeyRequest)
    is_first = not (await pool.call(ops.LIST_KEYS, Nothing())).keys
    made = await pool.call(ops.CREATE_KEY, spec)
    if made.is_imported:
        screen.result(evolve(made, key=None), f"{made.name} is made, with the secret that it had.")
    else:
        screen.result(made, made.key or "")
        screen.note(f"The key is not shown again. Its holder sends it as the API key to {pool.url}/v1.")
    screen.warn(made.warnings)
    if is_first:
        screen.note("Clients without a key are refused, since the pool has one.")


@keys.command("set")
@_key_argument
@_key_options
@click.option("--unset", type=click.Choice(list(_UNSETTABLE)), multiple=True, help="Remove this setting. Repeatable.")
@with_pool
async def set_key(pool: Pool, screen: Screen, name: str, unset: tuple[str, ...], **options: Any) -> None:
    """Change a key. Its secret stays the same.

    \b
      poold keys set intern --team research --rpm 120 --unset expires
    """
    held = next((key for key in (await pool.call(ops.LIST_KEYS, Nothing())).keys if key.name == name), None)
    changes = dict.fromkeys(_UNSETTABLE[each] for each in unset) | _key_fields(
        held=held.budget if held and "budget" not in unset else None, **options
    )
    if not changes:
        raise invalid("Say what to change, such as --rpm 60 or --unset budget.")
    if held and changes.get("budget"):
        # The budget holds parts of the one that was read.
        changes["version"] = held.version
    key = await pool.call(ops.CHANGE_KEY, KeyChange(name=name, changes=changes))
    screen.result(key, f"{key.name} is changed.")
    screen.warn(key.warnings)


@keys.command("rotate")
@_key_argument
@click.option("--overlap", metavar="TIME", help="How long the old secret goes on working, such as 12h. Default: 0.")
@with_pool
async def rotate_key(pool: Pool, screen: Screen, name: str, overlap: str | None) -> None:
    """Give a key a new secret, and print it this once. Its usage, files and budget stay."""
    overlap_s = float(overlap or 0) if (overlap or "0").isdecimal() else seconds_in(overlap or "")
    if overlap_s is None:
        raise invalid(f"--overlap must be a time such as 30m, 12h or 7d, not {shown(overlap)}.")
    made = await pool.call(ops.ROTATE_KEY, KeyRotation(name=name, overlap_s=overlap_s))
    screen.result(made, made.key or "")
    ends = f"works until {moment(time.time() + overlap_s)}" if overlap_s else "is refused from now on"
    screen.note(f"The key is not shown again. The old one {ends}.")


@keys.command("rm")
@_key_argument
@with_pool
async def remove_key(pool: Pool, screen: Screen, name: str) -> None:
    """Revoke a key."""
    screen.done(await pool.call(ops.DELETE_KEY, ByName(name)))


@keys.command("open")
@with_pool
async def open_access(pool: Pool, screen: Screen) -> None:
    """Serve clients without a key again, after the last key has been revoked."""
    screen.done(await pool.call(ops.OPEN_ACCESS, Nothing()))


@click.group(cls=ListingGroup)
def splits() -> None:
    """Give weighted models one name, as for a gradual rollout."""


@splits.command("list")
@with_pool
async def list_splits(pool: Pool, screen: Screen) -> None:
    """List the splits. This is the default."""
    listed = await pool.call(ops.LIST_SPLITS, Nothing())
    rows = [(split.name, _shares(split)) for split in listed.splits]
    none = "No splits. Make one: poold splits set NAME MODEL=WEIGHT..."
    screen.result(listed, table(("NAME", "TARGETS"), rows) if rows else none)
    screen.warn(listed.warnings)


@splits.command("set")
@click.argument("name")
@click.argument("targets", metavar="MODEL=WEIGHT...", nargs=-1, required=True)
@click.option("--default", "defaults", metavar="NAME=VALUE", multiple=True, help="Set where a request leaves it out.")
@click.option("--override", "overrides", metavar="NAME=VALUE", multiple=True, help="Set in every request.")
@with_pool
async def set_split(
    pool: Pool, screen: Screen, name: str, targets: tuple[str, ...], **presets: tuple[str, ...]
) -> None:
    """Make or change a split.

    \b
      poold splits set chat qwen=90 qwen-next=10
      poold splits set coder:fast coder=1 --override chat_template_kwargs.enable_thinking=false
    """
    weights = {}
    for target in targets:
        if not (parts := re.fullmatch(r"(.+)=([0-9]*\.?[0-9]+)%?", target)):
            raise invalid(f"{shown(target)} is not MODEL=WEIGHT, such as qwen=90.")
        weights[parts[1]] = float(parts[2])
    fields = fields_from(f"{field}.{each}" for field, members in presets.items() for each in members)
    split = await pool.call(ops.PUT_SPLIT, codec.read_strictly({"name": name, "targets": weights} | fields, SplitView))
    screen.result(split, f"{split.name} goes to {_shares(split)}.")


@splits.command("rm")
@click.argument("name", shell_complete=completing(ops.LIST_SPLITS, "splits", "name"))
@with_pool
async def remove_split(pool: Pool, screen: Screen, name: str) -> None:
    """Remove a split. Its models stay."""
    screen.done(await pool.call(ops.DELETE_SPLIT, ByName(name)))


def _expiry_from(when: str | None) -> float | str | None:
    if when and re.fullmatch(r"[0-9]{10,20}", when):
        return float(when)
    span_s = seconds_in(when or "")
    return when if span_s is None else time.time() + span_s


def _expiry_of(key: KeyView) -> str:
    if key.expires_at is None:
        return "never"
    return "expired" if key.expires_at <= time.time() else moment(key.expires_at)


def _shares(split: Split) -> str:
    whole = sum(split.targets.values())
    return ", ".join(f"{target} {100 * weight / whole:.3g}%" for target, weight in split.targets.items())
