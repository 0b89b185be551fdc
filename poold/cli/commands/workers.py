"""`poold workers`."""

import asyncio
import math
import time

import click

from poold.cli.client import Pool
from poold.cli.command import ListingGroup, completing, with_pool
from poold.cli.exits import Exit, Failed
from poold.cli.output.screen import Screen, ago, state, table, text
from poold.domain.models.instance import InstanceReport
from poold.domain.wire import operations as ops
from poold.domain.wire.messages import ByWorker, DrainReply, ModelView, Nothing, WorkerStatus

_POLL_S = 0.3

worker_argument = click.argument(
    "worker_id", metavar="ID", shell_complete=completing(ops.LIST_WORKERS, "workers", "worker_id")
)


@click.group(cls=ListingGroup)
def workers() -> None:
    """List hosts, and take them out of service and back."""


@workers.command("list")
@with_pool
async def list_workers(pool: Pool, screen: Screen) -> None:
    """List the workers. This is the default."""
    listed = await pool.call(ops.LIST_WORKERS, Nothing())
    rows = [
        (
            each.worker_id,
            state(each.status),
            each.worker_url,
            each.instances_count,
            each.version or None,
            ago(each.last_seen),
            " ".join(f"{name}={value}" for name, value in each.labels.items()) or None,
        )
        for each in listed.workers
    ]
    troubles = [text(f"{each.worker_id}: {each.error}", "yellow") for each in listed.workers if each.error]
    screen.result(listed, table(("HOST", "STATUS", "URL", "INSTANCES>", "VERSION", "SEEN", "LABELS"), rows), *troubles)


@workers.command()
@worker_argument
@click.option("--wait", is_flag=True, help="Until it is empty. Exits 5, with a list, if the rest cannot move.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait no longer than this.")
@with_pool
async def drain(pool: Pool, screen: Screen, worker_id: str, wait: bool, timeout: float | None) -> None:
    """Move a host's models elsewhere, and give it no new ones."""
    reply = await pool.call(ops.DRAIN_WORKER, ByWorker(worker_id))
    if not wait and timeout is None:
        moving = [f"Moving: {', '.join(reply.moving)}."] if reply.moving else []
        screen.result(reply, reply.message, *moving, *(f"{alias}: {why}" for alias, why in reply.stuck.items()))
        return
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with screen.progress() as report:
        while True:
            models = (await pool.overview()).models
            blocks = {
                model.alias: reply.stuck.get(model.alias) or _why_still_here(model, instance)
                for model in models
                for instance in model.instances
                if instance.worker_id == worker_id
            }
            if blocks.keys() <= reply.stuck.keys() or time.monotonic() > deadline:
                break
            report("; ".join(f"{alias}: {why}" for alias, why in blocks.items()))
            await asyncio.sleep(_POLL_S)
            reply = await _ask_again(pool, worker_id)
    if not blocks:
        screen.done(DrainReply(message=f"{worker_id} is empty. `poold workers undrain` lets it take work again."))
        return
    screen.result(reply)
    listing = "".join(f"\n  {alias}: {why}" for alias, why in blocks.items())
    raise Failed(f"{worker_id} is draining, and still holds these:{listing}", Exit.NOT_YET)


@workers.command()
@worker_argument
@with_pool
async def undrain(pool: Pool, screen: Screen, worker_id: str) -> None:
    """Let a drained host take work again."""
    screen.done(await pool.call(ops.UNDRAIN_WORKER, ByWorker(worker_id)))


@workers.command()
@worker_argument
@with_pool
async def forget(pool: Pool, screen: Screen, worker_id: str) -> None:
    """Forget a host that is gone, and its file's models."""
    screen.done(await pool.call(ops.FORGET_WORKER, ByWorker(worker_id)))


async def _ask_again(pool: Pool, worker_id: str) -> DrainReply:
    """Repeats the drain, since only its reply says what is stuck. An undrain in the meantime must not be reverted."""
    listed = (await pool.call(ops.LIST_WORKERS, Nothing())).workers
    if any(each.worker_id == worker_id and each.status is WorkerStatus.ACTIVE for each in listed):
        raise Failed(f"{worker_id} has been undrained meanwhile.")
    return await pool.call(ops.DRAIN_WORKER, ByWorker(worker_id))


def _why_still_here(model: ModelView, instance: InstanceReport) -> str:
    if instance.leaving:
        return f"finishing {instance.load} request(s)" if instance.load else "stopping"
    for successor in model.instances:
        if successor.replaces == instance.id:
            doing = successor.error or successor.detail or successor.status.lower()
            return f"waiting for its replacement on {successor.worker_id} ({doing})"
    return "waiting for its turn to move"
