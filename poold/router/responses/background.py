"""A response that is generated with no client. Its events go to its holder, where any router can read them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress

from attrs import evolve

from poold.domain.errors import Code, PoolError, invalid
from poold.domain.inference import Event
from poold.protocols.base import Json, message_in
from poold.protocols.decoding import object_in
from poold.protocols.sse import data_of, json_of, named_event
from poold.router.dispatch.request import Outcome, ReplyWriter
from poold.router.responses.turn import ChainTurn
from poold.util.tasks import cancel, set_within
from poold.wire import operations as ops
from poold.wire.responses import OwnedResponse, ResponseState
from poold.wire.routes import Target

log = logging.getLogger(__name__)

_REFUSED_WITHIN_S = 1
_REPORT_GAP_S = 0.1
_REPORT_EVERY_S = 1


class BackgroundRun(ReplyWriter):
    """It takes the place of the client, for the pipeline and as the owner of the request's ticket."""

    def __init__(self, turn: ChainTurn, model: str) -> None:
        super().__init__()
        self.limit_headers = b""
        self.accepted: asyncio.Future[bytes | Outcome] = asyncio.get_running_loop().create_future()
        """The queued response, once it is stored, or else the refusal."""
        self._turn = turn
        self._target: Target | None = None
        self._response = turn.stamped(_queued(model))
        self._unsent_response = b""
        self._ending: Json = {}
        """The stream's last event."""
        self._unsent: list[bytes] = []
        self._count = 0
        self._news = asyncio.Event()
        for kind in ("response.created", "response.queued"):
            self._add({"type": kind, "response": self._response})

    async def run(self, dispatch: Awaitable[Outcome]) -> None:
        queued, work = json_of(self._response), asyncio.ensure_future(dispatch)
        work.add_done_callback(lambda _: self._news.set())
        try:
            # What a key's limits refuse is not stored. They have let a request pass once it has an instance.
            self._news.clear()
            await set_within(self._news, _REFUSED_WITHIN_S)
            if work.done() and work.result().error:
                self.accepted.set_result(work.result())
                return
            await self._turn.store(evolve(self._state(), response=queued), None)
            self.accepted.set_result(queued)
            while not work.done():
                await self._report()
            await self._finish(work.result())
        except PoolError as error:
            if not self.accepted.done():
                self.accepted.set_result(Outcome(error=error))
            elif error.code is not Code.NOT_FOUND:
                log.warning("A background response could not be stored. %s", error.message)
        finally:
            await cancel(work)
            self.accepted.cancel()

    def set_limits(self, headers: bytes) -> None:
        self.limit_headers += headers

    def set_target(self, target: Target) -> None:
        self._target = target
        self._news.set()

    def evict(self, error: PoolError) -> None:
        self.scope.cancel(error)

    def read_ahead(self) -> None:
        """It never holds the engine back."""

    def write(self, events: Sequence[Event]) -> None:
        for each in events:
            event = object_in(data_of(each.data))
            if isinstance(event.get("response"), dict):
                event["response"] = self._response = self._turn.stamped(event["response"])
                self._unsent_response = b"" if each.is_last else json_of(self._response)
            if each.is_last:
                self._ending = self._ending or event
            elif event.get("type") not in (None, "response.created"):
                self._add(event)

    def _add(self, event: Json) -> None:
        self._unsent.append(named_event(event | {"sequence_number": self._count}))
        self._count += 1
        self._news.set()

    def _state(self) -> ResponseState:
        turn, events = self._turn, b"".join(self._unsent)
        return ResponseState(
            owner=turn.owner, id=turn.id, response=self._unsent_response, events=events, event_count=self._count
        )

    async def _report(self) -> None:
        """Raises `PoolError` once the response has been cancelled or deleted."""
        await set_within(self._news, _REPORT_EVERY_S)
        self._news.clear()
        state, sent = self._state(), len(self._unsent)
        try:
            await self._turn.holders.call(self._turn.holder, ops.EXTEND_RESPONSE, state)
        except PoolError as error:
            if error.code is not Code.WORKER_UNAVAILABLE:
                raise
            await self._seek_holder()
        else:
            del self._unsent[:sent]
            if state.response is self._unsent_response:
                self._unsent_response = b""
        await asyncio.sleep(_REPORT_GAP_S)

    async def _seek_holder(self) -> None:
        """Another worker may share the holder's folder. With no reports, it would take the response for abandoned."""
        turn = self._turn
        await asyncio.sleep(_REPORT_EVERY_S)
        with suppress(PoolError):
            turn.holder, _ = await turn.holders.find(ops.READ_RESPONSE, OwnedResponse(owner=turn.owner, id=turn.id))

    async def _finish(self, outcome: Outcome) -> None:
        turn = self._turn
        ended = turn.state_of(self._last_response(outcome), self._target)
        state = evolve(ended, events=b"".join(self._unsent), event_count=self._count)
        try:
            await turn.holders.find(ops.EXTEND_RESPONSE, state)
        except PoolError as error:
            if error.code is not Code.WORKER_UNAVAILABLE:
                raise
            await turn.store(state, self._target)

    def _last_response(self, outcome: Outcome) -> Json:
        answer = outcome.answer
        if "response" in self._ending:
            return self._response
        if answer and answer.status == 200 and (whole := object_in(answer.body or b"")):
            return self._turn.stamped(whole)
        refusal = (answer and answer.body) or (self._ending and json_of(self._ending))
        error = outcome.error or (
            invalid(message_in(refusal)) if refusal else PoolError(Code.ENGINE_FAILED, "The stream had no last event.")
        )
        return self._response | {"status": "failed", "error": {"code": error.code, "message": error.message}}


def _queued(model: str) -> Json:
    unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
    tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    head = {"id": "", "object": "response", "created_at": int(time.time()), "status": "queued", "model": model}
    return head | {"output": []} | unknown | tools
