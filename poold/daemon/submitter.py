"""Hands this daemon's models, splits and teams to the manager."""

import asyncio
import logging
from contextlib import suppress

from poold.config.schema import Config
from poold.domain.access import id_of_secret
from poold.domain.errors import PoolError
from poold.util.tasks import restart_on_error, set_within, within
from poold.util.warn_once import WarnOnce
from poold.wire import operations as ops
from poold.wire.daemons import SUBMIT_EVERY_S, Submission, SubmissionReply
from poold.wire.messages import Nothing
from poold.wire.operations import Peer
from poold.wire.protocol import PROTOCOL

log = logging.getLogger(__name__)

_RETRY_S = 1
_NEWER_THAN_MANAGER = (
    "This poold is newer than its manager. It serves on, but changes to its config's models, splits and teams wait. "
    "Upgrade the managers."
)


class Submitter:
    def __init__(self, config: Config, manager: Peer, joined: asyncio.Event | None) -> None:
        """A worker submits only after it has `joined`.

        If its id were another host's, it would replace that host's models.
        """
        self.config = config
        self.accepted = asyncio.Event()
        self.warnings: tuple[str, ...] = ()
        self._manager = manager
        self._joined = joined
        self._lock = asyncio.Lock()
        self._outstanding = asyncio.Event()
        self._refused: tuple[str, ...] = ()
        self._had_definitions = False
        self._refusals = WarnOnce(log, "The manager now accepts all that this host's config defines.")

    @restart_on_error
    async def run(self) -> None:
        if self._joined:
            await self._joined.wait()
        while True:
            if await self.submit():
                await set_within(self._outstanding, SUBMIT_EVERY_S)
            else:
                await asyncio.sleep(_RETRY_S)

    async def submit_within(self, timeout_s: float) -> tuple[str, ...]:
        """Submit now, and return the reasons why some of the config's models are not in effect."""
        with suppress(TimeoutError):
            if await within(self.submit(), timeout_s):
                return self._refused
        self._outstanding.set()
        if not (self.config.has_definitions or self._had_definitions):
            return ()
        return ("No manager has taken the file's models and splits yet. poold keeps trying; its log says why.",)

    async def submit(self) -> bool:
        if self._joined and not self._joined.is_set():
            return False
        # The lock keeps an old config from arriving after a new one.
        async with self._lock:
            return await self._submit(self.config)

    async def _submit(self, config: Config) -> bool:
        try:
            reply = await self._send(config)
        except PoolError as error:
            if config.has_definitions:
                self._refusals.warn(f"This host's models are not submitted yet. {error.message}")
            return False
        self._refused, self._had_definitions = reply.refused, config.has_definitions
        for warning in reply.warnings:
            if warning not in self.warnings:
                log.warning("%s", warning)
        self.warnings = reply.warnings
        self._outstanding.clear()
        if self._refused:
            self._refusals.warn(" ".join(self._refused))
        else:
            self._refusals.clear()
        self.accepted.set()
        return True

    async def _send(self, config: Config) -> SubmissionReply:
        if (await self._manager.call(ops.GET_PROTOCOL, Nothing())).protocol < PROTOCOL:
            # It would drop the fields that it does not know in silence. It keeps what this host submitted last.
            if config.has_definitions or self._had_definitions:
                return SubmissionReply(refused=(_NEWER_THAN_MANAGER,))
            return SubmissionReply(warnings=(_NEWER_THAN_MANAGER,))
        submission = Submission(
            node_id=config.node.id,
            origin=config.origin,
            state_dir=str(config.state_dir),
            from_worker=self._joined is not None,
            protocol=PROTOCOL,
            models=tuple(config.models.values()),
            splits=tuple(config.splits.values()),
            teams=tuple(config.teams.values()),
            keys=tuple(config.keys.values()),
            key_ids=tuple(map(id_of_secret, config.router.api_keys)),
        )
        return await self._manager.call(ops.SUBMIT, submission)
