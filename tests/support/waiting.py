"""Waiting on conditions, and ports to wait at."""

import asyncio
import inspect
import random
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil


async def until(condition, timeout=60, every=0.02):
    """Return the first true value of `condition()`, which may be a coroutine function."""
    began = time.monotonic()
    deadline = began + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
            raise AssertionError(f"still {value!r} after {timeout} s: {where}")
        # Asking a daemon fifty times a second would slow down what is being waited for.
        await asyncio.sleep(every * min(1 + 2 * (time.monotonic() - began), 25))


_claims = []


def free_ports(count):
    """A run of ports that no other test, in this process or another, will be given.

    They lie below the kernel's ephemeral range, so that no outgoing connection takes one meanwhile.
    """
    block = 4
    while True:
        first = random.SystemRandom().randrange(10_000, 32_000 - count, block)
        claims = [socket.socket(socket.AF_UNIX) for _ in range(0, count, block)]
        try:
            for index, claim in enumerate(claims):
                claim.bind(f"\0poold-test-ports-{first + index * block}")
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            for claim in claims:
                claim.close()
        else:
            _claims.extend(claims)
            while len(_claims) > 400:
                _claims.pop(0).close()
            return range(first, first + count)


def free_port():
    return free_ports(1)[0]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children_with(word, pid=None):
    """The children of a process, or of this one, that have the word in their command line."""
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            found += [child] if word in " ".join(child.cmdline()) else []
    return found
