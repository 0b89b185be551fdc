"""The state of the Responses API. The stages below get the whole conversation, and engines store nothing."""

import secrets
from collections.abc import Awaitable, Sequence

from msgspec import Raw
from msgspec.structs import replace

from poold.domain.access import ANONYMOUS
from poold.domain.errors import Code, PoolError, invalid
from poold.domain.inference import Answer, Event
from poold.protocols.base import Json
from poold.protocols.decoding import object_in
from poold.protocols.sse import data_of, json_of, named_event
from poold.protocols.stateful import StatefulFields
from poold.router.admission.body import Edits, JsonBody
from poold.router.dispatch.engines import is_remote
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.responses.holders import Holders
from poold.router.responses.items import InputItems, array_of, without_encrypted
from poold.router.responses.turn import ChainTurn
from poold.router.stages.base import Context, Handler, Stage
from poold.router.stages.resolve import resolve
from poold.util.text import encodable
from poold.util.units import MIB
from poold.wire import operations as ops
from poold.wire.responses import Conversation, OwnedResponse

_NO_HISTORY = Conversation(b"", "", "")
_LONGEST_SESSION = 256


class Chain(Stage):
    def __init__(self, context: Context, below: Handler) -> None:
        super().__init__(context, below)
        self.holders = Holders(context.backends, lambda: context.config().probe_timeout_s)

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        if isinstance(request.body.fields, StatefulFields):
            return self._as_turn(request, sink)
        return self._below(request, sink)

    async def _as_turn(self, request: Request, sink: StageSink) -> Answer:
        request, turn = await self.expand(request)
        if turn is None:
            return await self._below(request, sink)
        stamper = _Stamper(sink, turn)
        answer = await self._below(request, stamper)
        if answer.body is None:
            await stamper.finish()
        elif answer.status == 200 and (response := object_in(answer.body)):
            return replace(answer, body=json_of(await stamper.finished(response)))
        return answer

    async def expand(self, request: Request) -> tuple[Request, ChainTurn | None]:
        """The request as one that needs no state. There is no turn if the reply needs no change either."""
        fields, owner = request.body.fields, request.key.id
        assert isinstance(fields, StatefulFields)
        is_stored, parent = self._is_stored(request, fields), fields.previous_response_id or None
        try:
            items = InputItems(fields.input)
        except PoolError:
            if parent or fields.background or (is_stored and fields.store):
                raise
            return request, None
        if not (is_stored or parent or items.references):
            return request, None
        holder, earlier = await self._history(owner, parent) if parent else ("", _NO_HISTORY)
        ids = set(items.references.values())
        turn = ChainTurn(
            holders=self.holders,
            owner=owner,
            parent=parent,
            history=earlier.items,
            input=items.joined(await self.holders.items(owner, ids) if ids else {}),
            # A session keeps the chain with one model of a split.
            session=_storable(request.session or earlier.session or secrets.token_hex(8)),
            metadata=fields.metadata,
            is_stored=is_stored,
            is_background=bool(fields.background),
            holder=holder,
        )
        request = replace(request, session=request.session or turn.session, last_instance=earlier.instance)
        return await self._stateless(request, turn, has_new_input=bool(parent or ids)), turn

    def _is_stored(self, request: Request, fields: StatefulFields) -> bool:
        for name, kind in (("store", bool), ("background", bool), ("previous_response_id", str)):
            if not isinstance(value := getattr(fields, name), kind | None):
                raise invalid(f"{name} must be {'text' if kind is str else 'true or false'}.", name)
            if value and name != "store" and not self._context.stores_responses():
                raise invalid(f"{name} needs stored responses, and keep_days is 0. Send the whole input.", name)
        # A batch has a file for its results. Those who share a key could read each other's, given the id.
        by_default = not (request.background or request.key.name == ANONYMOUS or request.key.networks)
        is_stored = self._context.stores_responses() and (by_default if fields.store is None else fields.store)
        if fields.background and request.background:
            raise invalid("A batch runs in the background already. Leave out background.", "background")
        if fields.background and not is_stored:
            raise invalid("background needs store: true.", "background")
        return is_stored

    async def _history(self, owner: str, parent: str) -> tuple[str, Conversation]:
        try:
            return await self.holders.find(ops.READ_CONVERSATION, OwnedResponse(owner=owner, id=parent))
        except PoolError as error:
            error.param = "previous_response_id"
            raise

    async def _stateless(self, request: Request, turn: ChainTurn, *, has_new_input: bool) -> Request:
        body, ticket, limit_mb = request.body, request.ticket, self._context.config().max_body_mb
        if len(body.data) + len(turn.history) > limit_mb * MIB:
            message = f"With its history, the request is larger than max_body_mb ({limit_mb:g} MB). Begin a new chain."
            raise PoolError(Code.REQUEST_TOO_LARGE, message)
        if ticket:
            ticket.keep(len(turn.history) + len(turn.input))
        changes: Json = {"store": False} | ({"stream": True} if turn.is_background else {})
        if has_new_input:
            whole = array_of(turn.history, turn.input)
            changes["input"] = Raw(whole if self._stays_remote(request) else without_encrypted(whole))
        data = await body.edited(Edits(body.model, replaced=changes, dropped=("previous_response_id", "background")))
        expanded = await JsonBody.read(data, request.endpoint)
        if ticket:
            ticket.take(max(len(data) - len(body.data), 0))
            ticket.body = expanded
            body.drop_body()
        return replace(request, body=expanded)

    def _stays_remote(self, request: Request) -> bool:
        table = self._context.table
        _, route, _ = resolve(table, request.key, request.body.model, request.session)
        return all(map(is_remote, filter(None, (route, *map(table.route_for, route.fallbacks)))))


def _storable(session: str) -> str:
    return encodable(session[:_LONGEST_SESSION])


class _Stamper(StageSink):
    """Changes the events that hold the response, which are the first few and the last."""

    def __init__(self, inner: StageSink, turn: ChainTurn) -> None:
        super().__init__(inner)
        self.takes_body = False
        self._turn = turn
        self._is_under_way = False
        self._held: list[bytes] = []
        """The end of the stream waits until the response is stored, since the next turn may follow it at once."""

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.is_last or not self._is_under_way:
                return self._inner.write([self._shown(each) for each in events])
        return self._inner.write(events)

    async def finish(self) -> None:
        if not self._held:
            return
        last = object_in(data_of(self._held[0]))
        if isinstance(last.get("response"), dict):
            self._held[0] = named_event(last | {"response": await self.finished(last["response"])})
        self._inner.write([Event(b"".join(self._held))])

    async def finished(self, response: Json) -> Json:
        self._settle()
        return await self._turn.finish(response, self.progress.target)

    def _shown(self, event: Event) -> Event:
        if event.is_last or self._held:
            self._held.append(event.data)
            self._is_under_way = False
            return replace(event, data=b"")
        members = {} if self._is_under_way else object_in(data_of(event.data))
        if not isinstance(members.get("response"), dict):
            self._is_under_way |= bool(event.text)
            return event
        self._settle()
        return replace(event, data=named_event(members | {"response": self._turn.stamped(members["response"])}))

    def _settle(self) -> None:
        assert self.progress.target
        self._turn.settle_on(self.progress.target.worker_id)
