"""The receiving side: asks other hosts for their offers, and takes the files of one."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from poold.domain.errors import PoolError
from poold.domain.models.weights import OfferedFile, WeightsOffer, WeightsWish
from poold.net.client.peers import Network
from poold.net.client.upstream import CONNECT_TIMEOUT_S
from poold.util.threads import in_own_thread, start_thread
from poold.util.units import gib
from poold.weights.copying.landing import Landing, PartialFile, check_room
from poold.weights.source import Progress
from poold.wire import operations as ops
from poold.worker.copies.offers import FILE_ROUTE
from poold.worker.copies.pace import PIECE_BYTES, CopyPace

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=60)
# The first damage may lie in what had arrived before, from any host.
_MOST_DAMAGED = 2
_LOCK_POLL_S = 0.2


class Holder(NamedTuple):
    id: str
    url: str
    offer: WeightsOffer


class CopyBroke(Exception):
    def __init__(self, message: str, arrived: int) -> None:
        super().__init__(message)
        self.arrived = arrived


class CopyDamaged(Exception):
    """A file did not match its hash."""


class WeightsReceiver:
    def __init__(self, network: Network, pace: CopyPace) -> None:
        self._network = network
        self._pace = pace
        self._damaged: Counter[tuple[str, OfferedFile]] = Counter()

    async def holders(self, peers: Mapping[str, str], wish: WeightsWish) -> list[Holder]:
        """In random order, which spreads the load."""

        async def ask(name: str, url: str) -> Holder | None:
            # A host that is down, or too old to know the call, has nothing to offer.
            with suppress(PoolError):
                offer = await self._network.worker(url).call(ops.OFFER_WEIGHTS, wish)
                is_sound = all(self._damaged[name, each] < _MOST_DAMAGED for each in offer.files)
                return Holder(name, url, offer) if (offer.files or offer.is_coming) and is_sound else None
            return None

        found = list(filter(None, await asyncio.gather(*(ask(*each) for each in peers.items()))))
        return random.sample(found, len(found))

    def check(self, holder: Holder, hashes: Mapping[str, str]) -> None:
        """Holds an offer against the Hub's list of its commit, which is empty if the Hub cannot be asked."""
        for file in holder.offer.files if hashes else ():
            if hashes.get(file.name) not in ("", file.digest):
                self._damaged[holder.id, file] = _MOST_DAMAGED
                raise CopyDamaged(f"{file.name} on {holder.id} is not the file that Hugging Face has in that commit.")

    async def take(self, holder: Holder, files: list[OfferedFile], landing: Landing, progress: Progress) -> None:
        """An `OSError` is a fault of this host's disk."""
        total = sum(each.size for each in holder.offer.files)
        done, shown = total - sum(each.size for each in files), -1

        def show(arrived: int) -> None:
            nonlocal shown
            if (percent := (done + arrived) * 100 // max(total, 1)) != shown:
                progress(f"copying from {holder.id}: {(shown := percent)}% of {gib(total)}")

        await in_own_thread(check_room, landing, files)
        await in_own_thread(landing.begin)
        for file in files:
            partial = await _opened(landing, file)
            try:
                if not partial.has_landed:
                    await self._fill(partial, holder, file, show)
            except (aiohttp.ClientError, asyncio.IncompleteReadError, TimeoutError) as error:
                cause = f"status {error.status}" if isinstance(error, aiohttp.ClientResponseError) else "no more data"
                raise CopyBroke(f"The copy from {holder.id} broke off ({cause}).", done + partial.size) from None
            finally:
                await in_own_thread(partial.close)
            done += file.size
        await in_own_thread(landing.finish)

    async def _fill(self, partial: PartialFile, holder: Holder, file: OfferedFile, show: Callable[[int], None]) -> None:
        show(partial.size)
        if partial.size < file.size:
            await self._download(partial, holder.url, file, show)
        if not await in_own_thread(partial.land):
            self._damaged[holder.id, file] += 1
            raise CopyDamaged(f"{file.name} from {holder.id} does not match its hash, and was discarded.")

    async def _download(self, partial: PartialFile, url: str, file: OfferedFile, show: Callable[[int], None]) -> None:
        left, writing = file.size - partial.size, start_thread(lambda: None)
        async with self._network.session.get(
            self._network.secured(url) + FILE_ROUTE.format(digest=file.digest),
            params={"offset": partial.size},
            timeout=_TIMEOUT,
            read_bufsize=PIECE_BYTES,
            allow_redirects=False,
            raise_for_status=True,
        ) as reply:
            try:
                while left:
                    # One piece is hashed and written while the next arrives.
                    piece = await reply.content.readexactly(min(left, PIECE_BYTES))
                    await asyncio.wrap_future(writing)
                    show(partial.size)
                    left, writing = left - len(piece), start_thread(partial.append, piece)
                    await self._pace.take(len(piece))
            finally:
                await asyncio.wrap_future(writing)


async def _opened(landing: Landing, file: OfferedFile) -> PartialFile:
    while True:
        with suppress(BlockingIOError):
            return await in_own_thread(PartialFile, landing, file)
        await asyncio.sleep(_LOCK_POLL_S)
