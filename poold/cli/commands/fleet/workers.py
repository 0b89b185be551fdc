"""`poold workers`."""

import asyncio
import math
import time

import click
from attrs import evolve

from poold.cli.client import Pool
from poold.cli.command import ListingGroup, completing, with_pool
from poold.cli.durations import seconds_in
from poold.cli.exits import Exit, Failed
from poold.cli.output.model_views import drains_of
from poold.cli.output.screen import Screen, ago, state, table, text
from poold.domain import codec
from poold.domain.checks import shown
from poold.domain.errors import invalid
from poold.domain.gpus import label
from poold.models.instance import InstanceReport
from poold.util.units import plural
from poold.wire import operations as ops
from poold.wire.fleet import ClearRequest, DrainRequest, UndrainRequest
from poold.wire.messages import ByWorker, DrainReply, ModelView, Nothing, WorkerStatus

_POLL_S = 0.3

_gpu_option = click.option("--gpu", metavar="0,1", help="Only these GPUs.")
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
    screen.result(
        listed,
        table(("HOST", "STATUS", "URL", "INSTANCES>", "VERSION", "SEEN", "LABELS"), rows),
        *troubles,
        *drains_of(listed.workers),
    )


@workers.command()
@worker_argument
@_gpu_option
@click.option("--for", "duration", metavar="4h", help="Take it back after this long: 90s, 30m, 4h, 1h30m or 2d.")
@click.option("--wait", is_flag=True, help="Until it is empty. Exits 5, with a list, if the rest cannot move.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Wait no longer than this.")
@click.option("--dry-run", is_flag=True, help="Only say where its models would go.")
@with_pool
async def drain(
    pool: Pool,
    screen: Screen,
    worker_id: str,
    gpu: str | None,
    duration: str | None,
    wait: bool,
    timeout: float | None,
    dry_run: bool,
) -> None:
    """Move a host's models elsewhere, and give it no new ones.

    \b
      poold workers drain gpu-2 --wait
      poold workers drain gpu-2 --gpu 1 --for 4h
    """
    if (for_s := duration and seconds_in(duration)) is None and duration:
        raise invalid(f"--for must be a time such as 30m, 4h or 2d, not {shown(duration)}.")
    request = codec.read_strictly({"worker_id": worker_id, "gpu_id": gpu, "for_s": for_s}, DrainRequest)
    place = f"{worker_id} {label(request.gpu_id)}" if request.gpu_id else worker_id
    if dry_run:
        reply = await pool.call(ops.PLAN_DRAIN, UndrainRequest(worker_id=worker_id, gpu_id=request.gpu_id))
        screen.result(reply, *(_outlook(reply) or [f"No model runs on {place}."]))
        return
    reply = await pool.call(ops.DRAIN_WORKER, request)
    if not wait and timeout is None:
        screen.result(reply, reply.message, *_outlook(reply))
        return
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with screen.progress() as report:
        while True:
            models = (await pool.overview()).models
            blocks = {
                model.alias: reply.stuck.get(model.alias) or _why_still_here(model, instance)
                for model in models
                for instance in model.instances
                if any(_is_on(part, request) for part in instance.parts)
            }
            if blocks.keys() <= reply.stuck.keys() or time.monotonic() > deadline:
                break
            report("; ".join(f"{alias}: {why}" for alias, why in blocks.items()))
            await asyncio.sleep(_POLL_S)
            reply = await _ask_again(pool, request)
    if not blocks:
        screen.done(DrainReply(message=f"{place} is empty. `poold workers undrain` lets it take work again."))
        return
    screen.result(reply)
    listing = "".join(f"\n  {alias}: {why}" for alias, why in blocks.items())
    raise Failed(f"{place} is draining, and still holds these:{listing}", Exit.NOT_YET)


@workers.command()
@worker_argument
@_gpu_option
@with_pool
async def undrain(pool: Pool, screen: Screen, worker_id: str, gpu: str | None) -> None:
    """Let a drained host, and the GPUs that it has lent, take work again."""
    request = codec.read_strictly({"worker_id": worker_id, "gpu_id": gpu}, UndrainRequest)
    screen.done(await pool.call(ops.UNDRAIN_WORKER, request))


@workers.command()
@worker_argument
@_gpu_option
@with_pool
async def clear(pool: Pool, screen: Screen, worker_id: str, gpu: str | None) -> None:
    """Take GPUs back into service after an Xid or a memory error."""
    request = codec.read_strictly({"worker_id": worker_id, "gpu_id": gpu}, ClearRequest)
    screen.done(await pool.call(ops.CLEAR_WORKER, request))


@workers.command()
@worker_argument
@with_pool
async def forget(pool: Pool, screen: Screen, worker_id: str) -> None:
    """Forget a host that is gone, and its file's models."""
    screen.done(await pool.call(ops.FORGET_WORKER, ByWorker(worker_id)))


def _outlook(reply: DrainReply) -> list[str]:
    moving = [f"{each} to {'; '.join(reply.places[each])}" if each in reply.places else each for each in reply.moving]
    stuck = [f"{alias}: {why}" for alias, why in reply.stuck.items()]
    return [f"Moving: {', '.join(moving)}."] * bool(moving) + stuck + list(reply.warnings)


def _is_on(part: InstanceReport, request: DrainRequest) -> bool:
    on_gpus = not request.gpu_id or not set(request.gpu_id).isdisjoint(part.allocation.devices)
    return part.worker_id == request.worker_id and on_gpus


async def _ask_again(pool: Pool, request: DrainRequest) -> DrainReply:
    """Repeats the drain, since only its reply says what is stuck. It must neither revert an undrain nor last longer."""
    for each in (await pool.call(ops.LIST_WORKERS, Nothing())).workers:
        if each.worker_id == request.worker_id and each.status is not WorkerStatus.INACTIVE:
            whole = {"": each.drained_until} if each.status is WorkerStatus.DRAINING else {}
            ends, key = each.lent_gpus | whole, str(request.gpu_id[0]) if request.gpu_id else ""
            if key not in ends:
                raise Failed(f"{request.worker_id} has been undrained meanwhile.")
            request = evolve(request, for_s=(until := ends[key]) and max(until - time.time(), _POLL_S))
    return await pool.call(ops.DRAIN_WORKER, request)


def _why_still_here(model: ModelView, instance: InstanceReport) -> str:
    if instance.leaving:
        return f"finishing {plural(instance.load, 'request')}" if instance.load else "stopping"
    for successor in model.instances:
        if successor.replaces == instance.id:
            doing = successor.error or successor.detail or successor.status.lower()
            return f"waiting for its replacement on {successor.worker_id} ({doing})"
    return "waiting for its turn to move"
