"""Ends the engines of a poold that is gone."""

import asyncio
import logging
import os
from pathlib import Path

from poold.config.catalog import Catalog
from poold.config.schema import Config
from poold.daemon.state import state_lock
from poold.domain.errors import StartupError
from poold.launchers.base import CannotStop
from poold.launchers.registry import LAUNCHERS, can_adopt
from poold.launchers.sockets import remove_socket
from poold.store.files import StateFiles
from poold.worker.drivers.spawner import run_stop_command
from poold.worker.instance.logs import EngineLog
from poold.worker.instance.record_file import StoredRecord

log = logging.getLogger(__name__)


async def stop_orphans(config: Config) -> list[str]:
    """Return the models whose engines were stopped. The records stay, so that the next poold starts them again."""
    files, catalog = StateFiles(), Catalog(config, os.environ)

    async def stop(path: Path) -> str | None:
        try:
            record = await files.read(path, StoredRecord)
        except StartupError as error:
            log.warning("%s Its engine, if it has one, is left running.", error)
            return None
        if record is None or record.engine.process is None:
            return None
        alias = record.assignment.spec.alias
        if not can_adopt(record.engine.process):
            log.warning("The engine of %s is left running, since only a newer poold can stop it.", alias)
            return None
        engine_log = EngineLog(config.state_dir / "logs", alias, record.assignment.id)
        running = await LAUNCHERS[record.engine.process.launcher].adopt(record.engine.process, engine_log.path)
        await run_stop_command(record, catalog, engine_log, config.worker.stop_timeout_s, running)
        if running is None:
            return None
        running.watch(lambda: None)
        try:
            await running.terminate(config.worker.stop_timeout_s if record.engine.serving else 0)
        except CannotStop as why:
            log.warning("The engine of %s may still run, since %s.", alias, why)
            return None
        if record.engine.socket:
            remove_socket(record.engine.socket)
        return alias

    try:
        with state_lock(config):
            paths = await asyncio.to_thread(lambda: sorted((config.state_dir / "instances").glob("*.json")))
            return [alias for alias in await asyncio.gather(*map(stop, paths)) if alias]
    finally:
        await files.close()
