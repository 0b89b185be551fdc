"""Forks daemons from a process that has imported poold, which saves three quarters of each start.

Only `make test-fast` asks for it. Forks share their hash seed and their import-time state, which could hide a fault.
"""

import multiprocessing
import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from poold.cli import main

POOLD = [sys.executable, "-m", "poold"]
# The interpreter, the loader and the imports read these before a fork could set them. `poold doctor` reads
# the last from /proc.
_READ_EARLY = ("PYTHON", "LD_", "SSL_", "LANG", "LC_", "TZ", "MALLOC", "POOLD_")
_USUAL = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


def start(argv, *, log, cwd, env, pass_fds, root):
    """Returns a `Popen`, or a fork that acts like one."""
    plain = _USUAL | {"PYTHONPATH": str(root), "SSL_CERT_FILE": ""}
    if os.environ.get("TEST_FORKS") and argv[:3] == POOLD and not pass_fds and _early(env) == _early(plain):
        return _Fork(_context(frozenset(plain.items())), argv, log.name, cwd, env)
    return subprocess.Popen(argv, stdout=log, stderr=log, cwd=cwd, env=env, pass_fds=pass_fds)


def _early(env):
    return {name: value for name, value in env.items() if name.startswith(_READ_EARLY)}


@cache
def _context(env):
    forkserver.set_forkserver_preload(["poold.daemon.main", __name__])
    with patch.dict(os.environ, dict(env), clear=True):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _become_daemon(argv, log, cwd, env):
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # A restart runs this command line again.
    sys.orig_argv = argv
    main(argv[3:], prog_name="poold")


class _Fork:
    def __init__(self, context, *launch):
        self._process = context.Process(target=_become_daemon, args=launch, daemon=True)
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
