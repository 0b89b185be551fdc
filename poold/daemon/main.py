"""The daemon as a process: its log, its event loop and its signals."""

import asyncio
import faulthandler
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import uvloop

from poold.config.loading import find_config, load_config
from poold.config.schema import Config
from poold.daemon.daemon import Daemon, StopMode
from poold.daemon.restart import InheritedSocket, exec_new_daemon
from poold.daemon.topology import choose_roles
from poold.telemetry import logs


def serve(role: str, config_path: str | None, models: Sequence[str], managers: Sequence[str]) -> None:
    """Raises `StartupError`."""
    # systemd's watchdog sends SIGABRT, and the log then shows where poold hung.
    faulthandler.enable()
    # The file is chosen once, so that a reload cannot fall back on another, or on none.
    file = find_config(config_path, os.environ)
    read_config = partial(load_config, str(file) if file else None, dict(os.environ), models=models, managers=managers)
    with logs.logging_to(sys.stderr):
        config = read_config()
        logs.set_style(config.log)
        _raise_open_file_limit()
        _tune_garbage_collector()
        kept = uvloop.run(_run(config, role, read_config if file else None))
    if kept:
        exec_new_daemon(kept, os.environ)


async def _run(config: Config, role: str, read_config: Callable[[], Config] | None) -> tuple[InheritedSocket, ...]:
    daemon = Daemon(config, choose_roles(role, config), dict(os.environ), read_config, role)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, daemon.stop, StopMode.WITH_ENGINES)
    loop.add_signal_handler(signal.SIGINT, daemon.stop, StopMode.WITH_ENGINES)
    loop.add_signal_handler(signal.SIGUSR2, daemon.stop, StopMode.LEAVING_ENGINES)
    loop.add_signal_handler(signal.SIGHUP, daemon.reload)
    await daemon.run()
    return daemon.kept


def _tune_garbage_collector() -> None:
    """By default, the collector scans the requests in flight again and again, and sometimes every module too."""
    gc.freeze()
    gc.set_threshold(10_000)


def _raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 files would be a hidden cap of about 500 streams."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20) if hard > 0 else 1 << 20, hard))
