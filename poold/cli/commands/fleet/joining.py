"""`poold invite` and `poold join`."""

import asyncio
import os
import ssl
import tomllib
from contextlib import closing
from pathlib import Path

import aiohttp
import click
from attrs import evolve
from yarl import URL

from poold.auth.certificates import new_private_key, public_key_of
from poold.cli.client import Pool
from poold.cli.command import on_this_host, with_pool
from poold.cli.durations import seconds_in
from poold.cli.exits import Exit, Failed
from poold.cli.output.screen import Screen
from poold.config.editing import with_setting
from poold.config.loading import config_from, find_config, read_toml
from poold.config.schema import Config, Role, Standing
from poold.daemon import topology
from poold.daemon.control import running_pid
from poold.domain.errors import Code
from poold.net.client.peers import RemotePeer
from poold.net.identity import TRUSTED_NAME, expecting, write_identity
from poold.net.server.listener import bind
from poold.wire import operations as ops
from poold.wire.joining.messages import HostCertificate, InviteRequest, JoinRequest, JoinToken


@click.command()
@click.option("--expires", default="1h", show_default=True, metavar="TIME", help="How long the token lasts, as in 30m.")
@with_pool
async def invite(pool: Pool, screen: Screen, expires: str) -> None:
    """Print the command with which one more host can join.

    The first invitation gives the pool its own CA, and opens the manager's and the worker's port to hosts with its
    certificates. poold restarts for that, and its engines stay up.
    """
    if (expires_s := seconds_in(expires)) is None:
        raise Failed("--expires takes a time such as 30m or 2d.", Exit.BAD_INPUT)
    made = await pool.call(ops.INVITE, InviteRequest(expires_s=expires_s))
    if screen.as_json:
        screen.result(made)
        return
    managers = " or ".join(JoinToken.decode(made.token).managers)
    screen.note(f"Run this on the new host within {expires}. It works once, and calls the manager at {managers}.")
    # This is never wrapped, so that it can be copied.
    click.echo(f"sudo poold join {made.token}")


@click.command()
@click.argument("token")
@on_this_host
async def join(config_path: str | None, screen: Screen, token: str) -> None:
    """Join the pool that has made TOKEN with `poold invite`.

    This checks that the manager can call this host back, and writes the host's certificate and its config. A config
    file that is there keeps its settings. Start poold afterwards.
    """
    invitation = JoinToken.decode(token := token.strip())
    file = find_config(config_path, os.environ) or Path.cwd() / "poold.toml"
    tables = read_toml(file) if file.exists() else {}
    config = evolve(config_from(tables, file, os.environ, managers=invitation.managers), standing=Standing.JOINED)
    text = file.read_text("utf-8-sig") if file.exists() else ""
    given = tomllib.loads(text).get("node", {})
    # The token works only once, so whatever can fail in the file is tried before it is used.
    text = with_setting(text, "node", "state_dir", given.get("state_dir", str(config.state_dir)))
    text = with_setting(text, "node", "id", config.node.id)
    text = with_setting(text, "cluster", "managers", list(invitation.managers))
    if running_pid(config.state_dir):
        raise Failed(f"A poold is running with the state folder {config.state_dir}. Stop it first.", Exit.FAILED)
    try:
        _check_writable(file, config.state_dir)
        key = new_private_key()
        issued = await _ask(token, config, public_key_of(key), may_rename="id" not in given)
        write_identity(config.identity_file(Standing.JOINED), key + issued.chain)
        file.write_text(with_setting(text, "node", "id", issued.id), "utf-8")
    except OSError as error:
        raise Failed(f"{error.filename or file} cannot be written: {error.strerror}.", Exit.FAILED) from None
    start = f"`sudo systemctl enable --now poold`, or `poold --config {file}`"
    screen.result(
        {"id": issued.id, "config": str(file)}, f"This host has joined as {issued.id}. Start it with {start}."
    )
    if config.router.api_keys or config.router.admin_key or config.cluster.token:
        screen.warn([f"This host takes its keys from the pool. Remove api_keys, admin_key and token from {file}."])


def _check_writable(file: Path, state_dir: Path) -> None:
    state_dir.mkdir(0o700, parents=True, exist_ok=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    for path in (state_dir, file if file.exists() else file.parent):
        if not os.access(path, os.W_OK):
            raise Failed(f"{path} cannot be written. Use sudo.", Exit.DENIED)


async def _ask(token: str, config: Config, public_key: str, *, may_rename: bool) -> HostCertificate:
    def answer(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(public_key.encode())

    host, port = URL(topology.url_of(Role.WORKER, config)).host or "", config.worker.port
    request = JoinRequest(
        token=token, public_key=public_key, id=config.node.id, may_rename=may_rename, host=host, port=port
    )
    pinned = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    pinned.load_verify_locations(cadata=JoinToken.decode(token).authority)
    async with (
        await asyncio.start_server(answer, sock=bind(config, Role.WORKER)),
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=expecting(TRUSTED_NAME, lambda: pinned))) as session,
    ):
        managers = RemotePeer(session, config.cluster.managers, "manager", Code.MANAGER_UNAVAILABLE)
        return await managers.call(ops.JOIN, request)
