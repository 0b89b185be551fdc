"""`poold backup` and `poold restore`."""

import os
import time
from pathlib import Path

import click
import msgspec

from poold.cli.client import Pool
from poold.cli.command import on_this_host, with_pool
from poold.cli.exits import Exit, Failed
from poold.cli.output.screen import Screen
from poold.config.loading import load_config
from poold.config.schema import Config
from poold.daemon.state import STORE_FILE, open_etcd, state_lock
from poold.store.backup_file import ENTRIES, BackupReader, writing_backup
from poold.store.copy import replace_etcd, replace_sqlite
from poold.util.units import plural
from poold.wire import operations as ops
from poold.wire.fleet import BackupQuery

_file_argument = click.argument("file", type=click.Path(dir_okay=False, readable=False, path_type=Path))


@click.command()
@_file_argument
@with_pool
async def backup(pool: Pool, screen: Screen, file: Path) -> None:
    """Write all that the manager keeps into one file, while the pool runs. It holds secrets and batches' prompts."""
    query: BackupQuery | None = BackupQuery()
    with writing_backup(file) as writer:
        while query:
            part = await pool.call(ops.BACK_UP, query)
            if part.name:
                writer.append(part.store_id, part.name, part.data)
            query = part.next
    screen.result({"file": str(file)}, f"The backup is in {file}. Keep it secret, and keep the config file too.")


@click.command()
@_file_argument
@on_this_host
async def restore(config_path: str | None, screen: Screen, file: Path) -> None:
    """Make a backup the store of this host's manager, in SQLite or etcd as the config says.

    Stop all managers first. What the store holds now is kept as a backup in the state folder.
    """
    config, source = load_config(config_path, os.environ), BackupReader(file)
    _check_owner(config)
    aside = config.state_dir / f"before-restore-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}"
    kept: list[Path] = []

    def keep(store_id: str, entries: dict[str, bytes]) -> None:
        kept.append(aside.with_suffix(".zip"))
        with writing_backup(kept[0]) as writer:
            writer.append(store_id, ENTRIES, msgspec.json.encode({at: each.decode() for at, each in entries.items()}))

    with state_lock(config):
        try:
            source.unpack_files(config.batch_dir(source.store_id))
            if config.manager.etcd:
                await replace_etcd(open_etcd(config), source.store_id, source.entries, keep)
            elif await replace_sqlite(config.state_dir / STORE_FILE, source.store_id, source.entries, aside):
                kept.append(aside)
        except OSError as error:
            raise Failed(f"{error.filename or config.state_dir} cannot be written: {error.strerror}.") from None
    said = f"Restored {plural(len(source.entries), 'entry', 'entries')}."
    said += "".join(f" The earlier store is in {each}." for each in kept)
    screen.result({"entries": len(source.entries), "kept": list(map(str, kept))}, f"{said} Start poold now.")


def _check_owner(config: Config) -> None:
    """Under sudo, the files would become root's, and the service could not open them."""
    if config.state_dir.exists() and config.state_dir.stat().st_uid != os.geteuid():
        owner = config.state_dir.owner()
        raise Failed(f"{config.state_dir} belongs to {owner}. Run this with `sudo -u {owner}`.", Exit.DENIED)
