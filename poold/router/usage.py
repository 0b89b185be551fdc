"""Counts requests and tokens, and hands the counts to the manager exactly once."""

import asyncio
import re
import secrets
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path

from attrs import frozen

from poold.domain.access import BATCHES_REMEMBERED, UsageBatch, UsageRow
from poold.domain.errors import PoolError
from poold.domain.wire import operations as ops
from poold.domain.wire.operations import Peer
from poold.store.files import StateFiles

# The store writes about this many changes atomically, so a batch and its id are stored together.
_ROWS_IN_A_BATCH = 90
_SECONDS_A_DAY = 86_400
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?(\d+)')
# Anthropic's input_tokens leaves these out.
_CACHED_TOKENS = re.compile(rb'"cache_(?:read|creation)_input_tokens": ?(\d+)')
_COMPLETION_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?(\d+)')


def usage_in(data: bytes, earlier: tuple[int, int] | None = None) -> tuple[int, int] | None:
    """Prompt and completion tokens, from the last usage object in any of the APIs' shapes."""
    # With the colon, this matches only a JSON key, and never text that the model wrote.
    at = data.rfind(b'"usage":')
    if at < 0 and (at := data.rfind(b'"billed_units":')) < 0:
        return None
    prompt, completion = _PROMPT_TOKENS.search(data, at, at + 2000), _COMPLETION_TOKENS.search(data, at, at + 2000)
    if prompt is None:
        # An Anthropic stream may count its prompt only in its first event.
        return (earlier[0], int(completion[1])) if earlier and completion else None
    cached = sum(map(int, _CACHED_TOKENS.findall(data, at, at + 2000)))
    return int(prompt[1]) + cached, int(completion[1]) if completion else 0


@frozen
class _Outbox:
    batches: tuple[UsageBatch, ...] = ()
    """These have their ids and must not change, since the manager may have them already."""
    rows: tuple[UsageRow, ...] = ()


class UsageMeter:
    def __init__(self, router: str, manager: Peer, files: StateFiles, path: Path) -> None:
        self._router = router
        self._manager = manager
        self._files = files
        self._path = path
        self._counts: dict[tuple[str, str, str], list[int]] = {}
        self._batches: list[UsageBatch] = []
        self._saved = _Outbox()
        self._day = (0, "")
        self._lock = asyncio.Lock()

    async def load(self) -> None:
        self._saved = await self._files.read_or_set_aside(self._path, _Outbox) or _Outbox()
        self._batches = list(self._saved.batches)
        for row in self._saved.rows:
            self._counts[row.day, row.key, row.model] = [
                row.requests,
                row.prompt_tokens,
                row.completion_tokens,
            ]

    def count(self, key: str, model: str, prompt_tokens: int, completion_tokens: int) -> None:
        day = int(time.time() // _SECONDS_A_DAY)
        if day != self._day[0]:
            self._day = day, time.strftime("%F", time.gmtime(day * _SECONDS_A_DAY))
        counts = self._counts.setdefault((self._day[1], key, model), [0, 0, 0])
        counts[0] += 1
        counts[1] += prompt_tokens
        counts[2] += completion_tokens

    async def flush(self) -> None:
        async with self._lock:
            # While the manager is unreachable, no new batch is made, so the counts take no more memory.
            more = True
            while await self._send() and self._counts and more:
                more = self._seal()
                await self.save()
            await self.save()

    async def save(self) -> None:
        outbox = _Outbox(tuple(self._batches), self._rows())
        if outbox != self._saved:
            with suppress(OSError):
                await self._files.write(self._path, outbox)
                self._saved = outbox

    def _seal(self) -> bool:
        """Make at most as many batches as the manager remembers ids for. Return whether rows are left."""
        rows = self._rows()[: BATCHES_REMEMBERED * _ROWS_IN_A_BATCH]
        self._counts = dict(islice(self._counts.items(), len(rows), None))
        self._batches = [
            UsageBatch(router=self._router, id=secrets.token_hex(8), rows=rows[at : at + _ROWS_IN_A_BATCH])
            for at in range(0, len(rows), _ROWS_IN_A_BATCH)
        ]
        return bool(self._counts)

    async def _send(self) -> bool:
        with suppress(PoolError):
            while self._batches:
                await self._manager.call(ops.ADD_USAGE, self._batches[0])
                del self._batches[0]
        return not self._batches

    def _rows(self) -> tuple[UsageRow, ...]:
        return tuple(
            UsageRow(
                day=day,
                key=key,
                model=model,
                requests=requests,
                prompt_tokens=prompt,
                completion_tokens=completion,
            )
            for (day, key, model), (requests, prompt, completion) in self._counts.items()
        )
