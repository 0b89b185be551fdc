"""Posts the events that need a person to a URL."""

import asyncio
import html
import logging
import secrets
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp

from poold.config.telemetry import WebhookConfig
from poold.domain import codec
from poold.domain.events import PoolEvent
from poold.telemetry.metrics import Family, Labels, counter
from poold.util.tasks import restart_on_error
from poold.util.warn_once import WarnOnce

log = logging.getLogger(__name__)

_MAX_WAITING = 1000
_TIMEOUT_S = 10
_PAUSES_S = (0.5, 2, 10, 30, 60)
"""The pause before each retry."""


class Webhook:
    """Posts events one at a time and in order. The URL often contains a secret, so it is never logged."""

    def __init__(self, config: Callable[[], WebhookConfig]) -> None:
        self._config = config
        self._waiting: asyncio.Queue[PoolEvent] = asyncio.Queue(_MAX_WAITING)
        self._outcomes = Counter(delivered=0, lost=0)
        self._warning = WarnOnce(log, "The webhook takes events again.")

    def offer(self, event: PoolEvent) -> None:
        config = self._config()
        if config.url and event.kind in config.events:
            if self._waiting.full():
                self._outcomes["lost"] += 1
            else:
                self._waiting.put_nowait(event)

    @restart_on_error
    async def run(self) -> None:
        while True:
            delivered = await self._deliver(await self._waiting.get())
            self._outcomes["delivered" if delivered else "lost"] += 1

    def families(self) -> Iterator[Family]:
        outcomes: dict[Labels, float] = {(outcome,): count for outcome, count in self._outcomes.items()}
        yield counter("poold_webhook_events_total", "Events meant for the webhook.", ("outcome",), outcomes)

    async def _deliver(self, event: PoolEvent) -> bool:
        # Chat services show `text`, and would take <!channel> in an engine's error for a command.
        text = html.escape(f"poold: {event.message}", quote=False)
        body = {"id": secrets.token_hex(8), "text": text, **codec.write(event)}
        for pause_s in (0, *_PAUSES_S):
            await asyncio.sleep(pause_s)
            try:
                status = await self._post(body)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                self._warning.warn(f"The webhook cannot be reached ({type(error).__name__}). Check webhook.url.")
                continue
            if status is None:
                return False
            if status < 300:
                self._warning.clear()
                return True
            self._warning.warn(f"The webhook answers {status}. Check url and headers under [webhook].")
            if status < 500 and status not in (408, 429):
                return False
        return False

    async def _post(self, body: dict[str, Any]) -> int | None:
        """None if a reload has removed the URL."""
        config = self._config()
        if config.url is None:
            return None
        # A session of its own, since the daemon's carries the cluster token.
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(_TIMEOUT_S), trust_env=True) as session,
            session.post(config.url, json=body, headers=config.headers, allow_redirects=False) as reply,
        ):
            return reply.status
