"""The daemons of one process: the one that serves, and any that drain after a restart."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress

from poold.config.schema import Config
from poold.daemon.daemon import Daemon, Lineage, StopMode
from poold.daemon.handover.channel import VARIABLE, Channel, HandoverFailed, Inheritance
from poold.daemon.handover.keeper import Keeper, KeeperLink
from poold.daemon.handover.sockets import InheritedSocket
from poold.daemon.systemd import Notifier, environ_for_successor
from poold.daemon.topology import choose_roles
from poold.domain import codec
from poold.domain.errors import Code, PoolError, StartupError, invalid
from poold.util.tasks import Tasks
from poold.util.threads import in_own_thread

log = logging.getLogger(__name__)

_STOP_MODES = {
    signal.SIGTERM: StopMode.WITH_ENGINES,
    signal.SIGINT: StopMode.WITH_ENGINES,
    signal.SIGUSR2: StopMode.LEAVING_ENGINES,
}
_REAP_EVERY_S = 0.5
_FAILING_S = 1


class DaemonProcess:
    def __init__(
        self, role: str, read_config: Callable[[], Config] | None, environ: Mapping[str, str], link: KeeperLink | None
    ) -> None:
        """`link` is None in the first process."""
        self._has_handed_over = False
        self._role = role
        self._read_config = read_config
        self._environ = environ
        self._link = link
        self._keeper: Keeper | None = None
        self._daemons: list[Daemon] = []
        self._runs: list[asyncio.Task[None]] = []
        self._restarting: asyncio.Task[None] | None = None
        self._successor: subprocess.Popen[bytes] | None = None
        self._held_signals: list[signal.Signals] = []
        self._tasks = Tasks()

    async def run(self, config: Config, channel: Channel | None, sockets: tuple[InheritedSocket, ...]) -> int:
        """Return the exit code. Raises `StartupError`."""
        for number in (*_STOP_MODES, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        self._start_daemon(config, channel, sockets)
        try:
            while not self._runs[-1].done():
                await asyncio.wait([self._runs[-1]])
            self._runs[-1].result()
            if self._has_handed_over and self._keeper:
                return await self._keeper.exit_code()
            return 0
        finally:
            if not self._has_handed_over:
                self._stop_draining()
            await asyncio.wait(self._runs)
            await self._tasks.close()

    def _start_daemon(self, config: Config, channel: Channel | None, sockets: tuple[InheritedSocket, ...]) -> None:
        link = None if self._keeper else self._link
        lineage = Lineage(
            restart=self._restart,
            predecessor=channel,
            sockets=sockets,
            notify=link.notify if link else None,
            pid=link.keeper_pid if link else None,
        )
        roles = self._daemons[-1].roles if self._daemons else choose_roles(self._role, config)
        self._daemons.append(daemon := Daemon(config, roles, self._environ, self._read_config, self._role, lineage))
        self._runs.append(asyncio.create_task(daemon.run()))

    def _on_signal(self, number: signal.Signals) -> None:
        daemon = self._daemons[-1]
        if self._restarting:
            self._held_signals.append(number)
            if number in _STOP_MODES and self._successor and not daemon.has_released:
                self._successor.kill()
        elif self._has_handed_over and self._keeper:
            self._keeper.forward(number)
        elif self._has_handed_over and number in _STOP_MODES:
            self._stop_draining()
        elif number in _STOP_MODES:
            daemon.stop(_STOP_MODES[number])
        else:
            daemon.reload()

    def _stop_draining(self) -> None:
        for daemon in self._daemons:
            daemon.stop_draining()

    async def _restart(self) -> None:
        if self._restarting or self._has_handed_over:
            raise invalid("poold is restarting already.")
        self._restarting = self._tasks.spawn(self._restart_and_take_signals())
        await asyncio.shield(self._restarting)

    async def _restart_and_take_signals(self) -> None:
        daemon = self._daemons[-1]
        try:
            await self._hand_over(daemon)
        except (HandoverFailed, OSError) as error:
            message = f"The new poold could not start, so the old one serves on. {error}"
            log.error("%s", message)
            if self._successor:
                await in_own_thread(_end, self._successor)
            if daemon.has_released:
                await self._take_back(daemon)
            raise PoolError(Code.INTERNAL_ERROR, message) from None
        finally:
            self._restarting = None
            held, self._held_signals = self._held_signals, []
            for number in held:
                if self._has_handed_over and self._successor:
                    self._successor.send_signal(number)
                else:
                    self._on_signal(number)
            self._successor = None

    async def _hand_over(self, daemon: Daemon) -> None:
        if self._link is None:
            self._keeper = Keeper(Notifier(self._environ))
            self._link = self._keeper.link
        channel, theirs = Channel.pair()
        with closing(channel):
            self._successor = self._spawn(daemon.share_sockets(), theirs, self._link)
            await daemon.hand_over(channel)
        self._has_handed_over = True
        self._link.announce_present(self._successor.pid)
        self._tasks.every(_REAP_EVERY_S, _reap_children)
        if self._keeper:
            # This is the watchdog's signal. The daemon that hangs must get it, so that the log shows where.
            asyncio.get_running_loop().add_signal_handler(signal.SIGABRT, self._keeper.forward, signal.SIGABRT)
            self._tasks.spawn(self._end_with_present_daemon(self._keeper))

    def _spawn(self, sockets: tuple[InheritedSocket, ...], channel: int, link: KeeperLink) -> subprocess.Popen[bytes]:
        """Runs the same command line again, which picks up an upgrade."""
        inheritance = Inheritance(sockets=sockets, channel=channel, keeper=link.descriptor, keeper_pid=link.keeper_pid)
        given_away = [channel, *(each.descriptor for each in sockets)]
        try:
            return subprocess.Popen(
                [sys.executable, *sys.orig_argv[1:]],
                env=environ_for_successor(self._environ) | {VARIABLE: codec.to_json(inheritance).decode()},
                pass_fds=[link.descriptor, *given_away],
                # A terminal signals its whole group, and the keeper passes the signal on. Twice would mean "hurry".
                start_new_session=True,
            )
        finally:
            for descriptor in given_away:
                os.close(descriptor)

    async def _take_back(self, daemon: Daemon) -> None:
        channel, theirs = Channel.pair()
        with closing(channel), suppress(StartupError):
            # If this fails too, `run` ends with its error.
            self._start_daemon(daemon.config, other_end := Channel(theirs), daemon.share_sockets())
            self._runs[-1].add_done_callback(lambda _: other_end.close())
            await daemon.hand_over(channel)

    async def _end_with_present_daemon(self, keeper: Keeper) -> None:
        await keeper.exit_code()
        self._stop_draining()


def _end(successor: subprocess.Popen[bytes]) -> None:
    """A successor that has failed gets a moment to log why. This blocks."""
    with suppress(subprocess.TimeoutExpired):
        successor.wait(_FAILING_S)
    successor.kill()
    successor.wait()


async def _reap_children() -> None:
    """The engines and the successor are still children of this process, and nothing else here waits for them."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:  # noqa: ASYNC222 (WNOHANG does not block)
            pass
