"""Hands this daemon's models and splits to the manager."""

import asyncio
import logging
from contextlib import suppress

from poold.config.schema import Config
from poold.domain import operations as ops
from poold.domain.errors import PoolError
from poold.domain.messages import SUBMIT_EVERY_S, Submission
from poold.domain.operations import Peer
from poold.domain.tasks import Complaint, set_within, within

log = logging.getLogger(__name__)

_RETRY_S = 1


class Submitter:
    def __init__(self, config: Config, manager: Peer, joined: asyncio.Event | None) -> None:
        """A worker submits only once it has `joined`: with another host's id, it would replace that host's models."""
        self.config = config
        self.accepted = asyncio.Event()
        self._manager = manager
        self._joined = joined
        self._turn = asyncio.Lock()
        self._outstanding = asyncio.Event()
        self._objections: tuple[str, ...] = ()
        self._had_some = False
        self._refusals = Complaint(log, "The manager now accepts all that this host's config defines.")

    async def run(self) -> None:
        if self._joined:
            await self._joined.wait()
        while True:
            if await self.submit():
                await set_within(self._outstanding, SUBMIT_EVERY_S)
            else:
                await asyncio.sleep(_RETRY_S)

    async def submit_within(self, timeout_s: float) -> tuple[str, ...]:
        """Return what keeps some of the config's models from holding."""
        with suppress(TimeoutError):
            if await within(self.submit(), timeout_s):
                return self._objections
        self._outstanding.set()
        if not (self.config.models or self.config.splits or self._had_some):
            return ()
        return ("No manager has taken the file's models and splits yet. poold keeps trying; its log says why.",)

    async def submit(self) -> bool:
        if self._joined and not self._joined.is_set():
            return False
        # In turn, so that an old config cannot overtake a new one.
        async with self._turn:
            return await self._submit(self.config)

    async def _submit(self, config: Config) -> bool:
        submission = Submission(
            node_id=config.node.id,
            origin=config.origin,
            state_dir=str(config.state_dir),
            from_worker=self._joined is not None,
            models=tuple(config.models.values()),
            splits=tuple(config.splits.values()),
        )
        try:
            reply = await self._manager.call(ops.SUBMIT, submission)
        except PoolError as error:
            if config.models or config.splits:
                self._refusals.make(f"This host's models are not submitted yet. {error.message}")
            return False
        self._objections, self._had_some = reply.refused, bool(config.models or config.splits)
        self._outstanding.clear()
        if reply.refused:
            self._refusals.make(" ".join(reply.refused))
        else:
            self._refusals.withdraw()
        self.accepted.set()
        return True
