"""The standby's own program. It does an engine's imports once, and then forks a process for each start.

The engine's Python runs this file, so it imports nothing of poold's:

    python fork_server.py CONTROL_DESCRIPTOR PRELOAD_SCRIPT MODULE

The preload script knows the engine. It defines `load(module)`, `after_fork()`, and `APPLIED_AFTER_FORK`, which names
the variables whose values `after_fork` puts into effect. `load` raises if forking would not be safe.
"""

import fcntl
import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CHECK_FILES_EVERY_S = 60


def main() -> None:
    descriptor, script, module = sys.argv[1:]
    # As with `python -m`, the working directory comes first, and not this file's folder.
    sys.path[0] = os.getcwd()  # noqa: PTH109
    control = socket.socket(fileno=int(descriptor))
    control.set_inheritable(False)
    environ, search_path = dict(os.environ), list(sys.path)
    try:
        with _exiting_with_peer(control), _recording_reads() as reads:
            hooks = runpy.run_path(script)
            hooks["load"](module)
        if threading.active_count() > 1:
            raise RuntimeError("an import has started a thread, which a fork would lose")
    except Exception as error:
        traceback.print_exc()
        _send(control, ending=f"{type(error).__name__}: {error}"[:300])
        os._exit(1)
    set_by_imports = {name: value for name, value in os.environ.items() if environ.get(name) != value}
    files = _imported_files(search_path)
    # Otherwise each engine's garbage collector would write to every shared page, and so copy it.
    gc.freeze()
    _send(control, reads=sorted(reads), applied=list(hooks["APPLIED_AFTER_FORK"]))

    request = _become_engine(*_fork_on_request(control, files))
    os.environ.clear()
    os.environ.update(request["env"] | set_by_imports)
    sys.argv[1:] = request["args"]
    hooks["after_fork"]()
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _fork_on_request(control: socket.socket, files: dict[str, object]) -> tuple[socket.socket, int]:
    """Returns only in a forked child, with that child's channel to poold and its log."""
    signal.signal(signal.SIGCHLD, lambda *_: _report_exits(control))
    control.settimeout(_CHECK_FILES_EVERY_S)
    while True:
        try:
            message, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        except TimeoutError:
            message, descriptors = b"check", []
        except ConnectionError:
            os._exit(0)
        if not message:
            os._exit(0)
        if any(_version_of(path) != version for path, version in files.items()):
            _send(control, ending="the installed packages have changed")
            os._exit(0)
        if descriptors and os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            control.close()
            return socket.socket(fileno=descriptors[0]), descriptors[1]
        for each in descriptors:
            os.close(each)


def _become_engine(channel: socket.socket, log: int) -> dict[str, Any]:
    """Only the child reads its environment, so that no later fork has a copy in its memory."""
    os.setsid()
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.close(log)
    with suppress(OSError, ValueError), channel, channel.makefile("rb") as lines:
        request: dict[str, Any] = json.loads(lines.readline())
        channel.sendall(b"%d\n" % os.getpid())
        # This line comes once the pid is on disk.
        if lines.readline():
            return request
    os._exit(0)


def _report_exits(control: socket.socket) -> None:
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            _send(control, exited=child[0], code=os.waitstatus_to_exitcode(child[1]))


def _send(control: socket.socket, **message: object) -> None:
    with suppress(OSError):
        control.sendall(json.dumps(message).encode() + b"\n")


@contextmanager
def _exiting_with_peer(control: socket.socket) -> Iterator[None]:
    """poold sends nothing during the imports, so SIGIO means that it has gone. That signal ends this process."""
    flags = fcntl.fcntl(control, fcntl.F_GETFL)
    fcntl.fcntl(control, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(control, fcntl.F_SETFL, flags | os.O_ASYNC)
    try:
        yield
    finally:
        fcntl.fcntl(control, fcntl.F_SETFL, flags)


@contextmanager
def _recording_reads() -> Iterator[set[str]]:
    """Collects the names of the environment variables that Python code looks up."""
    reads: set[str] = set()
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def record(self: object, name: str | bytes) -> object:
        reads.add(os.fsdecode(name))
        return look_up(self, name)

    kind.__getitem__ = record
    try:
        yield reads
    finally:
        kind.__getitem__ = look_up


def _imported_files(search_path: list[str]) -> dict[str, object]:
    """Each with its version. The folders of packages are included, since they change when a plugin is installed."""
    # PyTorch adds a temporary folder to the path, and the first engine that exits removes that folder.
    added = tuple(folder + os.sep for folder in sys.path if folder not in search_path)
    paths = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    paths += [folder for folder in search_path if folder.endswith("-packages")]
    return {path: _version_of(path) for path in paths if isinstance(path, str) and not path.startswith(added)}


def _version_of(path: str) -> object:
    try:
        found = os.stat(path)  # noqa: PTH116 (thousands of calls before each fork)
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


if __name__ == "__main__":
    main()
