"""What poold changes in a request's body: the model's name, presets, system prompt, output limit and wish for usage."""

from collections.abc import Awaitable, Sequence

from msgspec.structs import replace

from poold.domain.inference import Answer, Event
from poold.domain.models.wildcards import ANY, name_for_server
from poold.domain.presets import Preset, merged
from poold.protocols.base import ApiProtocol
from poold.protocols.decoding import count_in
from poold.protocols.system_prompt import with_system_prompt
from poold.router.admission.body import Edits
from poold.router.dispatch.engines import is_remote, overflow_in
from poold.router.dispatch.progress import StageSink
from poold.router.dispatch.request import Request
from poold.router.stages.base import Stage
from poold.wire.routes import Route


class Rewrite(Stage):
    def _name_for_server(self, route: Route, served_name: str, asked: str) -> str:
        """A fallback that has no aliases stands in for the wildcard that the client's name has matched."""
        aliases = route.aliases
        if ANY in served_name and not aliases and ANY in (matched := self._context.table.untagged(asked)):
            aliases = (matched,)
        return name_for_server(served_name, route.alias, aliases, asked)

    def handle(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        sink.progress.serving(request)
        route, split, body = request.route, request.split, request.body
        defaults, overrides = route.defaults, route.overrides
        if split and (split.defaults or split.overrides):
            defaults, overrides = merged(defaults, split.defaults), merged(overrides, split.overrides)
        if body.extras and not is_remote(route):
            defaults = merged(defaults, body.extras)
        model = self._name_for_server(route, route.served_name, body.model) if route.served_name else request.model
        # A stream may report its usage only when asked. So poold asks, and hides the answer if the client did not.
        asks = request.protocol.ask_for_usage(request.endpoint, body.fields) if body.fields.stream is True else None
        replaced = asks
        if route.system_prompt:
            replaced = with_system_prompt(request.endpoint, body.fields, route.system_prompt) | (asks or {})
        if defaults or overrides or replaced or model != body.model:
            request = replace(request, edits=Edits(model, defaults, overrides, replaced or {}))
        return self._hiding_usage(request, sink, asks) if asks else self._fitted(request, sink)

    async def _hiding_usage(self, request: Request, sink: StageSink, asks: Preset) -> Answer:
        hider = _UsageHider(sink, request.protocol)
        try:
            answer = await self._fitted(request, hider)
        finally:
            hider.flush()
        if request.route.marks_stream_ends or not (request.edits and request.has_body and _refuses(answer, asks)):
            return answer
        # A server that poold does not know may not know the wish. Its usage is then estimated.
        rest = {name: value for name, value in request.edits.replaced.items() if name not in asks}
        return await self._fitted(replace(request, edits=replace(request.edits, replaced=rest)), sink)

    def _fitted(self, request: Request, sink: StageSink) -> Awaitable[Answer]:
        fit, protocol = request.route.fit_max_tokens, request.protocol
        if fit is None and request.body.extras is not None:
            # Ollama takes any limit, so its clients send high ones.
            fit = True
        if request.endpoint.generates and (fit or (fit is None and protocol.rewords_by_default)):
            return self._within_context(request, sink, may_lower=fit or protocol.fits_by_default)
        return self._below(request, sink)

    async def _within_context(self, request: Request, sink: StageSink, *, may_lower: bool) -> Answer:
        """Lowers an output limit that the context cannot hold, and words an overflow for agents."""
        ceiling = request.route.profile.max_model_len
        while True:
            lowered, limit = _with_ceiling(request, ceiling) if may_lower else (request, 0)
            answer = await self._below(lowered, sink)
            overflow = overflow_in(answer, request.route)
            if overflow is None or (overflow.blames_output and not may_lower):
                return answer
            ceiling = overflow.lowered(limit)
            if ceiling <= 0 or not request.has_body:
                return replace(answer, body=request.protocol.too_long(answer.body or b"", overflow))


def _refuses(answer: Answer, members: Preset) -> bool:
    return answer.status == 422 or (
        answer.status == 400 and any(name.encode() in (answer.body or b"") for name in members)
    )


def _with_ceiling(request: Request, ceiling: int | None) -> tuple[Request, int]:
    """The request with no output limit above the ceiling, and the highest limit that the engine then gets."""
    edits = request.edits or Edits(request.body.model)
    limits = {
        name: count_in(edits.overrides.get(name) or given or edits.defaults.get(name)) or 0
        for name, given in request.body.fields.output_limits().items()
    }
    lowered: Preset = {name: ceiling for name, limit in limits.items() if ceiling and limit > ceiling}
    if lowered:
        request = replace(request, edits=replace(edits, overrides=edits.overrides | lowered))
    return request, max((limits | lowered).values(), default=0)


class _UsageHider(StageSink):
    """Takes the bytes out of the usage event, which is still counted further up."""

    def __init__(self, inner: StageSink, protocol: ApiProtocol) -> None:
        super().__init__(inner)
        self._protocol = protocol
        self._held = b""
        """An event that finishes a choice waits for the next, since it may have to take something over from that."""

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.finishes or event.is_only_usage or self._held:
                return self._inner.write([self._shown(each) for each in events])
        return self._inner.write(events)

    def flush(self) -> None:
        if self._held:
            self._inner.write([Event(self._held)])

    def _shown(self, event: Event) -> Event:
        held, self._held = self._held, event.data if event.finishes else b""
        if event.is_only_usage:
            return replace(event, data=held and self._protocol.without_usage(held, event.data))
        return replace(event, data=held if event.finishes else held + event.data)
