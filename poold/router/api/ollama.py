"""Ollama's routes. A request for a model is translated here, and then passes the pipeline as any other does."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from aiohttp import web
from attrs import evolve
from msgspec.structs import replace

from poold.domain.access import KeySpec
from poold.domain.endpoints import CHAT, Endpoint
from poold.domain.errors import Code, PoolError, as_pool_error
from poold.domain.inference import Answer, Event
from poold.engines.registry import rules_named
from poold.net.server.api import MAX_ADMIN_BODY_MB, Api, json_reply
from poold.net.server.reply import OpenReplies
from poold.net.server.requests import read_body
from poold.net.server.route_cache import Handler
from poold.protocols.ollama.catalog import API_VERSION, OllamaModel, name_among
from poold.protocols.ollama.replies import LINES, REPLIES, Counted, OllamaReply, line_of
from poold.protocols.ollama.requests import AboutModel
from poold.router.admission.body import Body, JsonBody
from poold.router.api.cards import profile_of, readiness_of, routes_behind
from poold.router.api.cors import Cors
from poold.router.api.inference import HttpReplyWriter, InferenceRoutes
from poold.router.dispatch.request import Outcome
from poold.router.stages.authorize import authorize, names_for
from poold.router.table import RouteTable
from poold.util.tasks import within
from poold.wire.access.roles import Permission
from poold.wire.routes import Readiness

_JSON = b"application/json; charset=utf-8"
_FIRST_READ_S = 3
_BODY_STALL_S = 30
_LARGE = 256 * 1024
_CREATE = "`poold models add`, or `poold import ollama` for a model that Ollama has made"
_CHANGES = {
    ("POST", "/api/create"): _CREATE,
    ("POST", "/api/blobs/{digest}"): _CREATE,
    ("POST", "/api/copy"): "`poold models set MODEL aliases=NAME`",
    ("POST", "/api/push"): "`poold export`, which prints the models' definitions",
    ("DELETE", "/api/delete"): "`poold models rm MODEL`",
}

T = TypeVar("T")


class OllamaRoutes:
    def __init__(
        self,
        inference: InferenceRoutes,
        identify: Callable[[web.BaseRequest], KeySpec],
        table: RouteTable,
        replies: OpenReplies,
    ) -> None:
        self._inference = inference
        self._identify = identify
        self._table = table
        self._replies = replies

    def add_to(self, api: Api, cors: Cors) -> None:
        for path, kind in REPLIES.items():
            api.add_unguarded("POST", path, partial(self._infer, kind))
        others: list[tuple[str, str, Handler, Permission]] = [
            ("GET", "/api/version", _version, Permission.NONE),
            ("GET", "/api/tags", self._tags, Permission.USE),
            ("HEAD", "/api/tags", self._tags, Permission.USE),
            ("GET", "/api/ps", self._running, Permission.USE),
            ("POST", "/api/show", self._show, Permission.USE),
            ("POST", "/api/pull", self._pull, Permission.USE),
            *((method, path, partial(_refuse, advice), Permission.NONE) for (method, path), advice in _CHANGES.items()),
        ]
        for method, path, handler, needs in others:
            api.add(method, path, handler, needs, error_body=_error_body)
        for path in {*REPLIES, *(path for _, path, _, _ in others)}:
            cors.add_preflight(api, path)

    async def _infer(self, kind: type[OllamaReply], request: web.Request) -> web.StreamResponse:
        writer = _TranslatingWriter(request, reply := kind(), self._replies)
        return await self._inference.serve(CHAT, request, writer, partial(self._translate, reply))

    async def _translate(self, reply: OllamaReply, data: bytes, key: KeySpec) -> tuple[Endpoint, Body] | None:
        request = await _off_loop_if_large(len(data), reply.read, data)
        translated = await _off_loop_if_large(len(data), reply.translate, self._find(request.asked, key))
        if translated is None:
            return None
        encoded = await _off_loop_if_large(len(data), msgspec.json.encode, translated.body)
        body = await JsonBody.read(encoded, translated.endpoint)
        body.extras, body.may_shorten = translated.extras, translated.endpoint is CHAT and request.truncate is not False
        return translated.endpoint, body

    async def _tags(self, request: web.Request) -> web.Response:
        self._identify(request)
        await self._until_files_are_read()
        return json_reply({"models": [each.as_tag() for each in self._all(request)]})

    async def _running(self, request: web.Request) -> web.Response:
        awake = [each for each in self._all(request) if each.is_awake]
        return json_reply({"models": [each.as_running() for each in awake]})

    async def _show(self, request: web.Request) -> web.Response:
        _, model = await self._named_in(request)
        return json_reply(model.as_shown())

    async def _pull(self, request: web.Request) -> web.Response:
        """Clients pull a model to make sure that it is there."""
        asked, _ = await self._named_in(request)
        content_type = LINES if asked.is_streamed else "application/json"
        return web.Response(body=line_of({"status": "success"}), content_type=content_type)

    async def _named_in(self, request: web.Request) -> tuple[AboutModel, OllamaModel]:
        key = self._identify(request)
        asked = AboutModel.read(await read_body(request, MAX_ADMIN_BODY_MB, _BODY_STALL_S))
        return asked, self._find(asked.asked, key)

    async def _until_files_are_read(self) -> None:
        """Just after poold has started, the models' sizes are not known yet."""
        table = self._table
        read = table.changes.until(lambda: not any(each.profile.is_awaited for each in table.routes.values()))
        with suppress(TimeoutError):
            await within(read, _FIRST_READ_S)

    def _all(self, request: web.Request) -> list[OllamaModel]:
        return [self._model(name) for name in names_for(self._table, self._identify(request))]

    def _find(self, asked: str, key: KeySpec) -> OllamaModel:
        table = self._table
        table.check_known()
        if not table.has(name := table.untagged(asked)):
            name = name_among(names_for(table, key), asked)
        authorize(table, key, name)
        return self._model(name)

    def _model(self, name: str) -> OllamaModel:
        routes = routes_behind(name, self._table)
        model = OllamaModel(
            name=name,
            profile=profile_of(routes),
            is_awake=readiness_of(routes) is Readiness.AWAKE,
            is_foreign=all(rules_named(each.engine).is_foreign for each in routes.values()),
        )
        if route := routes.get(name):
            return evolve(
                model, created_at=route.created_at, defaults=route.defaults, system_prompt=route.system_prompt
            )
        return model


class _TranslatingWriter(HttpReplyWriter):
    takes_body = False
    stream_type = LINES.encode()

    def __init__(self, request: web.Request, reply: OllamaReply, replies: OpenReplies) -> None:
        super().__init__(request, reply, replies)
        self._reply = reply

    def write(self, events: Sequence[Event]) -> None:
        self.write_body(b"".join([self._reply.lines(each.data) for each in events]))

    def write_body(self, data: bytes) -> None:
        super().write((Event(data),))

    async def end(self, outcome: Outcome) -> web.StreamResponse:
        if answer := outcome.answer:
            counted = Counted(outcome.queue_s, outcome.prompt_tokens, outcome.completion_tokens)
            try:
                outcome = Outcome(await self._translated(answer, counted))
            except Exception as error:
                outcome = Outcome(error=as_pool_error(error))
        return await super().end(outcome)

    async def _translated(self, answer: Answer, counted: Counted) -> Answer:
        reply, status = self._reply, 200
        if reply.only_loads:
            # Whatever an engine has answered, it is running.
            body = line_of(reply.loaded())
        elif answer.status != 200:
            status, body = reply.refusal(answer.status, answer.body or b"")
        else:
            body = await _off_loop_if_large(len(answer.body or b""), reply.ending, answer.body, counted)
            if reply.is_streamed:
                self.write_body(body)
                return replace(answer, body=None)
        return replace(answer, status=status, content_type=_JSON, body=body)


async def _off_loop_if_large(size: int, function: Callable[..., T], *arguments: object) -> T:
    return await asyncio.to_thread(function, *arguments) if size > _LARGE else function(*arguments)


def _error_body(error: PoolError) -> dict[str, str]:
    return {"error": error.message}


async def _version(_: web.Request) -> web.Response:
    return json_reply({"version": API_VERSION})


async def _refuse(advice: str, _: web.Request) -> web.Response:
    raise PoolError(Code.FORBIDDEN, f"This is poold, whose models only an admin changes. Use {advice}.")
