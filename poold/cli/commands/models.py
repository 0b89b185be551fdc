"""`poold models`."""

from typing import Any

import click

from poold.cli.client import Pool
from poold.cli.command import ListingGroup, alias_argument, with_pool
from poold.cli.commands.fleet import canaries
from poold.cli.fields import FIELDS_HELP, change_options, changes_from, spec_from, spec_options
from poold.cli.output.model_views import change_plan, history_table, model_details, model_list
from poold.cli.output.screen import Screen
from poold.cli.readiness import until_ready, wait_options
from poold.domain import codec
from poold.domain.errors import invalid
from poold.domain.models.level import Level
from poold.wire import messages as m
from poold.wire import operations as ops
from poold.wire.fleet import RollbackRequest


@click.group(cls=ListingGroup)
def models() -> None:
    """Add, change and remove models, and put them to sleep."""


@models.command("list")
@with_pool
async def list_models(pool: Pool, screen: Screen) -> None:
    """List the models. This is the default."""
    listed = m.ModelList((await pool.overview()).models)
    screen.result(listed, *model_list(listed.models))


@models.command()
@alias_argument
@with_pool
async def show(pool: Pool, screen: Screen, alias: str) -> None:
    """Show a model's spec, instances and errors."""
    model = await pool.call(ops.GET_MODEL, m.ByAlias(alias))
    model = next((fresh for fresh in (await pool.overview()).models if fresh.alias == alias), model)
    screen.result(model, *model_details(model))


@models.command(epilog=FIELDS_HELP)
@spec_options
@wait_options
@with_pool
async def add(pool: Pool, screen: Screen, no_wait: bool, timeout: float | None, **given: Any) -> None:
    """Add a model, and wait until it is ready.

    SOURCE is a Hugging Face id, or a path on the workers. Ctrl-C ends only the waiting.

    \b
      poold models add Qwen/Qwen3-8B --alias qwen --max-model-len 8192
      poold models add meta-llama/Llama-3.1-8B --env HF_TOKEN priority=5
      poold models add unsloth/Qwen3-8B-GGUF:Q4_K_M --alias qwen
      poold models add tts engine=command command="my-server --port {port}" memory_gib=2
      poold models add trial --fake
    """
    await until_ready(pool, screen, await pool.call(ops.REGISTER_MODEL, spec_from(**given)), no_wait, timeout)


@models.command("set", epilog=FIELDS_HELP)
@alias_argument
@change_options
@wait_options
@with_pool
async def change(
    pool: Pool,
    screen: Screen,
    alias: str,
    assignments: tuple[str, ...],
    unset: tuple[str, ...],
    no_wait: bool,
    timeout: float | None,
) -> None:
    """Change fields of a model.

    Where the change needs new engines, they replace the old ones in turn.

    \b
      poold models set qwen min_replicas=2 sleep.level1_after_s=60
      poold models set qwen --unset gpu_id
    """
    if not (assignments or unset):
        raise invalid("Say what to change: FIELD=VALUE, or --unset FIELD.")
    changes = changes_from(await pool.call(ops.GET_MODEL, m.ByAlias(alias)), assignments, unset)
    model = await pool.call(ops.CHANGE_MODEL, m.ModelChange(alias=alias, changes=changes))
    await until_ready(pool, screen, model, no_wait, timeout)


@models.command()
@alias_argument
@with_pool
async def rm(pool: Pool, screen: Screen, alias: str) -> None:
    """Remove a model, once its requests have finished."""
    screen.done(await pool.call(ops.DELETE_MODEL, m.ByAlias(alias)))


@models.command()
@alias_argument
@click.option("--gpu", metavar="0,1", help="Move it to these GPUs.")
@click.option("--exclusive/--shared", default=None, help="Keep other models off its GPUs. Default with --gpu: yes.")
@click.option("--unpin", is_flag=True, help="Undo an earlier --gpu or --exclusive.")
@wait_options
@with_pool
async def load(
    pool: Pool,
    screen: Screen,
    alias: str,
    gpu: str | None,
    exclusive: bool | None,
    unpin: bool,
    no_wait: bool,
    timeout: float | None,
) -> None:
    """Bring up a model that is stopped or has failed."""
    fields = {"model_id": alias, "gpu_id": gpu, "exclusive": exclusive, "unpin": unpin}
    request = codec.read_strictly(fields, m.LoadRequest)
    await until_ready(pool, screen, await pool.call(ops.LOAD_MODEL, request), no_wait, timeout)


@models.command()
@alias_argument
@with_pool
async def stop(pool: Pool, screen: Screen, alias: str) -> None:
    """Stop a model's engines until it is loaded."""
    screen.done(await pool.call(ops.STOP_MODEL, m.ByAlias(alias)))


@models.command()
@alias_argument
@wait_options
@with_pool
async def restart(pool: Pool, screen: Screen, alias: str, no_wait: bool, timeout: float | None) -> None:
    """Replace a model's engines in turn, as after an upgrade."""
    before = await pool.call(ops.GET_MODEL, m.ByAlias(alias))
    done = await pool.call(ops.RESTART_MODEL, m.ByAlias(alias))
    if no_wait:
        screen.done(done)
    else:
        await until_ready(pool, screen, before, no_wait, timeout, [each.id for each in before.instances])


@models.command()
@alias_argument
@wait_options
@with_pool
async def update(pool: Pool, screen: Screen, alias: str, no_wait: bool, timeout: float | None) -> None:
    """Move a Hub model to the newest commit of its branch, and replace its engines in turn."""
    before = await pool.call(ops.GET_MODEL, m.ByAlias(alias))
    model = await pool.call(ops.UPDATE_MODEL, m.ByAlias(alias))
    old = [each.id for each in before.instances if model.version != before.version]
    await until_ready(pool, screen, model, no_wait, timeout, old)


@models.command()
@alias_argument
@with_pool
async def history(pool: Pool, screen: Screen, alias: str) -> None:
    """List a model's last specs, with who made each and what it changed."""
    found = await pool.call(ops.MODEL_HISTORY, m.ByAlias(alias))
    screen.result(found, history_table(found.history))


@models.command()
@alias_argument
@click.argument("version", type=int, required=False)
@click.option("--dry-run", is_flag=True, help="Only say what that would do.")
@wait_options
@with_pool
async def rollback(
    pool: Pool, screen: Screen, alias: str, version: int | None, dry_run: bool, no_wait: bool, timeout: float | None
) -> None:
    """Go back to the spec before the present one, or to a VERSION from `poold models history`."""
    if dry_run:
        planned = await pool.call(ops.PLAN_ROLLBACK, RollbackRequest(alias, version))
        screen.result(planned, *change_plan(planned))
        return
    model = await pool.call(ops.ROLL_BACK, RollbackRequest(alias, version))
    commit = (await pool.call(ops.MODEL_HISTORY, m.ByAlias(alias))).history[-1].commit
    old = [each.id for each in model.instances if commit and each.revision not in (None, commit)]
    await until_ready(pool, screen, model, no_wait, timeout, old)


@models.command()
@alias_argument
@click.option(
    "--level",
    type=click.IntRange(1, 3),
    default=1,
    show_default=True,
    help="1 moves its weights to RAM, 2 drops them, 3 ends the engine.",
)
@with_pool
async def sleep(pool: Pool, screen: Screen, alias: str, level: int) -> None:
    """Free a model's GPU memory. A request wakes it."""
    screen.done(await pool.call(ops.SLEEP_MODEL, m.SleepRequest(alias=alias, level=Level(level))))


@models.command()
@alias_argument
@with_pool
async def wake(pool: Pool, screen: Screen, alias: str) -> None:
    """Wake a model ahead of its requests."""
    screen.done(await pool.call(ops.WAKE_MODEL, m.ByAlias(alias)))


for command in (canaries.canary, canaries.promote, canaries.abort):
    models.add_command(command)
