"""The routes of stored responses, and the start of one that runs in the background."""

import asyncio
from collections.abc import Callable
from typing import cast

from aiohttp import web

from poold.domain.access import KeySpec
from poold.domain.checks import shown
from poold.domain.endpoints import RESPONSES
from poold.domain.errors import PoolError, as_pool_error, invalid
from poold.domain.inference import Answer, Event
from poold.net.server.api import Api
from poold.net.server.reply import OpenReplies, header_lines
from poold.protocols.base import Json
from poold.protocols.decoding import object_in
from poold.protocols.registry import protocol_at
from poold.protocols.sse import json_of, named_event
from poold.router.api.cors import Cors, cors_headers
from poold.router.api.inference import HttpReplyWriter
from poold.router.dispatch.accounting import Accounting
from poold.router.dispatch.request import Outcome, Request
from poold.router.pipeline import Pipeline
from poold.router.responses.background import BackgroundRun
from poold.router.responses.items import as_listed
from poold.router.stages.authorize import authorize
from poold.router.stages.base import Context
from poold.router.stages.chain import Chain
from poold.router.stages.resolve import resolve
from poold.wire import operations as ops
from poold.wire import responses as r
from poold.wire.access.roles import Permission

_JSON = b"application/json"
_POLL_S = 2
_LARGEST_PAGE = 100
_LAST_NUMBER = 999_999_999


class ResponseRoutes:
    def __init__(
        self,
        context: Context,
        identify: Callable[[web.BaseRequest], KeySpec],
        pipeline: Pipeline,
        accounting: Accounting,
        replies: OpenReplies,
    ) -> None:
        self._context = context
        self._identify = identify
        self._pipeline = pipeline
        self._accounting = accounting
        self._replies = replies
        self._chain = cast(Chain, pipeline.stages[Chain])
        self._holders = self._chain.holders

    def add_to(self, api: Api, cors: Cors) -> None:
        """The audit log gets no id that is still of use, since callers who share a key have no other secret."""
        for path in ("/v1/responses/{id}", "/responses/{id}"):
            api.add("GET", path, self._retrieve, Permission.USE, routine=True)
            api.add("DELETE", path, self._delete, Permission.USE)
            api.add("GET", f"{path}/input_items", self._input_items, Permission.USE, routine=True)
            api.add("POST", f"{path}/cancel", self._cancel, Permission.USE, routine=True)
            for rest in ("", "/input_items", "/cancel"):
                cors.add_preflight(api, path + rest)

    async def start(self, request: Request, writer: HttpReplyWriter) -> Outcome:
        """Takes a request with `background` in place of the pipeline, and leaves it to a task of its own."""
        try:
            with writer.scope:
                run, asked = await self._detach(request, writer)
        except Exception as failure:
            self._accounting.audit(request, refusal := Outcome(error=as_pool_error(failure, request.id)))
            return refusal
        accepted = await asyncio.shield(run.accepted)
        writer.set_limits(run.limit_headers)
        writer.headers = writer.own_headers
        if isinstance(accepted, Outcome):
            return accepted
        if request.body.fields.stream is True:
            return await self._follow(asked, 0, writer)
        return Outcome(Answer(200, _JSON, accepted, 0))

    async def _detach(self, request: Request, writer: HttpReplyWriter) -> tuple[BackgroundRun, r.OwnedResponse]:
        context, ticket = self._context, request.ticket
        authorize(context.table, request.key, request.body.model)
        request, turn = await self._chain.expand(request)
        assert turn and ticket
        model, route, _ = resolve(context.table, request.key, request.body.model, request.session)
        # The response ends with this host anyway, so this host's own worker is the best holder.
        workers = [*context.backends.local_ids(), *(each.worker_id for each in route.targets), *context.table.workers]
        turn.settle_on(next(iter(workers), ""))
        run = BackgroundRun(turn, model)
        ticket.owner, writer.ticket = run, None
        self._replies.add(run)

        def release(_: object) -> None:
            self._replies.remove(run)
            ticket.close()

        context.tasks.spawn(run.run(self._pipeline.dispatch(request, run))).add_done_callback(release)
        return run, r.OwnedResponse(owner=turn.owner, id=turn.id)

    async def _retrieve(self, request: web.Request) -> web.StreamResponse:
        key = self._identify(request)
        asked = r.OwnedResponse(owner=key.id, id=request.match_info["id"])
        if request.query.get("stream", "").lower() not in ("true", "1"):
            return _reply((await self._holders.find(ops.READ_RESPONSE, asked))[1].data)
        start = _number(request, "starting_after", -1, -1, _LAST_NUMBER) + 1
        writer = HttpReplyWriter(request, protocol_at(RESPONSES.path), self._replies)
        writer.headers = writer.own_headers = header_lines(cors_headers(request, self._context.config().cors_origins))
        with writer:
            writer.admit(key.name, key.priority)
            return await writer.end(await self._follow(asked, start, writer))

    async def _follow(self, asked: r.OwnedResponse, start: int, writer: HttpReplyWriter) -> Outcome:
        writer.attach(valve := _Valve())
        try:
            with writer.scope:
                while True:
                    wait_s = _POLL_S if writer.begun else 0
                    query = r.ResponseEventQuery(owner=asked.owner, id=asked.id, start=start, wait_s=wait_s)
                    _, page = await self._holders.find(ops.READ_RESPONSE_EVENTS, query)
                    ending = _last_event(page.response, page.end) if page.response and start <= page.end else b""
                    writer.write([Event(page.events + ending or protocol_at(RESPONSES.path).keep_alive)])
                    if page.response:
                        return Outcome(Answer(200, b"", None, 0))
                    start = max(start, page.end)
                    await valve.wait()
        except PoolError as error:
            return Outcome(error=error)

    async def _input_items(self, request: web.Request) -> web.Response:
        asked, query = self._asked(request), request.query
        if (order := query.get("order", "desc")) not in ("asc", "desc"):
            raise invalid(f"order must be 'asc' or 'desc', not {shown(order)}.", "order")
        limit = _number(request, "limit", 20, 1, _LARGEST_PAGE)
        paging = r.ItemPaging(after=query.get("after"), before=query.get("before"), limit=limit, order=order)
        wanted = r.InputItemQuery(owner=asked.owner, id=asked.id, paging=paging)
        _, page = await self._holders.find(ops.READ_INPUT_ITEMS, wanted)
        first_id, last_id = (page.items[0].id, page.items[-1].id) if page.items else (None, None)
        listed: Json = {"object": "list", "data": [as_listed(each.id, each.data) for each in page.items]}
        return _reply(json_of(listed | {"first_id": first_id, "last_id": last_id, "has_more": page.has_more}))

    async def _cancel(self, request: web.Request) -> web.Response:
        return _reply((await self._holders.find(ops.STOP_RESPONSE, self._asked(request)))[1].data)

    async def _delete(self, request: web.Request) -> web.Response:
        await self._holders.find(ops.DROP_RESPONSE, asked := self._asked(request))
        return _reply(json_of({"id": asked.id, "object": "response", "deleted": True}))

    def _asked(self, request: web.Request) -> r.OwnedResponse:
        return r.OwnedResponse(owner=self._identify(request).id, id=request.match_info["id"])


class _Valve(asyncio.Event):
    """A `Source` that is set while the client keeps up."""

    pause, resume = asyncio.Event.clear, asyncio.Event.set

    def __init__(self) -> None:
        super().__init__()
        self.set()


def _reply(data: bytes) -> web.Response:
    return web.Response(body=data, content_type=_JSON.decode(), headers={"Cache-Control": "no-store"})


def _last_event(stored: bytes, number: int) -> bytes:
    response = object_in(stored)
    kind = f"response.{response.get('status', 'completed')}"
    return named_event({"type": kind, "sequence_number": number, "response": response})


def _number(request: web.Request, name: str, default: int, least: int, most: int) -> int:
    text = request.query.get(name, str(default))
    if not (len(text) < 10 and text.removeprefix("-").isdecimal() and least <= int(text) <= most):
        raise invalid(f"{name} must be a whole number from {least} to {most:,}, not {shown(text)}.", name)
    return int(text)
