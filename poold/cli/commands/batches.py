"""`poold batches`."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import click

from poold.cli.api_client import ApiClient, connect_as_client
from poold.cli.client import PoolAddress, is_outage
from poold.cli.command import CommandFunction, ListingGroup, with_target
from poold.cli.exits import Exit, Failed
from poold.cli.output.screen import Screen, ago, table
from poold.domain import codec
from poold.domain.endpoints import CHAT
from poold.domain.errors import PoolError, invalid
from poold.util.text import encodable
from poold.util.units import plural
from poold.wire.batches import BATCH_ENDPOINTS, CHUNK_BYTES, UNDER_WAY, BatchObject, FileObject, ObjectPage

_POLL_S = 0.5
_BAR_WIDTH = 24
_LONGEST_FIRST_LINE = 1 << 24


def _with_api(command: CommandFunction) -> Callable[..., None]:
    @wraps(command)
    async def connected(target: PoolAddress, screen: Screen, **arguments: Any) -> None:
        async with connect_as_client(target) as api:
            await command(api, screen, **arguments)

    return with_target(connected)


@click.group(cls=ListingGroup)
def batches() -> None:
    """Run files of requests in the pool's idle time.

    With $POOLD_API_KEY, these commands act as that key. Otherwise they use the admin key, which sees every batch.
    """


@batches.command("list")
@click.option("-n", "count", type=click.IntRange(1, 10_000), default=20, help="How many. Default: the newest 20.")
@_with_api
async def list_batches(api: ApiClient, screen: Screen, count: int) -> None:
    """List the batches. This is the default."""
    page = await api.call("GET", "/batches", ObjectPage, params={"limit": count})
    rows = [
        (
            each.id,
            each.status,
            each.model,
            _done(each),
            each.lines_failed,
            ago(each.created_at),
            _outlook(each),
        )
        for each in (codec.read(fields, BatchObject) for fields in page.data)
    ]
    headings = ("ID", "STATUS", "MODEL", "DONE>", "FAILED>", "MADE", "OUTLOOK")
    screen.result(page, table(headings, rows) if rows else "No batches. Make one: poold batches submit FILE")


@batches.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--endpoint", type=click.Choice(list(BATCH_ENDPOINTS)), help="Default: the url of the first line.")
@click.option("--no-wait", is_flag=True, help="Return as soon as the file has been checked.")
@_with_api
async def submit(api: ApiClient, screen: Screen, file: Path, endpoint: str | None, no_wait: bool) -> None:
    """Upload FILE, which has one request on each line, and follow its batch.

    \b
      {"custom_id": "1", "method": "POST", "url": "/v1/embeddings", "body": {"model": "e5", "input": "Hi"}}
    """
    endpoint = endpoint or await asyncio.to_thread(_first_url, file)
    with await asyncio.to_thread(file.open, "rb") as content:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", content, filename=encodable(file.name))
        uploaded = await api.call("POST", "/files", FileObject, data=form)
    batch = await api.call("POST", "/batches", BatchObject, json={"input_file_id": uploaded.id, "endpoint": endpoint})
    screen.note(f"{batch.id} is submitted. Ctrl-C ends only the waiting.")
    _conclude(screen, await _follow(api, screen, batch, ("validating",) if no_wait else UNDER_WAY))


@batches.command()
@click.argument("batch_id", metavar="ID")
@click.option("--wait", is_flag=True, help="Show its progress until it has ended.")
@_with_api
async def show(api: ApiClient, screen: Screen, batch_id: str, wait: bool) -> None:
    """Show a batch's progress, with the time left or the reason why it waits."""
    batch = await api.call("GET", _path_of(batch_id), BatchObject)
    if wait:
        _conclude(screen, await _follow(api, screen, batch, UNDER_WAY))
    else:
        screen.result(batch, f"{batch.id}: {_progress(batch)}", *_problems(batch))


@batches.command()
@click.argument("batch_id", metavar="ID")
@_with_api
async def cancel(api: ApiClient, screen: Screen, batch_id: str) -> None:
    """Cancel a batch. It keeps the results that it has."""
    batch = await _follow(api, screen, await api.call("POST", f"{_path_of(batch_id)}/cancel", BatchObject), UNDER_WAY)
    screen.result(batch, f"{batch.id}: {_progress(batch)}")


@batches.command()
@click.argument("batch_id", metavar="ID")
@click.option("--errors", is_flag=True, help="Print the lines that failed or did not run instead.")
@_with_api
async def results(api: ApiClient, screen: Screen, batch_id: str, errors: bool) -> None:
    """Print the results of a batch that has ended, as JSON lines."""
    batch = await api.call("GET", _path_of(batch_id), BatchObject)
    if batch.status in UNDER_WAY:
        raise Failed(f"{batch.id} has not ended: {_progress(batch)}", Exit.NOT_YET)
    if batch.errors:
        raise Failed("\n".join([f"{batch.id} has no results, since its file was refused.", *_problems(batch)]))
    if file_id := batch.error_file_id if errors else batch.output_file_id:
        async with api.open("GET", f"/files/{file_id}/content") as reply:
            async for chunk in reply.content.iter_chunked(CHUNK_BYTES):
                sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    if batch.request_counts.failed and not errors:
        screen.note(f"{plural(batch.request_counts.failed, 'line')} got no answer. --errors says why.")


def _path_of(batch_id: str) -> str:
    if not batch_id.startswith("batch_"):
        raise invalid("A batch's id begins with batch_. `poold batches` lists them.")
    return f"/batches/{quote(batch_id, safe='')}"


def _first_url(file: Path) -> str:
    """If there is none, the pool's check of the file says what is wrong with it."""
    with file.open("rb") as content, suppress(PoolError, LookupError, TypeError, StopIteration):
        lines = iter(lambda: content.readline(_LONGEST_FIRST_LINE), b"")
        return BATCH_ENDPOINTS[codec.parse_json(next(line for line in lines if b"{" in line))["url"]].path
    return CHAT.path


async def _follow(api: ApiClient, screen: Screen, batch: BatchObject, while_in: tuple[str, ...]) -> BatchObject:
    with screen.progress() as report:
        while batch.status in while_in:
            await asyncio.sleep(_POLL_S)
            try:
                batch = await api.call("GET", _path_of(batch.id), BatchObject)
                report(_progress(batch))
            except PoolError as error:
                if not is_outage(error):
                    raise
                report("waiting for poold to answer again")
    return batch


def _conclude(screen: Screen, batch: BatchObject) -> None:
    screen.result(batch, f"{batch.id}: {_progress(batch)}")
    if batch.errors:
        raise Failed("\n".join(_problems(batch)))
    if batch.status not in UNDER_WAY:
        screen.note(f"Fetch its results with: poold batches results {batch.id}")
    if batch.status in ("cancelled", "expired"):
        raise Failed(f"The batch is {batch.status}, and not all of its lines have run.")


def _progress(batch: BatchObject) -> str:
    counts = batch.request_counts
    if not counts.total:
        return batch.status
    filled = _BAR_WIDTH * (counts.completed + batch.lines_failed) // counts.total
    words = (batch.status.replace("_", " "), batch.lines_failed and f"{batch.lines_failed:,} failed", _outlook(batch))
    return f"{'█' * filled}{'·' * (_BAR_WIDTH - filled)} {_done(batch)}, {', '.join(each for each in words if each)}"


def _done(batch: BatchObject) -> str:
    counts = batch.request_counts
    return f"{counts.completed + batch.lines_failed:,} of {counts.total:,}"


def _outlook(batch: BatchObject) -> str | None:
    if batch.lines_not_run:
        return f"{batch.lines_not_run:,} not run"
    if (left_s := batch.seconds_left) is None:
        return batch.waiting_for and f"waiting: {batch.waiting_for}"
    time_left = f"{left_s / 3600:.1f} h" if left_s > 5400 else f"{left_s // 60} min" if left_s > 120 else f"{left_s} s"
    return f"about {time_left} left"


def _problems(batch: BatchObject) -> list[str]:
    problems = batch.errors.data if batch.errors else ()
    return [f"Line {each.line}: {each.message}" if each.line else each.message for each in problems]
