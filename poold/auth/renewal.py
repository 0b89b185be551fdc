"""Keeps a daemon's certificate fresh, and its list of the hosts that may call it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from poold.config.schema import Config, Standing
from poold.domain.errors import Code, PoolError, StartupError
from poold.net.identity import HostIdentity, write_identity
from poold.store.files import StateFiles
from poold.util.tasks import restart_on_error
from poold.util.warn_once import WarnOnce
from poold.wire import operations as ops
from poold.wire.joining.messages import CertificateRequest, Forgotten, Roster, RosterQuery
from poold.wire.operations import Peer

log = logging.getLogger(__name__)

_RENEW_AFTER_S = 86_400
_RETRY_S = 1
_RETRY_SLOWLY_S = 30


class Renewal:
    def __init__(
        self, config: Config, identity: HostIdentity | None, files: StateFiles, restart: Callable[[], Awaitable[object]]
    ) -> None:
        """A daemon takes up its first certificate with `restart`, since its addresses change with it."""
        self._identity = identity
        self._path = config.identity_file(config.standing or Standing.TRUSTED)
        self._roster_path = config.state_dir / "hosts.json"
        self._roster = Roster()
        self._files = files
        self._restart = restart
        self._warning = WarnOnce(log, "This host's certificate and its list of hosts are up to date again.")

    async def load(self) -> None:
        """With the saved roster, hosts can call each other while no manager runs."""
        if self._identity and (saved := await self._files.read_or_set_aside(self._roster_path, Roster)):
            self._roster, self._identity.hosts = saved, saved.hosts

    @restart_on_error
    async def run(self, manager: Peer) -> None:
        while True:
            try:
                roster = await manager.call(ops.WATCH_HOSTS, RosterQuery(self._roster.version))
            except PoolError as error:
                # The other loops report an outage. An older manager lacks the route.
                await asyncio.sleep(_RETRY_S if error.code is Code.MANAGER_UNAVAILABLE else _RETRY_SLOWLY_S)
                continue
            try:
                await self._follow(roster, manager)
                self._warning.clear()
            except (PoolError, StartupError, OSError) as error:
                self._warning.warn(f"This host's certificate or its list of hosts cannot be renewed: {error}")
                await asyncio.sleep(_RETRY_S)

    async def _follow(self, roster: Roster, manager: Peer) -> None:
        if undone := {at: seal for at, seal in self._roster.forgotten.items() if at in roster.hosts}:
            # The manager has been restored from a backup. Its next roster will lack these hosts.
            await manager.call(ops.KEEP_FORGOTTEN, Forgotten(undone))
            return
        before, self._roster = self._roster, roster
        if not roster.authority:
            return
        if self._identity:
            self._identity.hosts = roster.hosts
        if roster != before:
            await self._files.write(self._roster_path, roster, essential=True)
        if keys := await asyncio.to_thread(_keys_if_due, self._path, roster.authority):
            private_key, public_key = keys
            issued = await manager.call(ops.CERTIFY, CertificateRequest(public_key=public_key))
            await asyncio.to_thread(write_identity, self._path, private_key + issued.chain)
            if self._identity:
                await asyncio.to_thread(self._identity.load)
        if self._identity is None:
            log.info("The pool invites hosts, so poold restarts to use mutual TLS. The engines stay up.")
            await self._restart()


def _keys_if_due(path: Path, authority: str) -> tuple[str, str] | None:
    held = path.read_text() if path.exists() else ""
    if authority in held and abs(time.time() - path.stat().st_mtime) < _RENEW_AFTER_S:
        return None
    from poold.auth import certificates

    key = certificates.private_key_in(held) if held else certificates.new_private_key()
    return key, certificates.public_key_of(key)
