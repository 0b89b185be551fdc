"""Hands this daemon's models, splits and teams to the manager."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress

from poold.config.schema import Config, Role
from poold.domain.errors import Code, PoolError
from poold.domain.models.features import DefinitionT, features_of, missing_features, own_features
from poold.domain.wire import operations as ops
from poold.domain.wire.messages import SUBMIT_EVERY_S, Nothing, Submission
from poold.domain.wire.operations import Peer
from poold.util.tasks import restart_on_error, set_within, within
from poold.util.warn_once import WarnOnce

log = logging.getLogger(__name__)

_RETRY_S = 1


class Submitter:
    def __init__(
        self, config: Config, manager: Peer, joined: asyncio.Event | None, roles: Collection[Role] = ()
    ) -> None:
        """A worker submits only after it has `joined`.

        If its id were another host's, it would replace that host's models.
        """
        self.config = config
        self.accepted = asyncio.Event()
        self.warnings: tuple[str, ...] = ()
        self._manager = manager
        self._joined = joined
        self._roles = tuple(map(str, roles))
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
        withheld: list[str] = []

        def known(definitions: Mapping[str, DefinitionT], declared: Collection[str]) -> tuple[DefinitionT, ...]:
            lacking = {name: missing_features(each, declared) for name, each in definitions.items()}
            newer = f"needs a newer poold on the manager at {', '.join(config.cluster.managers) or 'this host'}"
            withheld.extend(f"{name!r} uses the {used}, which {newer}." for name, used in lacking.items() if used)
            return tuple(each for name, each in definitions.items() if not lacking[name])

        try:
            declared = await self._features_of_the_manager(config)
            submission = Submission(
                node_id=config.node.id,
                origin=config.origin,
                state_dir=str(config.state_dir),
                from_worker=self._joined is not None,
                roles=self._roles,
                features=own_features(),
                models=known(config.models, declared),
                splits=known(config.splits, declared),
                teams=known(config.teams, declared),
            )
            reply = await self._manager.call(ops.SUBMIT, submission)
        except PoolError as error:
            if config.has_definitions:
                self._refusals.warn(f"This host's models are not submitted yet. {error.message}")
            return False
        self._refused, self._had_definitions = (*withheld, *reply.refused), config.has_definitions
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

    async def _features_of_the_manager(self, config: Config) -> tuple[str, ...]:
        """An older manager would reject a submission for an unknown engine, and drop an unknown field in silence."""
        if (
            config.teams
            or any(map(features_of, config.models.values()))
            or any(map(features_of, config.splits.values()))
        ):
            try:
                return (await self._manager.call(ops.LIST_FEATURES, Nothing())).features
            except PoolError as error:
                if error.code is not Code.NOT_FOUND:
                    raise
        return ()
