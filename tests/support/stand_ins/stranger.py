"""Another user of the host, who tries the engines that a test has started."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.programs import missing

DENIED = "permission denied"
# Python's own files may be private, so the imports come first.
_BECOME_NOBODY = """
import contextlib, encodings.idna, json, os, socket, sys
os.setgroups([]); os.setgid(65534); os.setuid(65534)
"""
_CALL = """
place, routes = json.loads(sys.argv[1])
UPGRADE = "Connection: Upgrade|Upgrade: websocket|Sec-WebSocket-Version: 13|Sec-WebSocket-Key: " + "A" * 22 + "==|"
def status_of(route):
    method, path = route.split()
    head = f"GET {path} HTTP/1.1|{UPGRADE}" if method == "WEBSOCKET" else f"{route} HTTP/1.1|Content-Length: 0|"
    with socket.socket(socket.AF_UNIX if isinstance(place, str) else socket.AF_INET) as client:
        try:
            client.connect(place if isinstance(place, str) else ("127.0.0.1", place))
        except PermissionError:
            return "permission denied"
        client.sendall(f"{head}Host: localhost||".replace("|", "\\r\\n").encode())
        return int(client.recv(100).split()[1])
print(json.dumps({route: status_of(route) for route in routes}))
"""
_READ = """
for top in sys.argv[1:]:
    is_process = top.startswith("/proc/")
    for folder, _, names in [(top, [], ["cmdline", "environ"])] if is_process else os.walk(top):
        for name in names:
            with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb") as file:
                print(file.read())
"""


def _run(script, *args):
    if os.geteuid():
        missing("root", "only root can act as another user")
    return subprocess.check_output([sys.executable, "-I", "-c", _BECOME_NOBODY + script, *map(str, args)], text=True)


async def as_stranger(node, alias, routes):
    """The status for each route, such as "POST /sleep" or "WEBSOCKET /v1/realtime"."""
    [record] = [each for each in node.records() if each["assignment"]["spec"]["alias"] == alias]
    return json.loads(await asyncio.to_thread(_run, _CALL, json.dumps([record["socket"] or record["port"], routes])))


def readable_by_stranger(*folders):
    return _run(_READ, *folders)


@contextmanager
def visible_folder():
    """Unlike pytest's folders, this one does not itself keep others out."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
