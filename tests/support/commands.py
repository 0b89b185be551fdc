"""Runs `poold COMMAND` as an operator would."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

from click.testing import CliRunner

from poold.cli import main
from tests.support.pool import ROOT
from tests.support.waiting import until


class Outcome:
    def __init__(self, result):
        self.code, self.out, self.err = result.exit_code, result.stdout, result.stderr

    def __repr__(self):
        return f"<exit {self.code}\n{self.out}{self.err}>"

    @property
    def json(self):
        return json.loads(self.out)

    def row(self, first):
        """The words of the first line that begins with this one."""
        return next(words for line in self.out.splitlines() if (words := line.split())[:1] == [first])


def _unset():
    return {name: None for name in os.environ if name.startswith("POOLD_")}


async def poold(node, *args, code=0, env=None):
    """In this process, which saves the imports. `node` gives the config file, and may be None."""
    env = _unset() | ({"POOLD_CONFIG": str(node.config_file)} if node else {}) | (env or {})
    invoke = CliRunner().invoke
    result = await asyncio.to_thread(
        invoke, main, list(map(str, args)), env=env, catch_exceptions=False, prog_name="poold"
    )
    outcome = Outcome(result)
    assert outcome.code == code, outcome
    return outcome


class Running:
    def __init__(self, process, file):
        self.process, self._file = process, file

    @property
    def output(self):
        return self._file.read_text(errors="replace")

    async def shows(self, text):
        try:
            await until(lambda: text in self.output)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in:\n{self.output}") from None

    async def exit(self, number=None):
        if number:
            self.process.send_signal(number)
        await until(lambda: self.process.poll() is not None)
        assert "Traceback" not in self.output, self.output
        return self.process.returncode


@contextmanager
def running(node, *args, env=None):
    """In a process of its own, for a command that goes on."""
    file = node.folder / f"{args[0]}.out"
    inherited = {name: value for name, value in os.environ.items() if name not in _unset()}
    with file.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "poold", *args],
            stdout=output,
            stderr=output,
            env=inherited | {"PYTHONPATH": str(ROOT), "POOLD_CONFIG": str(node.config_file)} | (env or {}),
            # A shell starts a background job with SIGINT ignored, and that would be inherited.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield Running(process, file)
    finally:
        process.kill()
        process.wait()
