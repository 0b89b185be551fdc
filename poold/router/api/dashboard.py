"""The operations that a router answers itself for the dashboard."""

import asyncio
from collections.abc import Mapping
from itertools import islice
from typing import Any

from poold.router.api.form import model_form
from poold.router.metrics import RouterMetrics
from poold.wire import operations as ops
from poold.wire import views as v
from poold.wire.messages import Nothing

_AT_ONCE_S = 0.002


class DashboardService(ops.Service):
    def __init__(self, metrics: RouterMetrics) -> None:
        super().__init__()
        self._metrics = metrics
        self._parsing = asyncio.Lock()
        self.on(ops.GET_TRAFFIC, self._traffic)
        self.on(ops.LIST_REQUESTS, self._requests)
        self.on(ops.GET_FORM, self._form)
        self.on(ops.READ_MARKDOWN, self._markdown)

    async def _traffic(self, query: v.TrafficQuery) -> v.History:
        return self._metrics.history(query.models, query.after)

    async def _requests(self, query: v.RequestsQuery) -> v.RecentRequests:
        matching = (
            _request_of(self._metrics.counted - age, ended, entry)
            for age, (ended, entry) in enumerate(reversed(self._metrics.recent))
            if query.model in (None, entry["model"], entry["asked"])
        )
        return v.RecentRequests(tuple(islice(matching, query.limit)))

    async def _form(self, _: Nothing) -> v.ModelForm:
        return await asyncio.to_thread(model_form)

    async def _markdown(self, request: v.MarkdownText) -> v.MarkdownTree:
        async with self._parsing:
            return await asyncio.to_thread(_parsed, request.text)


def _parsed(text: str) -> v.MarkdownTree:
    # A daemon whose chat is never used saves the parser's memory.
    from poold.router.api.markdown import parse

    return parse(text)


def _request_of(number: int, ended: float, entry: Mapping[str, Any]) -> v.RecentRequest:
    """An entry's times all count from the request's arrival, and its `queue_s` includes the wake."""
    waited_s = min(entry["queue_s"], entry["duration_s"])
    wake_s, first_byte_s = min(entry["wake_s"], waited_s), max(entry["ttft_s"] or entry["duration_s"], waited_s)
    if entry["completion_tokens"] > 1 and entry["duration_s"] - first_byte_s < _AT_ONCE_S:
        # A reply that came whole shows no first token, so all its time counts as generation.
        first_byte_s = waited_s
    return v.RecentRequest(
        number=number,
        ended=ended,
        key=entry["key"],
        model=entry["model"] or entry["asked"],
        worker_id=entry["worker"],
        status=entry["status"],
        error=entry["error"],
        prompt_tokens=entry["prompt_tokens"],
        completion_tokens=entry["completion_tokens"],
        queue_s=waited_s - wake_s,
        wake_s=wake_s,
        first_token_s=first_byte_s - waited_s,
        generation_s=max(entry["duration_s"] - first_byte_s, 0),
    )
