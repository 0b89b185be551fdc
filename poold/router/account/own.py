"""The routes under /v1 that tell callers about themselves."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from attrs import evolve

from poold.auth.keyring import Keyring
from poold.config.schema import RouterConfig
from poold.domain import codec
from poold.domain.access import KeyView, UsageRow
from poold.domain.errors import PoolError
from poold.domain.quotas import first_counted_day, today
from poold.net.server.api import Api, json_reply
from poold.router.allowances.leases import Leases
from poold.router.api.cards import card_of
from poold.router.stages.authorize import names_for
from poold.router.table import RouteTable
from poold.wire import operations as ops
from poold.wire.access.people import ClientSettings
from poold.wire.access.roles import CALLER, Identity, Permission
from poold.wire.access.spending import OwnUsage
from poold.wire.access.usage import UsagePageQuery
from poold.wire.messages import Nothing
from poold.wire.operations import Peer


class OwnRoutes:
    def __init__(
        self, config: Callable[[], RouterConfig], keyring: Keyring, table: RouteTable, leases: Leases, manager: Peer
    ) -> None:
        self._config = config
        self._keyring = keyring
        self._table = table
        self._leases = leases
        self._manager = manager
        self._reading_usage = asyncio.Lock()

    def add_to(self, api: Api) -> None:
        (own := ops.Service()).on(ops.GET_ME, _me)
        api.mount([ops.GET_ME], own, "/v1")
        api.mount(ops.OWN_KEYS, self._manager, "/v1")
        api.add("GET", "/v1" + ops.OWN_SETTINGS.path, self._settings, Permission.USE, routine=True)

    async def usage(self, request: web.Request) -> web.Response:
        """A session sees the usage of all that person's keys."""
        key, rows = self._keyring.identify(request), None
        asked = codec.read_strictly(dict(request.query), ops.OWN_USAGE.request)
        # Before keys had ids, a revoked key may have had the same name.
        made = time.strftime("%F", time.gmtime(key.created_at if isinstance(key, KeyView) else 0))
        query = UsagePageQuery(since=max(asked.since or first_counted_day(today()), made), until=asked.until)
        query = evolve(query, key_id=key.person) if key.is_session else evolve(query, key=key.name, key_id=key.id)
        # Any key may ask, so the manager reads for one at a time.
        async with self._reading_usage:
            with suppress(PoolError):
                rows = await self._rows(query)
        return json_reply(OwnUsage(key=key.name, team=key.team, budgets=self._leases.states(key), usage=rows))

    async def _rows(self, query: UsagePageQuery) -> tuple[UsageRow, ...]:
        pages = [await self._manager.call(ops.USAGE_PAGE, query)]
        while cursor := pages[-1].next:
            pages.append(await self._manager.call(ops.USAGE_PAGE, evolve(query, cursor=cursor)))
        return tuple(row for page in pages for row in page.usage)

    async def _settings(self, request: web.Request) -> web.Response:
        # A daemon that is never asked saves the memory of the YAML and TOML writers.
        from poold.router.account.client_settings import ModelCard, settings_for

        asked, config = codec.read_strictly(dict(request.query), ops.OWN_SETTINGS.request), self._config()
        names = names_for(self._table, self._keyring.identify(request))
        cards = [codec.read(card_of(name, self._table), ModelCard) for name in names]
        url = (config.public_url or str(request.url.origin())).rstrip("/")
        made = settings_for(asked.client, asked.model, cards, url, math.ceil(config.queue_timeout_s), needs_key=True)
        return json_reply(ClientSettings(settings=made.settings, notes=(made.where, *made.warnings)))


async def _me(_: Nothing) -> Identity:
    caller = CALLER.get()
    return Identity(name=caller.name, role=caller.role, team=caller.team)
