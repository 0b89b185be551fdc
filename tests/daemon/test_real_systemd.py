"""The installed units under a real systemd, which boots in a container with this host's /usr and no network."""

import asyncio
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.pool import ROOT
from tests.support.programs import missing, program
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

CONFIG = "/etc/poold/poold.toml"
WATCHDOG_FED_AT = "systemctl show --value --property=WatchdogTimestampMonotonic poold"
ASK = """curl --silent --fail --max-time 100 127.0.0.1:8000/v1/completions -d '{"model": "m", "prompt": "Hi"}'"""


class Container:
    def __init__(self, init):
        self._init = init

    async def attempt(self, script):
        command = ["nsenter", f"--target={self._init.pid}", "--all", "sh", "-ec", script]
        env = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}
        return await asyncio.to_thread(subprocess.run, command, env=env, capture_output=True, text=True)

    async def run(self, script):
        ran = await self.attempt(script)
        assert ran.returncode == 0, ran.stderr + (await self.attempt("journalctl --unit='poold*' --lines=60")).stdout
        return ran.stdout.strip()

    def engines(self):
        found = set()
        for process in self._init.children(recursive=True):
            with suppress(psutil.Error):
                found |= {process.pid} if "fake_server" in " ".join(process.cmdline()) else set()
        return found

    async def has_been_restarted(self):
        return await self.run("systemctl show --value --property=NRestarts poold") != "0"

    async def stopped(self):
        states = (await self.attempt("systemctl is-active poold poold.socket poold-engines")).stdout.split()
        return set(states) <= {"inactive", "failed"}


@pytest.fixture
async def container(tmp_path):
    nspawn = program("systemd-nspawn", "install the package systemd-container")
    for name in ("nsenter", "make", "curl"):
        program(name, f"install {name}")
    if os.geteuid():
        missing("The right to boot a container", "run the tests as root")
    (built := tmp_path / "poold").write_text(f'#!/bin/sh\nPYTHONPATH={ROOT} exec {sys.executable} -m poold "$@"\n')
    shared = {str(ROOT / "poold"), sys.prefix, sys.base_prefix} - {"/usr", "/usr/local"}
    command = [
        *(nspawn, "--directory=/", "--volatile=yes", "--overlay=/usr/local::/usr/local", "--private-network"),
        *("--register=no", "--console=read-only", f"--machine=poold-test-{os.getpid()}"),
        *([] if Path("/run/systemd/system").exists() else ["--keep-unit"]),
        *(f"--bind-ro={each}" for each in sorted(shared)),
        *(f"--bind-ro={built}:/srv/poold", f"--bind-ro={ROOT}:/srv/checkout"),
        *("--tmpfs=/var/tmp:mode=1777", "--link-journal=no", "--boot"),
        # None of this host's services and timers, and no wait for a network that will not come.
        *("systemd.unit=sysinit.target", "systemd.firstboot=off", "systemd.mask=systemd-networkd-wait-online.service"),
    ]
    with (log := tmp_path / "console.log").open("wb") as output:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

    async def booted():
        assert process.poll() is None, log.read_text()
        for init in process.children():
            if (await Container(init).attempt("systemctl is-active sysinit.target")).stdout == "active\n":
                return Container(init)
        return None

    try:
        yield await until(booted, every=0.2)
    finally:
        # All that is in the container ends with its first process.
        for init in process.children():
            init.send_signal(signal.SIGKILL)
        await asyncio.to_thread(process.wait)


async def test_engines_outlive_restarts_and_crashes_but_not_a_stop(container):
    run = container.run
    # The service's user must reach this Python, which may lie under /root.
    await run("chmod o+x /root; make -C /srv/checkout install --old-file=/srv/poold BINARY=/srv/poold")
    await run(f"printf '[models.m]\\nfake = true\\n' >>{CONFIG}; cp {CONFIG} /tmp/good; systemctl enable --now poold")
    await run(ASK)
    engines = container.engines()
    assert engines and await run("systemctl show --value --property=WatchdogTimestamp poold")
    temporary = psutil.Process(min(engines)).environ()["TMPDIR"]
    assert await run(f"stat --format=%U {temporary}") == "poold"

    load = asyncio.create_task(run(f"until [ -e /tmp/enough ]; do {ASK}; done"))
    await run("systemctl restart poold; poold restart; systemctl reload poold; touch /tmp/enough")
    await load

    # The watchdog must be fed by the successor, through the process that systemd knows.
    main_pid = await run("systemctl show --value --property=MainPID poold")
    await run("poold restart")
    fed_at = await run(WATCHDOG_FED_AT)
    lasting = asyncio.create_task(run(ASK.replace('"Hi"', '"Hi", "fake": {"first_token_ms": 8000}')))
    await run("poold restart; systemctl reload poold")
    await lasting
    assert await run("systemctl show --value --property=MainPID poold") == main_pid

    async def is_fed():
        return await run(WATCHDOG_FED_AT) != fed_at

    await until(is_fed, every=0.2)
    assert not await container.has_been_restarted()

    await run("kill -KILL $(systemctl show --value --property=MainPID poold)")
    await until(container.has_been_restarted, every=0.2)
    await run(ASK)
    assert container.engines() == engines

    await run(f"echo '[broken' >>{CONFIG}")
    for command in ("reload", "restart"):
        assert (await container.attempt(f"systemctl {command} poold")).returncode
    await run(f"cat /tmp/good >{CONFIG}; {ASK}")
    assert container.engines() == engines

    await run("systemctl stop poold")
    await until(container.stopped, every=0.2)
    assert not container.engines() and (await container.attempt(ASK)).returncode

    # Here no poold is left to stop the engines.
    await run(f"systemctl start poold; {ASK}; echo '[broken' >>{CONFIG}")
    assert (await container.attempt("systemctl restart poold")).returncode and container.engines()
    await run("systemctl stop poold")
    await until(container.stopped, every=0.2)
    assert not container.engines()
