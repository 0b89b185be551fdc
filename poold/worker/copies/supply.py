"""Decides where a model's weights come from: this host's disk, another host, or the Hub when it is this host's turn."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from attrs import define, evolve, field

from poold.config.catalog import Catalog
from poold.domain.errors import PoolError
from poold.domain.failures import EngineFailure, Retry
from poold.domain.models.spec import is_absolute, is_hub_id
from poold.domain.models.weights import WeightsWish
from poold.models.spec import ModelSpec
from poold.util.tasks import Tasks
from poold.util.threads import in_own_thread
from poold.weights.copying.holdings import is_in_cache, paths_at
from poold.weights.copying.landing import CacheLanding, Landing, PathLanding, missing_in
from poold.weights.files import hub_listing
from poold.weights.layout import repository_folder
from poold.weights.partials import remove_abandoned
from poold.weights.source import ModelSource, OutOfReach, Progress, Unobtainable
from poold.weights.store import WeightsStore
from poold.wire import operations as ops
from poold.wire.fleet import DOWNLOAD_TURN_S, DownloadClaim, DownloadTurn
from poold.wire.operations import Peer
from poold.worker.copies.receiver import CopyBroke, CopyDamaged, Holder, WeightsReceiver

log = logging.getLogger(__name__)

_POLL_S = 0.5
_OFFER_POLL_S = 3
# How long a broken copy waits for its holder, as through a restart, before the Hub is tried.
_PATIENCE_S = 30
_FAILURE_COUNTS_S = 600


@define
class _Search:
    """One attempt to get one repository or path."""

    source: ModelSource
    wish: WeightsWish
    progress: Progress
    peers: Mapping[str, str] = field(factory=dict)
    hashes: dict[str, Mapping[str, str]] = field(factory=dict)
    """What the Hub lists, by commit."""
    trouble: str = ""
    """Why the last copy failed."""
    is_for_a_spare: bool = False

    @property
    def is_pinned(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.wish.revision or ""))

    def note(self, failure: Exception) -> None:
        if str(failure) != self.trouble:
            log.warning("%s: %s", self.wish.source, failure)
        self.trouble = str(failure)


@define(kw_only=True, slots=False)
class WeightsSupply:
    _node: str
    _store: WeightsStore
    _catalog: Catalog
    _manager: Peer
    _receiver: WeightsReceiver
    _tasks: Tasks

    def __attrs_post_init__(self) -> None:
        self._failed_at: dict[str, float] = {}

    @property
    def unobtainable(self) -> tuple[str, ...]:
        """The models that this host has lately failed to get, for a reason of its own."""
        return tuple(name for name, at in self._failed_at.items() if time.monotonic() - at < _FAILURE_COUNTS_S)

    @asynccontextmanager
    async def arriving(self, spec: ModelSpec, progress: Progress) -> AsyncIterator[None]:
        """Copies what other hosts have. Inside, the caller reads the files, and downloads those that are missing."""
        searches = _searches(spec.files, progress)
        try:
            for each in searches[1:]:
                if not (is_absolute(each.wish.source) or await self._is_here(each)):
                    await self._ask_manager(each)
                    await self._copy(each)
            if spec.is_from_hub:
                async with self._from_hosts_or_hub(searches[0]), self._store.room_for(spec):
                    yield
            else:
                yield
        except Unobtainable:
            self._failed_at[spec.source] = time.monotonic()
            raise
        self._failed_at.pop(spec.source, None)

    @asynccontextmanager
    async def for_a_spare(self, spec: ModelSpec, progress: Progress) -> AsyncIterator[None]:
        """Like `arriving`, but nothing is left to download. Nobody has asked for a spare."""
        for search in (each for each in _searches(spec.files, progress) if not is_absolute(each.wish.source)):
            search.is_for_a_spare = True
            await self._pin(search)
            if not await self._is_here(search):
                await self._ask_manager(search)
                if not await self._copy(search):
                    why = search.trouble or "No other host offers it."
                    raise Unobtainable(f"{search.wish.source!r} is not downloaded for a spare. {why}", Retry.NEVER)
        yield

    async def pull(self, spec: ModelSpec, progress: Progress) -> None:
        for search in _searches(spec.files, progress):
            if is_absolute(search.wish.source) and not await self._is_here(search):
                await self._ask_manager(search)
                if not await self._copy(search):
                    raise EngineFailure(f"No other host has a whole {search.wish.source}. {search.trouble}".strip())
        async with self.arriving(spec, progress):
            if spec.is_from_hub:
                await self._catalog.engine_for(spec).download(spec, progress)

    async def until_offered(self, spec: ModelSpec) -> None:
        """For a model that this host has failed to get: wait until it is here, or another host has it."""
        while spec.source in self._failed_at:
            self._failed_at[spec.source] = time.monotonic()
            await asyncio.sleep(_OFFER_POLL_S)
            await self._ask_manager(search := _searches(spec.files, lambda _: None)[0])
            if await self._is_available(search):
                return

    @asynccontextmanager
    async def _from_hosts_or_hub(self, search: _Search) -> AsyncIterator[None]:
        if (search.is_pinned and await self._is_here(search)) or not (await self._ask_manager(search)).peers:
            yield
            return
        await self._pin(search)
        while not (await self._is_here(search) or await self._copy(search)):
            async with self._turn(search):
                # The host whose turn it was has the weights now, unless it has failed.
                if not search.trouble and await self._is_available(search):
                    continue
                try:
                    yield
                except OutOfReach as failure:
                    retry = Retry.WHEN_FILES_APPEAR if failure.retry is Retry.NEVER else failure.retry
                    why = search.trouble or "No other host offers it."
                    raise OutOfReach(f"{failure.message} {why}", retry) from None
            if search.trouble:
                await in_own_thread(remove_abandoned, repository_folder(self._cache_of(search), search.wish.repository))
            return
        yield

    async def _pin(self, search: _Search) -> None:
        """To the commit that a download would take. A host that cannot ask the Hub takes any of the branch."""
        if not search.is_pinned:
            with suppress(EngineFailure):
                newest = await self._store.newest_commit(search.source.spec)
                search.wish = evolve(search.wish, revision=newest or search.wish.revision)

    @asynccontextmanager
    async def _turn(self, search: _Search) -> AsyncIterator[None]:
        """Held by one host at a time for each model. Without a manager, every host downloads for itself."""
        claim = DownloadClaim(worker_id=self._node, source=search.wish.source, token=secrets.token_hex(8))

        async def renew() -> None:
            while True:
                await asyncio.sleep(DOWNLOAD_TURN_S / 5)
                await self._ask_manager(search, claim)

        while other := (await self._ask_manager(search, claim)).taken_by:
            search.progress(f"waiting for {other} to download it")
            await asyncio.sleep(_POLL_S)
        renewing = self._tasks.spawn(renew())
        try:
            yield
        finally:
            renewing.cancel()
            self._tasks.spawn(self._ask_manager(search, evolve(claim, is_done=True)))

    async def _ask_manager(self, search: _Search, claim: DownloadClaim | None = None) -> DownloadTurn:
        with suppress(PoolError):
            turn = await self._manager.call(ops.CLAIM_DOWNLOAD, claim or DownloadClaim(worker_id=self._node))
            search.peers = turn.peers
            return turn
        return DownloadTurn()

    async def _copy(self, search: _Search) -> bool:
        """False once no host is left to copy from."""
        give_up_at, furthest = 0.0, -1
        while True:
            for holder in await self._receiver.holders(search.peers, search.wish):
                if holder.offer.is_coming:
                    give_up_at = time.monotonic() + _PATIENCE_S
                    search.progress(f"waiting for {holder.id} to hash it")
                    continue
                try:
                    await self._take(search, holder)
                    return True
                except CopyDamaged as error:
                    search.note(error)
                    # This is worth another try at once, but no wait for the host's return.
                    give_up_at, furthest = 0, -1
                    break
                except CopyBroke as error:
                    search.note(error)
                    search.progress(f"waiting to resume the copy from {holder.id}")
                    if error.arrived > furthest:
                        give_up_at, furthest = time.monotonic() + _PATIENCE_S, error.arrived
            else:
                if time.monotonic() > give_up_at:
                    return False
                await asyncio.sleep(_POLL_S * 2)
                await self._ask_manager(search)

    async def _take(self, search: _Search, holder: Holder) -> None:
        wish, offer = search.wish, holder.offer
        if offer.commit:
            self._receiver.check(holder, await self._hashes_on_hub(search, offer.commit))
        landing: Landing = (
            PathLanding(wish, offer) if is_absolute(wish.source) else CacheLanding(self._cache_of(search), wish, offer)
        )
        try:
            files = await in_own_thread(missing_in, landing, offer)
            size = sum(each.size for each in files)
            if search.is_for_a_spare and size > await self._store.room_for_spares(self._cache_of(search)):
                why = "That needs a fifth of the disk to stay free, and a host without weights_limit_gib."
                raise Unobtainable(f"{wish.source!r} is not copied for a spare. {why}", Retry.NEVER)
            async with self._store.room_for(search.source.spec, size):
                await self._receiver.take(holder, files, landing, search.progress)
        except OSError as error:
            message = f"{wish.source!r} cannot be copied to {error.filename or 'the disk'}: {error.strerror}."
            raise Unobtainable(message, Retry.NEVER) from None
        log.info("Copied %s from %s.", wish.source, holder.id)

    async def _hashes_on_hub(self, search: _Search, commit: str) -> Mapping[str, str]:
        """A host that cannot ask the Hub has to believe the hashes that the holder has had from there."""
        if commit not in search.hashes:
            search.hashes[commit] = {}
            with suppress(EngineFailure):
                listing = await hub_listing(evolve(search.source, revision=commit), self._catalog.environ)
                search.hashes[commit] = listing.hashes
        return search.hashes[commit]

    async def _is_available(self, search: _Search) -> bool:
        return await self._is_here(search) or bool(await self._receiver.holders(search.peers, search.wish))

    async def _is_here(self, search: _Search) -> bool:
        if is_absolute(search.wish.source):
            return bool(await in_own_thread(paths_at, search.wish.source))
        return await in_own_thread(is_in_cache, self._cache_of(search), search.wish)

    def _cache_of(self, search: _Search) -> Path:
        return search.source.cache(self._catalog.environ)


def _searches(source: ModelSource, progress: Progress) -> list[_Search]:
    """For the model, and then for its adapters and its draft model."""
    if not source.exists:
        return []
    names = (name for name in source.names[1:] if is_absolute(name) or is_hub_id(name))
    further = (evolve(source, draft=name).of_draft() for name in names)
    return [
        _Search(each, WeightsWish(source=each.spec.source, revision=each.revision, gguf=each.gguf), progress)
        for each in (source, *further)
    ]
