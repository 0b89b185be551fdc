"""What Linux says about processes. Every function here reads /proc, so call it off the event loop."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path

from attrs import frozen

_PROC = Path("/proc")
_SHARED_MEMORY = Path("/dev/shm")
_LISTENING = "0A"
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Any other error, such as a lack of descriptors, says nothing about the process.
_GONE = (FileNotFoundError, ProcessLookupError, PermissionError)


@frozen
class Stat:
    pid: int
    session: int
    started: int
    resident_bytes: int
    gone: bool
    """The process is a zombie, and holds no memory."""


def boot_id() -> str:
    return (_PROC / "sys/kernel/random/boot_id").read_text().strip()


def stat(pid: int) -> Stat | None:
    try:
        fields = (_PROC / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()
        gone = fields[0] in b"ZX" and int(fields[17]) <= 1
        return Stat(pid, int(fields[3]), int(fields[19]), int(fields[21]) * _PAGE_BYTES, gone)
    except (*_GONE, IndexError):
        return None


def pids() -> Iterator[int]:
    return (int(name) for name in os.listdir(_PROC) if name.isdigit())  # noqa: PTH208


def in_sessions(sessions: Collection[int]) -> list[Stat]:
    return [found for pid in pids() if session_of(pid) in sessions and (found := stat(pid)) and not found.gone]


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def open_files(pid: int) -> set[str]:
    targets = set()
    with suppress(*_GONE):
        for descriptor in (_PROC / f"{pid}/fd").iterdir():
            with suppress(OSError):
                targets.add(str(descriptor.readlink()))
    return targets


def shared_memory_files(pid: int) -> set[str]:
    """The files in /dev/shm that the process maps.

    They are matched by inode, since a semaphore is renamed after it is mapped.
    """
    try:
        lines = (_PROC / f"{pid}/maps").read_text(errors="replace").splitlines()
        mapped = {tuple(line.split()[3:5]) for line in lines if f" {_SHARED_MEMORY}/" in line}
        if not mapped:
            return set()
        # A process may have a /dev/shm of its own, whose inodes have the same numbers.
        number = _SHARED_MEMORY.stat().st_dev
        device = f"{os.major(number):02x}:{os.minor(number):02x}"
        with os.scandir(_SHARED_MEMORY) as entries:
            return {entry.path for entry in entries if (device, str(entry.inode())) in mapped}
    except OSError:
        return set()


def private_bytes(pid: int) -> int:
    try:
        _, resident, shared, *_ = (_PROC / f"{pid}/statm").read_text().split()
    except (OSError, ValueError):
        return 0
    return (int(resident) - int(shared)) * _PAGE_BYTES


def listeners(port: int) -> set[str]:
    """The sockets that would take a connection to 127.0.0.1:`port`, named as `open_files` names them."""
    reachable = {"0100007F", "0" * 8, "0" * 32, "0000000000000000FFFF00000100007F"}
    found = set()
    for table in ("net/tcp", "net/tcp6"):
        with suppress(*_GONE), (_PROC / table).open() as lines:
            # Listeners come first, and a busy host has very many connections after them.
            for fields in takewhile(lambda fields: fields[3] == _LISTENING, map(str.split, islice(lines, 1, None))):
                address, _, local_port = fields[1].partition(":")
                if int(local_port, 16) == port and address in reachable:
                    found.add(f"socket:[{fields[9]}]")
    return found


def handles_signal(pid: int, number: int) -> bool:
    """Whether the process catches the signal, or blocks it in order to wait for it."""
    with suppress(*_GONE):
        masks = re.findall(r"^Sig(?:Cgt|Blk):\s*(\w+)", (_PROC / f"{pid}/status").read_text(errors="replace"), re.M)
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return True
