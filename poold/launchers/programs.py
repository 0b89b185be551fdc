"""Runs a short-lived program, such as a container runtime's client or a model's stop command."""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from poold.util.errors import is_shortage

_LINES_KEPT = 20


class ProgramResult(NamedTuple):
    ok: bool
    lines: Sequence[str]
    """The end of its output, or why it did not run."""

    @property
    def last_line(self) -> str:
        return self.lines[-1].rstrip(".") if self.lines else "it printed nothing"


async def run_program(
    argv: Sequence[str], env: Mapping[str, str] | None, timeout_s: float, on_line: Callable[[str], None] | None = None
) -> ProgramResult:
    """With `on_line`, the timeout is for a silence, and not for the whole run."""
    try:
        child = await asyncio.create_subprocess_exec(
            *argv,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=env,
            start_new_session=True,
            limit=1 << 24,
        )
    except OSError as error:
        if is_shortage(error):
            raise
        return ProgramResult(False, [f"{argv[0]} cannot be run: {error.strerror}"])
    assert child.stdout
    lines: deque[str] = deque(maxlen=_LINES_KEPT)
    try:
        async with asyncio.timeout(timeout_s) as timeout:
            async for data in child.stdout:
                if line := data.decode(errors="replace").strip()[:500]:
                    lines.append(line)
                    if on_line:
                        timeout.reschedule(asyncio.get_running_loop().time() + timeout_s)
                        on_line(line)
            return ProgramResult(await child.wait() == 0, lines)
    except TimeoutError:
        return ProgramResult(False, [*lines, f"{argv[0]} did not finish within {timeout_s:g} s"])
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
