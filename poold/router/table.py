"""The router's copy of the route table.

It follows the manager, and is saved so that the router can start without one.
"""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from attrs import evolve

from poold.domain.errors import Code, PoolError, StartupError
from poold.domain.models.wildcards import ANY, closest
from poold.store.files import StateFiles
from poold.util.tasks import ChangeSignal, restart_on_error, set_within, within
from poold.util.warn_once import WarnOnce
from poold.wire import operations as ops
from poold.wire.operations import Peer
from poold.wire.protocol import PROTOCOL
from poold.wire.routes import Policy, Revocations, Route, RouteQuery, RouteUpdate

log = logging.getLogger(__name__)

_WATCH_S = 5
_RETRY_S = 0.25
_SYNC_TIMEOUT_S = 2
_SAVE_GAP_S = 1
# Saving takes time in proportion to the pool. A copy that has missed sleeps and wakes still serves.
_SAVE_SWAPS_EVERY_S = 60


class RouteTable:
    def __init__(self) -> None:
        self.routes: dict[str, Route] = {}
        self.adapters: dict[str, str] = {}
        """The model of each LoRA adapter."""
        self.aliases: dict[str, str] = {}
        """The model of each further name."""
        self._wildcards: set[str] = set()
        self.workers: dict[str, str] = {}
        self.policy = Policy()
        self.known = False
        """Whether a table has been loaded, from the manager or from disk."""
        self.changes = ChangeSignal()
        self.listeners: list[Callable[[Collection[str]], None]] = []
        """Called with the models whose routes have changed."""
        self._reported: Collection[str] = ()

    def route_for(self, name: str) -> Route | None:
        return self.routes.get(name) or self.routes.get(self.adapters.get(name) or self.aliases.get(name, ""))

    def has(self, name: str) -> bool:
        return self.route_for(name) is not None or name in self.policy.splits

    def untagged(self, name: str) -> str:
        """The name as this table has it, which may be a wildcard.

        `NAME:latest` is `NAME`. Clients that list the models as Ollama's send it to the other APIs too.
        """
        if not (self._wildcards or name.endswith(":latest")) or self.has(name):
            return name
        bare = name.removesuffix(":latest")
        return bare if self.has(bare) else closest(self._wildcards, name) or bare

    def check_known(self) -> None:
        if not self.known:
            raise PoolError(Code.MANAGER_UNAVAILABLE, "This router has not reached a manager yet. Try again.")

    def whole(self) -> RouteUpdate:
        routes: dict[str, Route | None] = dict(self.routes)
        return RouteUpdate(epoch="", version=0, whole=True, routes=routes, workers=self.workers, policy=self.policy)

    def snapshot(self) -> "RouteTable":
        """A copy that a thread may read. It could find this table halfway through an update."""
        (copy := RouteTable()).apply(self.whole())
        return copy

    def apply(self, update: RouteUpdate) -> None:
        changed = dict.fromkeys(self.routes) | update.routes if update.whole else update.routes
        if update.workers is not None:
            self._reported = update.workers.keys()
            self.workers = update.workers if update.settled else self.workers | update.workers
        if update.policy is not None:
            self.policy = update.policy
        elif update.policy_change:
            self.policy = update.policy_change.applied_to(self.policy)
        for alias, route in changed.items():
            old = self.routes.pop(alias, None)
            for index, names in ((self.adapters, old.loras), (self.aliases, old.aliases)) if old else ():
                for name in names:
                    if index.get(name) == alias:
                        del index[name]
            if old and not update.settled:
                route = self._with_unreported(old, route)
            if route:
                self.routes[alias] = route
                self.adapters.update(dict.fromkeys(route.loras, alias))
                self.aliases.update(dict.fromkeys(route.aliases, alias))
                self._wildcards.update(name for name in route.aliases if ANY in name)
        self._wildcards = {name for name in self._wildcards if name in self.aliases}
        self.known = True
        for listener in self.listeners:
            listener(changed.keys())
        self.changes.announce()

    def _with_unreported(self, old: Route, new: Route | None) -> Route | None:
        """Keeps the targets on workers that a new manager has not heard from yet, since they still serve."""
        kept = tuple(target for target in old.targets if target.worker_id not in self._reported)
        if not kept or (new and new.refusal):
            return new
        return evolve(new, targets=new.targets + kept) if new else evolve(old, targets=kept)


class RouteFollower:
    def __init__(self, table: RouteTable, manager: Peer, files: StateFiles, path: Path) -> None:
        self.table = table
        self._manager = manager
        self._files = files
        self._path = path
        self._position = RouteQuery()
        self._is_saved = True
        self._must_save = asyncio.Event()
        self._warning = WarnOnce(log, "The router follows the manager again.")
        self._disk_warning = WarnOnce(log, "The routes are being saved again.")

    async def load(self) -> None:
        try:
            if cached := await self._files.read(self._path, RouteUpdate):
                self.table.apply(cached)
        except StartupError as error:
            log.warning("%s It is only a copy, so the routes will come from the manager.", error)

    @restart_on_error
    async def follow(self) -> None:
        while True:
            try:
                await self._fetch(_WATCH_S)
                self._warning.clear()
            except PoolError as error:
                self._warning.warn(f"{error.message} The router serves on from its last routes.")
                await asyncio.sleep(_RETRY_S)

    async def sync(self) -> None:
        """Catch up now, so that a client sees the change that it has just made."""
        with suppress(PoolError, TimeoutError):
            await within(self._fetch(0), _SYNC_TIMEOUT_S)

    @restart_on_error
    async def keep_saved(self) -> None:
        while True:
            await set_within(self._must_save, _SAVE_SWAPS_EVERY_S)
            await self.save()
            await asyncio.sleep(_SAVE_GAP_S)

    async def save(self) -> None:
        if self._is_saved:
            return
        self._is_saved = True
        self._must_save.clear()
        try:
            # The copy holds the keys, so an old one would undo a revocation.
            await self._files.write(self._path, self.table.whole(), essential=True)
        except OSError as error:
            self._is_saved = False
            self._must_save.set()
            problem = f"The routes cannot be saved in {self._path}: {error.strerror or 'the disk does not answer'}"
            self._disk_warning.warn(f"{problem}. A restart without the manager would bring back old routes and keys.")
        else:
            self._disk_warning.clear()

    async def _fetch(self, wait_s: float) -> None:
        asked = self._position
        update = await self._manager.call(ops.WATCH_ROUTES, evolve(asked, wait_s=wait_s, protocol=PROTOCOL))
        # A concurrent fetch may already have applied a later update.
        same_epoch = update.epoch == self._position.epoch
        if update.version > self._position.version if same_epoch else asked is self._position:
            if update.policy and (undone := Revocations(self.table.policy.retired).undone_in(update.policy.keys)):
                # The manager has been restored from a backup. Its next table will lack these keys.
                await self._manager.call(ops.KEEP_REVOKED, Revocations(undone))
                return
            # If applying fails halfway, the next fetch asks for the whole table.
            self._position, self._is_saved = RouteQuery(), False
            if not self._holds_only_swaps(update):
                self._must_save.set()
            self.table.apply(update)
            self._position = RouteQuery(epoch=update.epoch, version=update.version)

    def _holds_only_swaps(self, update: RouteUpdate) -> bool:
        if update.whole or update.workers is not None or update.policy or update.policy_change:
            return False
        return all(_lasting(new) == _lasting(self.table.routes.get(alias)) for alias, new in update.routes.items())


def _lasting(route: Route | None) -> object:
    """The route without what sleeps and wakes change."""
    return route and (evolve(route, targets=()), {(each.id, each.capacity, each.loras) for each in route.targets})
