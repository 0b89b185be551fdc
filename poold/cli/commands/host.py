"""The commands about this host's own daemon: `check`, `reload`, `restart`, `stop-engines` and `store`."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import click
from attrs import evolve

from poold.cli.client import PoolAddress, connect, connection_config
from poold.cli.command import on_this_host, with_target
from poold.cli.exits import Exit, Failed
from poold.cli.output.screen import Screen, text
from poold.config.loading import find_config, load_config
from poold.config.schema import Config, NodeConfig
from poold.daemon import topology
from poold.daemon.control import control_address, control_session
from poold.daemon.orphans import stop_orphans
from poold.daemon.state import STORE_FILE, open_etcd, state_lock
from poold.domain.checks import did_you_mean
from poold.domain.errors import Code, StartupError
from poold.net.client.peers import RemotePeer
from poold.store.copy import copy_to_etcd
from poold.store.sqlite.store import SqliteStore
from poold.util.units import plural
from poold.wire import operations as ops
from poold.wire.messages import Done, Nothing

role_option = click.option("--role", default="all", show_default=True, help="The roles that poold runs here.")
state_option = click.option(
    "--state-dir", type=click.Path(file_okay=False), metavar="DIR", help="Default: the config's node.state_dir."
)


@click.command()
@click.argument("file", required=False, type=click.Path())
@role_option
@on_this_host
async def check(config_path: str | None, screen: Screen, file: str | None, role: str) -> None:
    """Validate a config file as a start would, without starting anything. Exits 2 if it is bad."""
    path = find_config(file or config_path, os.environ)
    if path is None:
        raise StartupError("There is no ./poold.toml or /etc/poold/poold.toml. Name the file: poold check FILE")
    config = load_config(str(path), os.environ)
    roles = topology.check_startable(role, config)
    value = {
        "file": config.origin,
        "roles": sorted(roles),
        "models": list(config.models),
        "splits": list(config.splits),
    }
    holds = f"{plural(len(config.models), 'model')} and {plural(len(config.splits), 'split')}"
    screen.result(value, f"{config.origin} is valid. It has {holds}, and runs {', '.join(sorted(roles))} here.")
    screen.warn(_unknown_names(config))


def _unknown_names(config: Config) -> Iterator[str]:
    known = {name for spec in config.models.values() for name in spec.names}
    named = [(f"fallback of {alias!r}", spec.fallbacks) for alias, spec in config.models.items()]
    named += [(f"target of {name!r}", tuple(split.targets)) for name, split in config.splits.items()]
    for what, name in ((what, name) for what, names in named for name in names if name not in known):
        hint = did_you_mean(name, known) or " Another file or the API must define it."
        yield f"{name!r}, a {what}, is no model of this file.{hint}"


@click.command()
@state_option
@with_target
async def reload(target: PoolAddress, screen: Screen, state_dir: str | None) -> None:
    """Make the running poold read its config again, and say what changed.

    A bad file changes nothing, and exits 2. Models that are the same keep their engines. Keys that need a restart
    are named. It reaches this host's poold through its state folder or, with --url, the one of that router.
    """
    if target.url and not state_dir:
        async with connect(target) as pool:
            reply = await pool.call(ops.RELOAD, Nothing())
    else:
        reply = await call_local_daemon(state_folder(state_dir, target.config_path), ops.RELOAD, Nothing())
    lines = [text(f"{reply.node_id} has reloaded {reply.file}."), *(text(f"  changed: {key}") for key in reply.applied)]
    lines += [text(f"  needs a restart: {key}", "yellow") for key in reply.needs_restart]
    lines += [text("`poold restart` does that, and loses no request.", "dim")] if reply.needs_restart else []
    screen.result(reply, *lines, *([] if reply.applied or reply.needs_restart else ["  Nothing differs."]))
    screen.warn(reply.warnings)
    if reply.refused:
        raise Failed("\n".join(reply.refused), Exit.NOT_YET)


@click.command()
@state_option
@on_this_host
async def restart(config_path: str | None, screen: Screen, state_dir: str | None) -> None:
    """Restart this host's poold, to take up an upgrade or keys that a reload cannot change.

    The new poold takes new requests at once, those in flight run to their end, and the engines stay up. If it cannot
    start, the old one serves on. To restart a model's engines, see `poold models restart`.
    """
    folder = state_folder(state_dir, config_path)
    with screen.progress() as report:
        report("starting")
        await call_local_daemon(folder, ops.RESTART_DAEMON, Nothing())
    screen.done(Done(message="poold has restarted."))


def state_folder(given: str | None, config_path: str | None) -> Path:
    try:
        return Path(given) if given else connection_config(config_path).state_dir
    except StartupError as error:
        raise StartupError(f"{error} Nothing was changed.") from None


async def call_local_daemon(
    state_dir: Path, operation: ops.Operation[ops.RequestT, ops.ReplyT], request: ops.RequestT
) -> ops.ReplyT:
    with ExitStack() as stack:
        try:
            address = stack.enter_context(control_address(state_dir))
            _, probe = await asyncio.open_unix_connection(address)
            probe.close()
        except PermissionError:
            raise Failed(f"{state_dir} belongs to another user. Use sudo.", Exit.DENIED) from None
        except OSError:
            advice = "If one runs with another, give its --config or its --state-dir"
            raise Failed(
                f"No poold is running with the state folder {state_dir}. {advice}.", Exit.UNREACHABLE
            ) from None
        async with control_session(address) as session:
            daemon = RemotePeer(session, ["http://localhost"], "daemon", Code.MANAGER_UNAVAILABLE)
            return await daemon.call(operation, request)


@click.command("stop-engines")
@state_option
@on_this_host
async def stop_engines(config_path: str | None, screen: Screen, state_dir: str | None) -> None:
    """Stop the engines that a poold left behind, after a crash, SIGKILL or SIGUSR2.

    It refuses while a poold is running. The next poold starts the same models again.
    """
    try:
        config = connection_config(config_path)
    except StartupError as error:
        # systemd runs this command on a stop, which must work even with a broken config file.
        if not (state_dir := state_dir or os.environ.get("STATE_DIRECTORY")):
            raise StartupError(f"{error} To do without the file, give --state-dir.") from None
        config = Config()
    if state_dir:
        config = evolve(config, node=NodeConfig(state_dir=state_dir))
    stopped = await stop_orphans(config) if await asyncio.to_thread(config.state_dir.exists) else []
    none = f"No engine of {config.state_dir} is running."
    screen.result({"stopped": stopped}, f"Stopped the engines of {', '.join(stopped)}." if stopped else none)


@click.group()
def store() -> None:
    """Move the manager's stored state."""


@store.command("copy-to-etcd")
@on_this_host
async def copy(config_path: str | None, screen: Screen) -> None:
    """Copy this host's SQLite store into etcd, to go from one manager to several.

    Stop this poold with SIGUSR2, so that its engines stay up. Add etcd under [manager] in its config, run this, and
    start poold again. The SQLite file is kept.
    """
    config = load_config(config_path, os.environ)
    if not config.manager.etcd:
        raise StartupError(f'{config.origin}: manager.etcd is empty. Set it first, as in etcd = ["10.0.0.5:2379"].')
    with state_lock(config):
        count = await copy_to_etcd(SqliteStore(config.state_dir / STORE_FILE), open_etcd(config))
    screen.result({"entries": count}, f"Copied {plural(count, 'entry', 'entries')} into etcd. Start poold again.")
