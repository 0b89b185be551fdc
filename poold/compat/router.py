"""Released parts of the router that have been split, each rebuilt from today's parts."""

import time
from collections.abc import Callable
from functools import cached_property

from aiohttp import web
from msgspec.structs import replace

from poold.config.schema import RouterConfig
from poold.domain.access import ANONYMOUS, KeySpec
from poold.domain.endpoints import Endpoint
from poold.domain.events import AuditSink
from poold.domain.inference import Answer
from poold.domain.wire.routes import Route
from poold.net.server.reply import OpenReplies, Reply
from poold.router.admission.body import FormBody, JsonBody
from poold.router.admission.keys import Keyring
from poold.router.api.inference import HttpReplyWriter, InferenceRoutes
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.dispatcher import Dispatcher
from poold.router.dispatch.job import DispatchJob
from poold.router.dispatch.pipeline import Pipeline
from poold.router.dispatch.request import InferenceRequest
from poold.router.streams.filter import StreamFilter
from poold.router.table import RouteTable
from poold.router.usage import UsageMeter


class Inference(InferenceRoutes):
    def __init__(
        self,
        config: Callable[[], RouterConfig],
        table: RouteTable,
        keyring: Keyring,
        dispatcher: Dispatcher,
        meter: UsageMeter,
        traffic: OpenReplies,
        record: AuditSink,
    ) -> None:
        super().__init__(
            config, keyring, Pipeline(config, table, dispatcher, Accounting(meter, record)), traffic, table
        )

    def names_for(self, key: KeySpec) -> dict[str, Route | None]:
        return self._pipeline.names_for(key)


class Exchange(StreamFilter, HttpReplyWriter, DispatchJob):
    """A request, its job, its stream and its reply writer in one mutable object."""

    body: JsonBody | FormBody
    key: KeySpec | None = None
    session: str | None = None
    asked: str | None = None
    writes = events = 0
    transcript = splice = None

    def __init__(self, request: web.BaseRequest, endpoint: Endpoint, traffic: OpenReplies, identifier: str) -> None:
        Reply.__init__(self, request, endpoint.dialect, traffic)
        StreamFilter.__init__(self, lambda events: Reply.write(self, events))
        self.endpoint, self.id, self.began = endpoint, identifier, time.monotonic()
        self.writer = self.stream = self

    @cached_property
    def request(self) -> InferenceRequest:  # type: ignore[override]
        key = self.key or KeySpec(name=ANONYMOUS)
        return InferenceRequest(
            id=self.id, endpoint=self.endpoint, key=key, began=self.began, body=self.body, session=self.session
        )

    @property
    def streams_text(self) -> bool:
        return self.request.streams_text

    @property
    def guessed_prompt_tokens(self) -> int:
        return self.request.guessed_prompt_tokens


async def serve(self: Dispatcher, exchange: Exchange, name: str, route: Route, headers: bytes) -> Answer:
    exchange.request = replace(exchange.request, headers=headers)
    return await self.run(exchange, name, route)
