"""The daemon as a process: its log, its limits and its event loop."""

import faulthandler
import gc
import os
import resource
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import uvloop

from poold.config.loading import find_config, load_config
from poold.daemon.handover.channel import VARIABLE, Channel, Inheritance
from poold.daemon.handover.keeper import KeeperLink
from poold.daemon.process import DaemonProcess
from poold.domain import codec
from poold.domain.errors import StartupError
from poold.telemetry import logs

_STARTUP_EXIT_CODE = 2


def serve(role: str, config_path: str | None, models: Sequence[str], managers: Sequence[str]) -> None:
    """Raises `StartupError`."""
    # systemd's watchdog sends SIGABRT, and the log then shows where poold hung.
    faulthandler.enable()
    given = os.environ.pop(VARIABLE, None)
    inheritance = codec.from_json(given.encode(), Inheritance) if given else None
    channel = link = None
    if inheritance:
        channel, link = Channel(inheritance.channel), KeeperLink(inheritance.keeper, inheritance.keeper_pid)
        link.die_with_keeper()
    code = 1
    try:
        # The file is chosen once, so that a reload cannot fall back on another, or on none.
        file = find_config(config_path, os.environ)
        environ = dict(os.environ)
        read_config = partial(load_config, str(file) if file else None, environ, models=models, managers=managers)
        with logs.logging_to(sys.stderr):
            config = read_config()
            logs.set_style(config.log)
            _raise_open_file_limit()
            _tune_garbage_collector()
            process = DaemonProcess(role, read_config if file else None, environ, link)
            code = uvloop.run(process.run(config, channel, inheritance.sockets if inheritance else ()))
    except StartupError as error:
        code = _STARTUP_EXIT_CODE
        if channel:
            channel.send(str(error))
        raise
    finally:
        if link:
            link.announce_exit(code)
    if code:
        sys.exit(code)


def _tune_garbage_collector() -> None:
    """By default, the collector scans the requests in flight again and again, and sometimes every module too."""
    gc.freeze()
    gc.set_threshold(10_000)


def _raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 files leaves room for only about 370 requests."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20) if hard > 0 else 1 << 20, hard))
