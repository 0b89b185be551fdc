"""The sending side: says which files of a model this host has, and sends them."""

import asyncio
import io
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from poold.domain.errors import Code, PoolError, invalid
from poold.domain.models.spec import is_absolute
from poold.domain.models.weights import WeightsOffer, WeightsReferences, WeightsWish
from poold.util.tasks import Tasks
from poold.util.threads import in_own_thread, start_thread
from poold.weights.copying.holdings import HeldFiles, at_path, in_cache
from poold.worker.copies.pace import PIECE_BYTES, CopyPace

FILE_ROUTE = "/weights/files/{digest}"
_OFFER_LASTS_S = 600
_HASHING_WAIT_S = 3


class WeightsOffers:
    """A file is asked for by its hash, and is known only after an offer. So no caller ever names a file to be read."""

    def __init__(
        self,
        caches: Callable[[], list[Path]],
        references: Callable[[], Awaitable[WeightsReferences]],
        pace: CopyPace,
        tasks: Tasks,
    ) -> None:
        self._caches = caches
        self._references = references
        self._pace = pace
        self._tasks = tasks
        self._offered: dict[str, tuple[Path, float]] = {}
        self._hashing: dict[str, asyncio.Task[HeldFiles | None]] = {}

    async def offer(self, wish: WeightsWish) -> WeightsOffer:
        if is_absolute(wish.source):
            if wish.source not in (await self._references()).shared:
                return WeightsOffer()
            if not (hashing := self._hashing.get(wish.source)):
                hashing = self._hashing[wish.source] = self._tasks.spawn(in_own_thread(at_path, wish.source))
            if not (await asyncio.wait([hashing], timeout=_HASHING_WAIT_S))[0]:
                return WeightsOffer(is_coming=True)
            self._hashing.pop(wish.source, None)
            holding = hashing.result()
        elif holding := await in_own_thread(in_cache, self._caches(), wish):
            names = {wish.repository, f"{wish.repository}@{holding.offer.commit}"}
            holding = None if names.isdisjoint((await self._references()).shared) else holding
        if not holding:
            return WeightsOffer()
        now = time.monotonic()
        self._offered = {digest: each for digest, each in self._offered.items() if each[1] > now}
        self._offered |= {
            each.digest: (holding.folder / each.name, now + _OFFER_LASTS_S) for each in holding.offer.files
        }
        return holding.offer

    async def send(self, request: web.Request) -> web.StreamResponse:
        path, until = self._offered.get(request.match_info["digest"], (None, 0))
        if not (offset := request.query.get("offset", "0")).isdecimal() or len(offset) > 18:
            raise invalid("offset must be a number of bytes.", "offset")
        file = None
        with suppress(OSError):
            file = await in_own_thread(io.FileIO, path) if path and until > time.monotonic() else None
        if file is None:
            raise PoolError(Code.NOT_FOUND, "This host has not offered that file, or no longer has it.")
        response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        try:
            # The receiver knows the size, and so notices a file that ends early.
            with suppress(OSError):
                file.seek(int(offset))
                await response.prepare(request)
                while piece := await in_own_thread(file.read, PIECE_BYTES):
                    await self._pace.take(len(piece))
                    await response.write(piece)
        finally:
            start_thread(file.close)
        return response
