"""Reads the config again, as a transaction: all that can fail comes before the first change."""

import asyncio
import logging
import ssl
from collections.abc import Callable, Collection

from attrs import frozen

from poold.config.changes import changes_between
from poold.config.schema import Config, Role
from poold.daemon import topology
from poold.daemon.submitter import Submitter
from poold.daemon.systemd import Notifier
from poold.domain.errors import Code, PoolError, StartupError, invalid
from poold.net.tls import server_tls
from poold.util.tasks import Tasks, within
from poold.wire.messages import ReloadReply

log = logging.getLogger(__name__)

_READ_TIMEOUT_S = 10
_SUBMIT_TIMEOUT_S = 5


@frozen(kw_only=True)
class ReloadContext:
    """The parts of a daemon that a reload works with."""

    config: Config
    """The config with which the daemon started."""
    roles: Collection[Role]
    read_config: Callable[[], Config]
    """This blocks, and raises `StartupError`."""
    adopt: Callable[[Config, ssl.SSLContext | None], None]
    """Hands a config and its certificate to every part at once. It cannot fail."""
    submitter: Submitter
    notifier: Notifier
    tasks: Tasks


class Reloader:
    def __init__(self, running: ReloadContext) -> None:
        self._running = running
        self._config = running.config
        self._lock = asyncio.Lock()

    async def reload(self) -> ReloadReply:
        return await self._running.tasks.run_shielded(self._reload_and_notify())

    async def _reload_and_notify(self) -> ReloadReply:
        notifier = self._running.notifier
        async with self._lock:
            notifier.reloading()
            try:
                reply = await self._reload()
            except PoolError as error:
                log.error("The config was not reloaded. %s", error.message)
                notifier.ready(f"The last reload failed. {error.message}")
                raise
            log.log(logging.WARNING if reply.needs_restart else logging.INFO, "%s", reply.message)
            notifier.ready(reply.message)
            return reply

    async def _reload(self) -> ReloadReply:
        running = self._running
        try:
            new = await within(asyncio.to_thread(running.read_config), _READ_TIMEOUT_S)
            changes = changes_between(self._config, new)
            topology.check_closed(changes.config, running.roles)
            tls = await asyncio.to_thread(server_tls, changes.config)
        except StartupError as error:
            raise invalid(f"{error} Nothing was changed.") from None
        except TimeoutError:
            message = f"{self._config.origin} could not be read within {_READ_TIMEOUT_S} s. Nothing was changed."
            raise PoolError(Code.REQUEST_TIMEOUT, message) from None
        self._config = changes.config
        running.adopt(changes.config, tls)

        needs_restart = changes.needs_restart
        if new.token != running.config.token and "cluster.token" not in needs_restart:
            needs_restart += ("cluster.token (it follows router.admin_key)",)
        sentences = [
            f"Reloaded {new.origin}.",
            f"Changed: {', '.join(changes.applied)}." if changes.applied else "",
            f"These need a restart: {', '.join(needs_restart)}." if needs_restart else "",
        ]
        return ReloadReply(
            message=" ".join(filter(None, sentences)),
            node_id=running.config.node.id,
            file=new.origin,
            applied=changes.applied,
            needs_restart=needs_restart,
            refused=await running.submitter.submit_within(_SUBMIT_TIMEOUT_S),
            warnings=running.submitter.warnings,
        )
