"""The daemon as a process: its log, its event loop and its signals."""

import asyncio
import logging
import os
import resource
import signal
from collections.abc import Sequence
from contextlib import suppress

import uvloop

from poold.config.loading import load_config
from poold.config.schema import Config, Role
from poold.daemon.daemon import Daemon, Stop
from poold.daemon.topology import choose_roles


def serve(role: str, config_path: str | None, models: Sequence[str], managers: Sequence[str]) -> None:
    """Raises `StartupError`."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s", datefmt="%F %T")
    config = load_config(config_path, os.environ, models=models, managers=managers)
    _allow_many_connections()
    uvloop.run(_run(config, choose_roles(role, config)))


async def _run(config: Config, roles: frozenset[Role]) -> None:
    daemon = Daemon(config, roles, dict(os.environ))
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, daemon.stop, Stop.WITH_ENGINES)
    loop.add_signal_handler(signal.SIGINT, daemon.stop, Stop.WITH_ENGINES)
    loop.add_signal_handler(signal.SIGUSR2, daemon.stop, Stop.LEAVING_ENGINES)
    await daemon.run()


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files would be a hidden cap of about 500 streams."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20) if hard > 0 else 1 << 20, hard))
