"""`poold keys`, `poold splits` and `poold usage`."""

import re
import time
from collections import Counter
from typing import Any

import click

from poold.cli.client import Pool
from poold.cli.command import ListingGroup, completing, with_pool
from poold.cli.fields import fields_from
from poold.cli.output.screen import Screen, moment, table, text
from poold.domain import codec
from poold.domain.access import KeySpec, KeyView
from poold.domain.checks import did_you_mean, shown
from poold.domain.errors import invalid
from poold.domain.splits import Split
from poold.domain.wire import operations as ops
from poold.domain.wire.messages import ByName, Nothing, UsageQuery

_UNITS_S = {"m": 60, "h": 3600, "d": 86400}
_GROUPS = ("day", "key", "model")
_COUNTS = ("requests", "prompt_tokens", "completion_tokens")


@click.group(cls=ListingGroup)
def keys() -> None:
    """Make and revoke API keys, with limits."""


@keys.command("list")
@with_pool
async def list_keys(pool: Pool, screen: Screen) -> None:
    """List the keys, but for those in the config. This is the default."""
    listed = await pool.call(ops.LIST_KEYS, Nothing())
    rows = [
        (key.name, f"...{key.hint}", _models_of(key), key.rpm, key.tpm, key.priority, _expiry_of(key))
        for key in listed.keys
    ]
    headings = ("NAME", "KEY", "MODELS", "RPM>", "TPM>", "PRIORITY>", "EXPIRES")
    screen.result(listed, table(headings, rows) if rows else "No keys. Make one: poold keys add NAME")


@keys.command("add")
@click.argument("name")
@click.option("--model", "models", metavar="ALIAS", multiple=True, help="Allow only this one. Repeatable.")
@click.option("--rpm", type=int, help="Requests per minute.")
@click.option("--tpm", type=int, help="Tokens per minute.")
@click.option("--priority", type=int, default=0, help="A higher one is served first. Default: 0.")
@click.option("--expires", metavar="WHEN", help="A date such as 2030-01-31 (UTC), or 12h or 30d from now.")
@with_pool
async def add_key(pool: Pool, screen: Screen, models: tuple[str, ...], expires: str | None, **fields: Any) -> None:
    """Make a key, and print it this once.

    Once the pool has any key, it refuses requests that have none.

    \b
      poold keys add intern --model qwen --rpm 60 --expires 30d
    """
    allowed = [name.strip() for each in models for name in each.split(",")]
    spec = codec.read_strictly(fields | {"models": allowed or None, "expires_at": _expiry_from(expires)}, KeySpec)
    if spec.expires_at is not None and spec.expires_at <= time.time():
        raise invalid(f"--expires {shown(expires)} lies in the past.")
    known = await _names_served(pool) if allowed else set()
    is_first = not (await pool.call(ops.LIST_KEYS, Nothing())).keys
    made = await pool.call(ops.CREATE_KEY, spec)
    screen.result(made, made.key)
    screen.note(f"The key is not shown again. Its holder sends it as the API key to {pool.url}/v1.")
    for name in allowed:
        if name not in known:
            screen.note(f"The pool has no model {name!r} yet.{did_you_mean(name, known)}")
    if is_first:
        screen.note("From now on, every client needs a key.")


@keys.command("rm")
@click.argument("name", shell_complete=completing(ops.LIST_KEYS, "keys", "name"))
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
    split = await pool.call(ops.PUT_SPLIT, codec.read_strictly({"name": name, "targets": weights} | fields, Split))
    screen.result(split, f"{split.name} goes to {_shares(split)}.")


@splits.command("rm")
@click.argument("name", shell_complete=completing(ops.LIST_SPLITS, "splits", "name"))
@with_pool
async def remove_split(pool: Pool, screen: Screen, name: str) -> None:
    """Remove a split. Its models stay."""
    screen.done(await pool.call(ops.DELETE_SPLIT, ByName(name)))


@click.command()
@click.option("--key", metavar="NAME", help="Only this key.")
@click.option("--model", metavar="ALIAS", help="Only this model.")
@click.option("--since", metavar="DAY", help="The first day, such as 2030-01-31. Days are in UTC.")
@click.option("--until", metavar="DAY", help="The last day.")
@click.option("--by", type=click.Choice(_GROUPS), multiple=True, help="Sum by this. Repeatable. Default: all three.")
@with_pool
async def usage(pool: Pool, screen: Screen, by: tuple[str, ...], **query: str | None) -> None:
    """Show requests and tokens by day, key and model."""
    groups = tuple(dict.fromkeys(by)) or _GROUPS
    sums: dict[tuple[str, ...], Counter[str]] = {}
    for row in (await pool.call(ops.GET_USAGE, UsageQuery(**query))).usage:
        counts = {name: getattr(row, name) for name in _COUNTS}
        sums.setdefault(tuple(getattr(row, name) for name in groups), Counter()).update(counts)
    value = {"usage": [dict(zip(groups, group, strict=True)) | dict(sums[group]) for group in sorted(sums)]}
    total: Counter[str] = sum(sums.values(), Counter())
    rows = [[*map(text, group), *(text(f"{sums[group][name]:,}") for name in _COUNTS)] for group in sorted(sums)]
    rows.append(
        [text(cell, "bold") for cell in ("total", *[""] * (len(groups) - 1), *(f"{total[n]:,}" for n in _COUNTS))]
    )
    headings = [*map(str.upper, groups), "REQUESTS>", "TOKENS IN>", "TOKENS OUT>"]
    screen.result(value, table(headings, rows) if sums else "No requests have been counted.")


async def _names_served(pool: Pool) -> set[str]:
    models = (await pool.call(ops.LIST_MODELS, Nothing())).models
    names = {name for model in models for name in model.names}
    return names | {split.name for split in (await pool.call(ops.LIST_SPLITS, Nothing())).splits}


def _expiry_from(when: str | None) -> float | str | None:
    if when and re.fullmatch(r"[0-9]{10,20}", when):
        return float(when)
    span = re.fullmatch(r"([0-9]{1,6})([mhd])", when or "")
    return time.time() + int(span[1]) * _UNITS_S[span[2]] if span else when


def _expiry_of(key: KeyView) -> str:
    if key.expires_at is None:
        return "never"
    return "expired" if key.expires_at <= time.time() else moment(key.expires_at)


def _models_of(key: KeyView) -> str:
    return "all" if key.models is None else ", ".join(key.models) or "none"


def _shares(split: Split) -> str:
    whole = sum(split.targets.values())
    return ", ".join(f"{target} {100 * weight / whole:.3g}%" for target, weight in split.targets.items())
