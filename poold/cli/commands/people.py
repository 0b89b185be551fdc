"""`poold people`, `poold login` and `poold logout`."""

import asyncio
import os
import socket
import sys
import threading
import webbrowser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import click
from aiohttp import web

from poold.auth.sessions import SESSION_COOKIE
from poold.cli.api_client import connect_as_client
from poold.cli.budgets import BUDGET_HEADINGS, budget_cells, refusal_lines
from poold.cli.client import Pool, PoolAddress
from poold.cli.command import ListingGroup, completing, with_pool, with_target
from poold.cli.exits import Failed
from poold.cli.logins import store_login, stored_logins
from poold.cli.output.screen import Screen, moment, table
from poold.util.tasks import within
from poold.wire import operations as ops
from poold.wire.access.people import SESSION_S
from poold.wire.access.roles import Identity
from poold.wire.messages import ByName, Done, Nothing

_WAIT_S = 600


@click.group(cls=ListingGroup)
def people() -> None:
    """List and remove those who have signed in."""


@people.command("list")
@with_pool
async def list_people(pool: Pool, screen: Screen) -> None:
    """List the people. This is the default."""
    listed = await pool.call(ops.LIST_PEOPLE, Nothing())
    rows = [
        (
            each.name,
            each.role or "none",
            each.team,
            moment(each.signed_in_at),
            len(each.keys),
            *budget_cells(each.spending),
        )
        for each in listed.people
    ]
    headings = ("NAME", "ROLE", "TEAM", "SIGNED IN", "KEYS>", *BUDGET_HEADINGS)
    refusals = refusal_lines({each.name: each.refusal for each in listed.people})
    screen.result(listed, table(headings, rows) if rows else "Nobody has signed in.", *refusals)
    screen.warn(listed.warnings)


@people.command("rm")
@click.argument("name", shell_complete=completing(ops.LIST_PEOPLE, "people", "name"))
@with_pool
async def remove_person(pool: Pool, screen: Screen, name: str) -> None:
    """End a person's sessions, keys and batches."""
    screen.done(await pool.call(ops.REMOVE_PERSON, ByName(name)))


@click.command()
@with_target
async def login(target: PoolAddress, screen: Screen) -> None:
    """Sign in through the browser. Other commands then use that session, and that pool if none is named."""
    async with connect_as_client(target) as api, _answers() as (port, answers):
        async with api.open_route("GET", "/auth/login", params={"port": port}) as begun:
            url, cookies = begun.headers["Location"], {name: each.value for name, each in begun.cookies.items()}
        screen.note("Open this address to sign in. If the browser is on another machine, paste here where it ends up.")
        click.echo(url, err=screen.as_json)
        # Without a display, a text browser would take over the terminal.
        if os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY") or sys.platform == "darwin":
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        try:
            query = await within(answers.get(), _WAIT_S)
        except TimeoutError:
            raise Failed("Nobody has signed in within ten minutes.") from None
        async with api.open_route("GET", f"/auth/callback?{query}", cookies=cookies) as finished:
            if SESSION_COOKIE not in finished.cookies:
                raise Failed("That address belongs to another sign-in. Run `poold login` again.")
            store_login(api.url, secret := finished.cookies[SESSION_COOKIE].value)
        me = await api.with_key(secret).call("GET", "/me", Identity)
    screen.result(
        me, f"You are signed in to {api.url} as {me.name}, with the role {me.role}, for {SESSION_S // 3600} hours."
    )


@click.command()
@with_target
async def logout(target: PoolAddress, screen: Screen) -> None:
    """End the session of `poold login`."""
    async with connect_as_client(target) as api:
        if secret := stored_logins().get(api.url):
            async with api.with_key(secret).open_route("POST", "/auth/logout"):
                store_login(api.url, None)
    screen.done(Done(message=f"You are signed out of {api.url}."))


@asynccontextmanager
async def _answers() -> AsyncIterator[tuple[int, asyncio.Queue[str]]]:
    """A port, and the queries that a browser brings there or that the user pastes."""
    queries: asyncio.Queue[str] = asyncio.Queue()

    async def arrived(request: web.BaseRequest) -> web.Response:
        if "state" not in request.query:
            return web.Response(status=404)
        queries.put_nowait(request.rel_url.raw_query_string)
        return web.Response(text="poold has your answer. Go back to the terminal.")

    def pasted() -> None:
        if not (line := sys.stdin.readline()):
            loop.remove_reader(sys.stdin)
        elif query := line.strip().partition("?")[2]:
            queries.put_nowait(query)

    loop, runner = asyncio.get_running_loop(), web.ServerRunner(web.Server(arrived, access_log=None))
    await runner.setup()
    listening = socket.create_server(("127.0.0.1", 0))
    try:
        await web.SockSite(runner, listening).start()
        # A file, such as /dev/null, cannot be watched.
        with suppress(PermissionError):
            loop.add_reader(sys.stdin, pasted)
        yield listening.getsockname()[1], queries
    finally:
        await runner.cleanup()
