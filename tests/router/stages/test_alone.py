"""Single stages, each above a handler that stands for all the rest."""

import asyncio

import pytest

from poold.config.schema import RouterConfig
from poold.domain.endpoints import CHAT
from poold.domain.errors import PoolError
from poold.domain.inference import Answer, Event
from poold.protocols import sse
from poold.router.admission.body import JsonBody
from poold.router.dispatch.progress import Progress
from poold.router.dispatch.request import ReplyWriter, Request
from poold.router.stages.base import Context
from poold.router.stages.deadline import Deadline
from poold.router.stages.resume import Transcribe
from poold.router.stages.rewrite import Rewrite
from poold.router.table import RouteTable
from poold.wire.routes import Route
from tests.support.simulated.virtual_pool import ANYONE, body_of


def stage_of(kind, below, **settings):
    config = RouterConfig(**settings)
    parts = dict.fromkeys(("leases", "backends", "manager", "tasks"))
    return kind(Context(config=lambda: config, table=RouteTable(), **parts), below)


def ask(stage, route=None, **fields):
    body = JsonBody(body_of("m", **fields), CHAT)
    request = Request(id="r", endpoint=CHAT, key=ANYONE, began=0, body=body, model="m", route=route or Route(alias="m"))
    return stage.handle(request, Progress(request, ReplyWriter(), asyncio.get_running_loop().time))


async def test_rewrite_lowers_the_limit_until_the_engine_takes_it_and_leaves_the_clients_body_alone():
    limits = []

    async def engine(request, _):
        assert request.body.fields.max_tokens == 9000
        limits.append(limit := request.edits.overrides["max_tokens"] if request.edits else 9000)
        said = b'{"message": "The maximum context length is 8192 tokens, and you asked for %d in the completion."}'
        return Answer(400, b"", said % limit, 0) if limit > 5000 else Answer(200, b"", b"{}", 0)

    answer = await ask(stage_of(Rewrite, engine), Route(alias="m", fit_max_tokens=True), tokens=9000)
    assert (answer.status, limits) == (200, [9000, 8192, 4096])


async def test_the_stages_below_cannot_take_a_deadline_for_a_failure_to_retry():
    async def stubborn(*_):
        while True:
            try:
                await asyncio.Event().wait()
            except PoolError:
                continue

    with pytest.raises(PoolError, match="request_timeout_s"):
        await ask(stage_of(Deadline, stubborn, request_timeout_s=0.01))


async def test_many_long_streams_are_all_kept_in_little_more_room_than_their_text():
    resumable, all_written = [], asyncio.Barrier(40)

    async def engine(_, sink):
        for number in range(1500):
            sink.write([Event(sse.event_of({"id": "x" * 150}), f" {number}", "text")])
        await all_written.wait()
        resumable.append(await sink.continuation() is not None)
        return Answer(200, b"", None, 0)

    stage = stage_of(Transcribe, engine, resume_memory_mb=1)
    await asyncio.gather(*(ask(stage, stream=True) for _ in range(40)))
    assert (resumable, stage.room.left) == ([True] * 40, stage.room.limit)
