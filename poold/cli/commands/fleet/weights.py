"""`poold weights`."""

import asyncio

import click

from poold.cli.client import Pool
from poold.cli.command import ListingGroup, with_pool
from poold.cli.exits import Failed
from poold.cli.output.screen import Screen, ago, table, text
from poold.domain import codec
from poold.domain.models.spec import is_absolute
from poold.domain.models.weights import HeldWeights
from poold.util.units import gib
from poold.wire import operations as ops
from poold.wire.fleet import PullCancel, WeightsList, WeightsQuery, WeightsReply, WeightsRequest

_POLL_S = 1

_worker_option = click.option("--worker", "worker_id", metavar="ID", help="Only on this host.")


@click.group(cls=ListingGroup)
def weights() -> None:
    """List, download and remove the weights on the hosts' disks."""


@weights.command("list")
@_worker_option
@with_pool
async def list_weights(pool: Pool, screen: Screen, worker_id: str | None) -> None:
    """List what each host holds. This is the default."""
    listed = await pool.call(ops.LIST_WEIGHTS, WeightsQuery(worker_id=worker_id))
    rows = [
        (
            each.worker_id,
            each.source,
            each.revision and each.revision[:10],
            gib(each.bytes) + _remark(each),
            ago(each.last_used),
            "poold" if each.downloaded or _is_pull(each) else "others",
            ", ".join(each.models) or None,
        )
        for each in listed.weights
    ]
    headings = ("HOST", "SOURCE", "COMMIT", "SIZE>", "LAST USED", "PUT BY", "MODELS")
    pulls = (text(f"{each.source} on {_state(each)}", "yellow") for each in listed.weights if _is_pull(each))
    screen.result(listed, table(headings, rows) if rows else "No host holds any weights.", *pulls)
    screen.warn(listed.warnings)


@weights.command()
@click.argument("source")
@_worker_option
@click.option("--revision", help="A branch, a tag or a commit. Default: the model's, or else main.")
@click.option("--no-wait", is_flag=True, help="Return as soon as the downloads have begun.")
@with_pool
async def pull(pool: Pool, screen: Screen, no_wait: bool, **given: str | None) -> None:
    """Download a model ahead, on every host that may run it.

    SOURCE is a Hugging Face id, or the alias of a model, whose token and commit are then used.
    A model at a model_path is copied from a host that has it to the same path on the others.
    """
    begun = await pool.call(ops.PULL_WEIGHTS, codec.read_strictly(given, WeightsRequest))
    screen.warn(begun.warnings)
    if no_wait:
        screen.result(begun, begun.message)
        return
    source, hosts, pulls = begun.weights[0].source, [each.worker_id for each in begun.weights], list(begun.weights)
    with screen.progress() as report:
        while any(each.progress for each in pulls):
            report("; ".join(map(_state, pulls)))
            await asyncio.sleep(_POLL_S)
            listed = await pool.call(ops.LIST_WEIGHTS, WeightsQuery(worker_id=given["worker_id"]))
            own = [
                each
                for each in listed.weights
                if each.worker_id in hosts and each.source in (source, source.partition(":")[0])
            ]
            pulls = list(filter(_is_pull, own))
    held = [each for each in own if not (_is_pull(each) or each.incomplete)]
    # A path is listed only once an instance uses it.
    is_listed = not is_absolute(source)
    failures = [*map(_state, pulls)] or [
        f"{host}: the download was cancelled, or its files were removed."
        for host in set(hosts) - {each.worker_id for each in held}
        if is_listed
    ]
    if failures:
        raise Failed("\n".join(failures))
    screen.result(WeightsList(weights=tuple(held)), f"{source} is on {', '.join(hosts)}.")


@weights.command()
@click.argument("source")
@_worker_option
@with_pool
async def cancel(pool: Pool, screen: Screen, source: str, worker_id: str | None) -> None:
    """End a pull, or dismiss one that has failed. Files that are whole stay."""
    screen.done(await pool.call(ops.CANCEL_PULL, PullCancel(source=source, worker_id=worker_id)))


@weights.command()
@click.argument("source")
@_worker_option
@click.option("--revision", metavar="COMMIT", help="Only this commit. Its beginning is enough.")
@with_pool
async def rm(pool: Pool, screen: Screen, **given: str | None) -> None:
    """Remove weights that poold has downloaded, unless an instance needs them."""
    _show_removed(screen, await pool.call(ops.REMOVE_WEIGHTS, codec.read_strictly(given, WeightsRequest)))


@weights.command()
@_worker_option
@with_pool
async def prune(pool: Pool, screen: Screen, worker_id: str | None) -> None:
    """Remove all that poold has downloaded and that no model names."""
    _show_removed(screen, await pool.call(ops.PRUNE_WEIGHTS, WeightsQuery(worker_id=worker_id)))


def _is_pull(row: HeldWeights) -> bool:
    return bool(row.progress or row.error)


def _remark(row: HeldWeights) -> str:
    return " (downloading)" if row.progress else " (failed)" if row.error else " (incomplete)" * row.incomplete


def _state(row: HeldWeights) -> str:
    return f"{row.worker_id}: {row.progress or row.error}"


def _show_removed(screen: Screen, reply: WeightsReply) -> None:
    screen.result(
        reply, *(f"{each.worker_id}: {each.source}, {gib(each.bytes)}" for each in reply.weights), reply.message
    )
    screen.warn(reply.warnings)
