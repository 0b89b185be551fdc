"""`poold export` and its inverse, `poold apply`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import attrs
import click
from attrs import frozen

from poold.cli.client import Pool
from poold.cli.command import with_pool
from poold.cli.exits import Exit, Failed
from poold.cli.fields import spec_fields
from poold.cli.output.screen import Screen
from poold.config.loading import config_from, read_toml
from poold.config.schema import Settings
from poold.domain import codec
from poold.domain.access import ImportedKey, KeyRequest, KeySpec, KeyView, hint_of_hash
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.models.parts import SleepOverrides
from poold.domain.models.spec import HIDDEN
from poold.models.spec import ModelSpec
from poold.wire import messages as m
from poold.wire import operations as ops
from poold.wire.access.spending import KeyChange, TeamView

_HEADING = "# A pool's definitions, for `poold apply` or a config file.\n"
_ABOUT_SECRETS = f'# "{HIDDEN}" stands for a hidden value. `poold apply` keeps the one that the pool has.\n'


@click.command()
@with_pool
async def export(pool: Pool, screen: Screen) -> None:
    """Print the pool's models, splits and teams as TOML, with their secrets hidden.

    API keys are left out, and so are instances that were started on a worker directly.
    """
    models, splits = await _defined(pool)
    tables = {
        "models": {
            alias: {name: value for name, value in spec_fields(model).items() if name != "alias"}
            for alias, model in models.items()
        },
        "splits": {
            name: {key: value for key, value in codec.write_briefly(split.defined()).items() if key != "name"}
            for name, split in splits.items()
        },
    }
    if teams := await _teams(pool):
        tables["teams"] = {
            name: {field: value for field, value in codec.write_briefly(team.defined()).items() if field != "name"}
            for name, team in teams.items()
        }
    if screen.as_json:
        screen.result(tables)
        return
    heading = _HEADING + (_ABOUT_SECRETS if any(model.secrets() for model in models.values()) else "")
    screen.toml(heading, {name: table for name, table in tables.items() if table})


@frozen
class ApplyStep:
    verb: str
    subject: str
    operation: ops.Operation[Any, Any]
    request: object


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.option("--prune", is_flag=True, help="Also remove the definitions that FILE lacks, but for a config's.")
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@with_pool
async def apply(pool: Pool, screen: Screen, file: Path, prune: bool, dry_run: bool) -> None:
    """Make the pool's models, splits and teams those of FILE, and add or change its keys.

    FILE is what `poold export` prints, or a config, whose other tables are ignored. What is already so is left
    alone, so that it can be applied twice.
    """
    # A mistyped table is still refused, or --prune would remove what it holds.
    ignored = attrs.fields_dict(Settings).keys() - {"models", "splits", "teams", "keys"}
    wanted = config_from({name: table for name, table in read_toml(file).items() if name not in ignored}, file, {})
    models, splits = await _defined(pool)
    teams = await _teams(pool)
    steps = [
        *_model_steps(wanted.models, models),
        *_put_steps("split", ops.PUT_SPLIT, wanted.splits, splits),
        *_put_steps("team", ops.PUT_TEAM, wanted.teams, teams),
    ]
    if wanted.keys:
        steps += _key_steps(wanted.keys, {key.name: key for key in (await pool.call(ops.LIST_KEYS, m.Nothing())).keys})
    if prune:
        unwanted = [
            name for name, team in teams.items() if name not in wanted.teams and team.sources == (m.API_SOURCE,)
        ]
        steps += [ApplyStep("remove", f"team {name}", ops.DELETE_TEAM, m.ByName(name)) for name in unwanted]
        # Removals go first, so that their names and their room are free for the other steps.
        steps[:0] = _removals([name for name in splits if name not in wanted.splits], models, wanted.models)
    done, refused = [], []
    for step in steps:
        try:
            if not dry_run:
                await pool.call(step.operation, step.request)
            done.append(f"{step.verb} {step.subject}")
        except PoolError as error:
            if not (step.operation is ops.DELETE_SPLIT and error.code is Code.FORBIDDEN):
                refused.append(f"Cannot {step.verb} {step.subject}: {error.message}")
    lines = [f"{'Would' if dry_run else 'Done:'} {each}" for each in done]
    screen.result({"changes": done, "refused": refused}, *lines or ([] if refused else ["Nothing to change."]))
    if done and not dry_run:
        screen.warn(await _warnings(pool, wanted))
    if refused:
        raise Failed("\n".join(refused), Exit.FAILED)


async def _warnings(pool: Pool, wanted: Settings) -> list[str]:
    """They are asked for last, since a later step may have added what an earlier one lacked."""
    warnings = list((await pool.call(ops.LIST_SPLITS, m.Nothing())).warnings)
    for alias in (alias for alias, spec in wanted.models.items() if spec.fallbacks):
        with suppress(PoolError):
            warnings += (await pool.call(ops.GET_MODEL, m.ByAlias(alias))).warnings
    return warnings + [each for team in (await _teams(pool)).values() for each in team.warnings]


async def _defined(pool: Pool) -> tuple[dict[str, m.ModelView], dict[str, m.SplitView]]:
    models = (await pool.call(ops.LIST_MODELS, m.Nothing())).models
    splits = (await pool.call(ops.LIST_SPLITS, m.Nothing())).splits
    return {model.alias: model for model in models if model.sources}, {split.name: split for split in splits}


async def _teams(pool: Pool) -> dict[str, TeamView]:
    return {team.name: team for team in (await pool.call(ops.LIST_TEAMS, m.Nothing())).teams}


def _put_steps(
    kind: str, put: ops.Operation[Any, Any], wanted: Mapping[str, Any], found: Mapping[str, m.SplitView | TeamView]
) -> Iterator[ApplyStep]:
    for name, defined in wanted.items():
        if (held := found.get(name)) is None or held.defined() != defined:
            request = put.request(**attrs.asdict(defined, recurse=False), version=held.version if held else 0)
            yield ApplyStep("change" if held else "add", f"{kind} {name}", put, request)


def _model_steps(wanted: Mapping[str, ModelSpec], models: Mapping[str, m.ModelView]) -> Iterator[ApplyStep]:
    for alias, spec in wanted.items():
        model = models.get(alias)
        for at, value in spec.secrets().items():
            if value == HIDDEN and not (model and at in model.secrets()):
                problem = f"{at} of {alias!r} is hidden, and this pool does not have its value"
                raise invalid(f"{problem}. Write it into the file. Nothing was changed.")
        if model is None:
            yield ApplyStep("add", f"model {alias}", ops.REGISTER_MODEL, spec)
        elif changes := _differences(spec, model):
            request = m.ModelChange(alias=alias, changes=changes | {"version": model.version})
            yield ApplyStep("change", f"model {alias} ({', '.join(changes)})", ops.CHANGE_MODEL, request)


def _key_steps(wanted: Mapping[str, ImportedKey], keys: Mapping[str, KeyView]) -> Iterator[ApplyStep]:
    for name, key in wanted.items():
        if (held := keys.get(name)) is None:
            yield ApplyStep("add", f"key {name}", ops.CREATE_KEY, KeyRequest(**attrs.asdict(key, recurse=False)))
        elif not held.rotated_at and held.hint != hint_of_hash(key.sha256 or ""):
            raise invalid(
                f"The pool's key {name!r} was not made from this sha256. Revoke it first. Nothing was changed."
            )
        elif held.settings() != key.settings():
            changes = codec.write(KeySpec(**key.settings()))
            yield ApplyStep(
                "change",
                f"key {name}",
                ops.CHANGE_KEY,
                KeyChange(name=name, changes=changes | {"version": held.version}),
            )


def _differences(spec: ModelSpec, model: m.ModelView) -> dict[str, Any]:
    now, wanted = spec_fields(model), codec.write_briefly(spec)
    compared = codec.write_briefly(spec.without_secrets()) if _has_these_secrets(model, spec) else wanted
    changes = {name: wanted.get(name) for name in now | wanted if now.get(name) != compared.get(name)}
    if changes.get("sleep"):
        # The pool merges this table, so each entry to remove has to be set to null.
        changes["sleep"] = dict.fromkeys(attrs.fields_dict(SleepOverrides)) | changes["sleep"]
    return changes


def _has_these_secrets(model: m.ModelView, spec: ModelSpec) -> bool:
    """The pool hides their values, so they are compared through the launch hash."""
    if model.secrets().keys() != spec.secrets().keys():
        return False
    if all(value == HIDDEN for value in spec.secrets().values()):
        return True
    guess = codec.read_strictly(spec_fields(model), ModelSpec).with_secrets_of(spec)
    return guess.launch_hash() == model.wanted_launch_hash


def _removals(
    splits: list[str], models: Mapping[str, m.ModelView], kept: Mapping[str, ModelSpec]
) -> Iterator[ApplyStep]:
    for name in splits:
        yield ApplyStep("remove", f"split {name}", ops.DELETE_SPLIT, m.ByName(name))
    for alias, model in models.items():
        if alias not in kept and not _is_from_a_file(model):
            yield ApplyStep("remove", f"model {alias}", ops.DELETE_MODEL, m.ByAlias(alias))


def _is_from_a_file(model: m.ModelView) -> bool:
    return model.sources != (m.API_SOURCE,)
