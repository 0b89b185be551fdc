"""The router's copy of the route table. It follows the manager, and outlives it on disk."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from attrs import evolve

from poold.domain import operations as ops
from poold.domain.errors import PoolError, StartupError
from poold.domain.operations import Peer
from poold.domain.routes import Policy, Route, RouteQuery, RouteUpdate
from poold.domain.tasks import Changes, Complaint, within
from poold.store.files import StateFiles

log = logging.getLogger(__name__)

_WATCH_S = 5
_RETRY_S = 0.25
_SYNC_TIMEOUT_S = 2
_SAVE_GAP_S = 1


class RouteTable:
    def __init__(self, manager: Peer, files: StateFiles, path: Path) -> None:
        self.routes: dict[str, Route] = {}
        self.adapters: dict[str, str] = {}
        """The model of each LoRA adapter."""
        self.workers: dict[str, str] = {}
        self.policy = Policy()
        self.known = False
        """Whether there has been any table, from the manager or the disk."""
        self.changes = Changes()
        self.listeners: list[Callable[[Collection[str]], None]] = []
        """Called with the models whose routes have changed."""
        self._manager = manager
        self._files = files
        self._path = path
        self._position = RouteQuery()
        self._reported: Collection[str] = ()
        self._unsaved = asyncio.Event()
        self._complaint = Complaint(log, "The router follows the manager again.")

    def route_for(self, name: str) -> Route | None:
        return self.routes.get(name) or self.routes.get(self.adapters.get(name, ""))

    async def load(self) -> None:
        try:
            if cached := await self._files.read(self._path, RouteUpdate):
                self._apply(cached)
        except StartupError as error:
            log.warning("%s It is only a copy, so the routes will come from the manager.", error)

    async def follow(self) -> None:
        while True:
            try:
                await self._fetch(_WATCH_S)
                self._complaint.withdraw()
            except PoolError as error:
                self._complaint.make(f"{error.message} The router serves on from its last routes.")
                await asyncio.sleep(_RETRY_S)

    async def sync(self) -> None:
        """Catch up now, so that a client sees the change that it has just made."""
        with suppress(PoolError, TimeoutError):
            await within(self._fetch(0), _SYNC_TIMEOUT_S)

    async def keep_saved(self) -> None:
        while True:
            await self._unsaved.wait()
            await self.save()
            await asyncio.sleep(_SAVE_GAP_S)

    async def save(self) -> None:
        if self._unsaved.is_set():
            self._unsaved.clear()
            routes: dict[str, Route | None] = dict(self.routes)
            copy = RouteUpdate(epoch="", version=0, whole=True, routes=routes, workers=self.workers, policy=self.policy)
            with suppress(OSError):
                await self._files.write(self._path, copy)

    async def _fetch(self, wait_s: float) -> None:
        asked = self._position
        update = await self._manager.call(ops.WATCH_ROUTES, evolve(asked, wait_s=wait_s))
        # Another fetch may have overtaken this one.
        same_epoch = update.epoch == self._position.epoch
        if update.version > self._position.version if same_epoch else asked is self._position:
            self._position = RouteQuery(epoch=update.epoch, version=update.version)
            self._apply(update)
            self._unsaved.set()

    def _apply(self, update: RouteUpdate) -> None:
        changed = dict.fromkeys(self.routes) | update.routes if update.whole else update.routes
        if update.workers is not None:
            self._reported = update.workers.keys()
            self.workers = update.workers if update.settled else self.workers | update.workers
        if update.policy is not None:
            self.policy = update.policy
        for alias, route in changed.items():
            old = self.routes.pop(alias, None)
            for adapter in old.loras if old else ():
                if self.adapters.get(adapter) == alias:
                    del self.adapters[adapter]
            if old and not update.settled:
                route = self._with_unreported(old, route)
            if route:
                self.routes[alias] = route
                self.adapters.update(dict.fromkeys(route.loras, alias))
        self.known = True
        for listener in self.listeners:
            listener(changed.keys())
        self.changes.announce()

    def _with_unreported(self, old: Route, new: Route | None) -> Route | None:
        """A new manager knows nothing yet of some workers, whose instances serve on all the same."""
        kept = tuple(target for target in old.targets if target.worker_id not in self._reported)
        if not kept or (new and new.refusal):
            return new
        return evolve(new, targets=new.targets + kept) if new else evolve(old, targets=kept)
