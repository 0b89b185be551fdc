"""The operations that a router answers itself for the dashboard."""

import asyncio

from poold.router.api.form import model_form
from poold.router.metrics import RouterMetrics
from poold.wire import operations as ops
from poold.wire import views as v
from poold.wire.messages import Nothing


class DashboardService(ops.Service):
    def __init__(self, metrics: RouterMetrics) -> None:
        super().__init__()
        self._metrics = metrics
        self._parsing = asyncio.Lock()
        self.on(ops.GET_TRAFFIC, self._traffic)
        self.on(ops.GET_FORM, self._form)
        self.on(ops.READ_MARKDOWN, self._markdown)

    async def _traffic(self, query: v.TrafficQuery) -> v.History:
        return self._metrics.history(query.models, query.after)

    async def _form(self, _: Nothing) -> v.ModelForm:
        return await asyncio.to_thread(model_form)

    async def _markdown(self, request: v.MarkdownText) -> v.MarkdownTree:
        async with self._parsing:
            return await asyncio.to_thread(_parsed, request.text)


def _parsed(text: str) -> v.MarkdownTree:
    # A daemon whose chat is never used saves the parser's memory.
    from poold.router.api.markdown.tree import parse

    return parse(text)
