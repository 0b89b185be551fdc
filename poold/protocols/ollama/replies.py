"""Turns an engine's reply into Ollama's: one JSON object, or one on each line."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import msgspec

from poold.domain.errors import Code, PoolError, invalid
from poold.protocols import sse
from poold.protocols.base import Json, message_in
from poold.protocols.decoding import decoder_for
from poold.protocols.ollama.catalog import OllamaModel, timestamp
from poold.protocols.ollama.history import PromptAndReply, context_of, exchanges_in
from poold.protocols.ollama.requests import (
    ChatRequest,
    EmbedRequest,
    GenerateRequest,
    Generation,
    ModelRequest,
    OldEmbedRequest,
    Translated,
)
from poold.protocols.ollama.thoughts import Thoughts

LINES = "application/x-ndjson"


def line_of(value: Json) -> bytes:
    return sse.json_of(value) + b"\n"


class Counted(NamedTuple):
    """What the pool has counted for a request."""

    waited_s: float
    prompt_tokens: int
    completion_tokens: int


class OllamaReply(ABC):
    """The reply to one request. Its errors and keep-alives have the signatures of an `ApiProtocol`'s."""

    reads: ClassVar[type[ModelRequest]]
    request: ModelRequest
    """Set once the body has been read."""
    only_loads = is_streamed = False
    keep_alive = b""

    def __init__(self) -> None:
        self._began = time.monotonic()

    def read(self, data: bytes) -> ModelRequest:
        self.request = self.reads.read(data)
        self.only_loads = self.request.is_empty
        return self.request

    def translate(self, model: OllamaModel) -> Translated | None:
        translated = self.request.translate(model)
        # A request may wait for long, and only its translation is counted against the router's memory.
        for name in {"messages", "tools", "images", "input"}.intersection(self.request.__struct_fields__):
            setattr(self.request, name, None)
        return translated

    def lines(self, events: bytes) -> bytes:
        """What a client that streams gets for these events."""
        return b""

    @abstractmethod
    def ending(self, body: bytes | None, counted: Counted) -> bytes:
        """The last line, or the whole reply. `body` is the engine's, unless that has come as events."""

    @abstractmethod
    def loaded(self) -> Json:
        """The reply to an empty request."""

    def refusal(self, status: int, body: bytes) -> tuple[int, bytes]:
        return status, line_of({"error": message_in(body)})

    def error_body(self, reply: Json) -> Json:
        return {"error": reply["error"]["message"]}

    def error_events(self, reply: Json) -> bytes:
        return line_of(self.error_body(reply))

    def refusal_events(self, status: int, body: bytes) -> bytes:
        """`body` has been translated already."""
        return body

    def _durations(self, counted: Counted) -> Json:
        total_s = time.monotonic() - self._began
        return {"total_duration": _nanoseconds(total_s), "load_duration": _nanoseconds(counted.waited_s)}


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _CallPiece(msgspec.Struct):
    function: _Function = msgspec.field(default_factory=_Function)
    index: int | None = None
    id: str | None = None


class _Said(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_CallPiece] | None = None


class _Choice(msgspec.Struct):
    delta: _Said | None = None
    message: _Said | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Json | None = None


class _Timings(msgspec.Struct):
    predicted_ms: float = 0


class _Chunk(msgspec.Struct):
    """An event, or a whole reply."""

    choices: list[_Choice] | None = None
    timings: _Timings | None = None
    error: Any = None
    # /infill has these in place of choices.
    content: str | None = None
    stop_type: str | None = None


_decode_chunk = decoder_for(_Chunk)


class _Call:
    """Ollama sends a tool call whole, so its pieces are gathered."""

    def __init__(self) -> None:
        self._id, self._name, self._arguments = "", "", list[str]()

    def add(self, piece: _CallPiece) -> None:
        self._id, self._name = self._id or piece.id or "", self._name or piece.function.name or ""
        self._arguments.append(piece.function.arguments or "")

    def whole(self, index: int) -> Json | None:
        """None if the arguments are no JSON object."""
        text = "".join(self._arguments).strip() or "{}"
        try:
            arguments = msgspec.json.decode(text, type=Json)
        except (ValueError, RecursionError):
            return None
        function = {"index": index, "name": self._name, "arguments": arguments}
        return {"id": self._id or f"call_{secrets.token_hex(4)}", "function": function}


class _Generated(OllamaReply):
    request: Generation

    def __init__(self) -> None:
        super().__init__()
        self._framer = sse.Framer()
        self._thoughts: Thoughts | None = Thoughts()
        self._text, self._thinking, self._logprobs = list[str](), list[str](), list[Json]()
        """What has not been sent yet."""
        self._calls: dict[int, _Call] = {}
        self._reason = "stop"
        self._first_at = self._generating_s = 0.0
        self._error = ""

    @property
    def is_streamed(self) -> bool:  # type: ignore[override]
        return self.request.is_streamed and not self.only_loads

    @property
    def keep_alive(self) -> bytes:  # type: ignore[override]
        """Clients take no blank line, but an empty piece adds nothing."""
        return line_of(self._piece("", "", []))

    def lines(self, events: bytes) -> bytes:
        self._first_at = self._first_at or time.monotonic()
        for event in self._framer.feed(events):
            self._take(sse.data_of(event))
        return line_of(self._unsent([])) if self.is_streamed and (self._text or self._thinking) else b""

    def ending(self, body: bytes | None, counted: Counted) -> bytes:
        if body is not None:
            self._take(body)
        if self._error:
            raise invalid(self._error)
        if self._thoughts:
            self._add(*self._thoughts.rest())
        calls, before = self._whole_calls(), b""
        if self.is_streamed and (calls or self._text or self._thinking):
            before, calls = line_of(self._unsent(calls)), []
        return before + line_of(self._unsent(calls) | self._summary(counted))

    def loaded(self) -> Json:
        return self._piece("", "", []) | {"done": True, "done_reason": "unload" if self.request.unloads else "load"}

    @abstractmethod
    def _said(self, text: str, thinking: Json, calls: list[Json]) -> Json: ...

    def _take(self, data: bytes) -> None:
        chunk = _decode_chunk(data)
        if chunk.error:
            self._error = message_in(data)
        if chunk.timings:
            self._generating_s = chunk.timings.predicted_ms / 1000
        if chunk.content is not None:
            self._add("", chunk.content)
            self._reason = "length" if chunk.stop_type == "limit" else "stop"
        for choice in chunk.choices or ():
            self._take_choice(choice)

    def _take_choice(self, choice: _Choice) -> None:
        said = choice.delta or choice.message or _Said(choice.text)
        self._add(said.reasoning or said.reasoning_content or "", "")
        if said.content:
            self._add(*(self._thoughts.split(said.content) if self._thoughts else ("", said.content)))
        for place, piece in enumerate(said.tool_calls or ()):
            self._calls.setdefault(place if piece.index is None else piece.index, _Call()).add(piece)
        if choice.logprobs and self.request.logprobs:
            self._logprobs += _logprobs_in(choice.logprobs, self.request.top_logprobs or 0)
        if choice.finish_reason == "length":
            self._reason = "length"

    def _add(self, thinking: str, text: str) -> None:
        if thinking and self.request.think is not False:
            self._thinking.append(thinking)
        if text:
            self._text.append(text)

    def _whole_calls(self) -> list[Json]:
        """A call that the output limit has cut short is left out."""
        calls = [call.whole(index) for index, call in enumerate(self._calls.values())]
        if None in calls and self._reason != "length":
            raise PoolError(Code.ENGINE_FAILED, "The model has called a tool with arguments that are no JSON object.")
        return list(filter(None, calls))

    def _unsent(self, calls: list[Json]) -> Json:
        piece = self._piece("".join(self._text), "".join(self._thinking), calls)
        if self._logprobs:
            piece["logprobs"] = self._logprobs
        self._text, self._thinking, self._logprobs = [], [], []
        return piece

    def _piece(self, text: str, thinking: str, calls: list[Json]) -> Json:
        said = self._said(text, {"thinking": thinking} if thinking else {}, calls)
        return {"model": self.request.asked, "created_at": timestamp(time.time()), **said, "done": False}

    def _summary(self, counted: Counted) -> Json:
        """Where nothing shows when the output began, all of the engine's time counts as generating."""
        now = time.monotonic()
        working_s = now - self._began - counted.waited_s
        generating_s = self._generating_s or (now - self._first_at if self._first_at else working_s)
        return {
            "done": True,
            "done_reason": self._reason,
            **self._durations(counted),
            "prompt_eval_count": counted.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(working_s - generating_s),
            "eval_count": counted.completion_tokens,
            "eval_duration": _nanoseconds(generating_s),
        }


class _Chat(_Generated):
    reads = ChatRequest

    def _said(self, text: str, thinking: Json, calls: list[Json]) -> Json:
        return {"message": {"role": "assistant", "content": text} | thinking | ({"tool_calls": calls} if calls else {})}


class _Generate(_Generated):
    reads = GenerateRequest
    request: GenerateRequest

    def read(self, data: bytes) -> ModelRequest:
        super().read(data)
        self._response = list[str]()
        if not self.request.is_chat:
            self._thoughts = None
        return self.request

    def refusal(self, status: int, body: bytes) -> tuple[int, bytes]:
        if self.request.suffix and status in (404, 501):
            return 400, line_of({"error": f'"{self.request.asked}" does not support insert'})
        return super().refusal(status, body)

    def _said(self, text: str, thinking: Json, calls: list[Json]) -> Json:
        self._response.append(text)
        return {"response": text} | thinking

    def _summary(self, counted: Counted) -> Json:
        request, summary = self.request, super()._summary(counted)
        if request.is_chat:
            earlier = exchanges_in(request.context) if request.context else []
            summary["context"] = context_of([*earlier, PromptAndReply(request.prompt or "", "".join(self._response))])
        return summary


class _Vector(msgspec.Struct):
    embedding: msgspec.Raw
    index: int = 0


class _Vectors(msgspec.Struct):
    data: list[_Vector]

    @classmethod
    def read(cls, body: bytes | None) -> "_Vectors":
        try:
            vectors = msgspec.json.decode(body or b"", type=cls)
        except ValueError:
            raise PoolError(Code.ENGINE_FAILED, "The engine's reply holds no embeddings.") from None
        vectors.data.sort(key=lambda each: each.index)
        return vectors


class _Embed(OllamaReply):
    reads = EmbedRequest
    request: EmbedRequest

    def ending(self, body: bytes | None, counted: Counted) -> bytes:
        vectors, size = _Vectors.read(body), max(self.request.dimensions or 0, 0)
        embeddings = [_shortened(each.embedding, size) if size else each.embedding for each in vectors.data]
        counts = self._durations(counted) | {"prompt_eval_count": counted.prompt_tokens}
        return line_of(self.loaded() | {"embeddings": embeddings} | counts)

    def loaded(self) -> Json:
        return {"model": self.request.asked, "embeddings": []}


class _OldEmbed(OllamaReply):
    reads = OldEmbedRequest

    def ending(self, body: bytes | None, counted: Counted) -> bytes:
        return line_of({"embedding": next((each.embedding for each in _Vectors.read(body).data), [])})

    def loaded(self) -> Json:
        return {"embedding": []}


REPLIES: dict[str, type[OllamaReply]] = {
    "/api/chat": _Chat,
    "/api/generate": _Generate,
    "/api/embed": _Embed,
    "/api/embeddings": _OldEmbed,
}


def _shortened(embedding: msgspec.Raw, size: int) -> list[float]:
    """Ollama shortens any model's vectors, which engines refuse or ignore."""
    vector = msgspec.json.decode(embedding, type=list[float])[:size]
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


def _logprobs_in(given: Json, rivals: int) -> Iterator[Json]:
    """A chat lists them by token, and a completion by kind."""

    def entry(token: str, logprob: float) -> Json:
        return {"token": token, "logprob": logprob, "bytes": list(token.encode(errors="replace"))}

    rows = [
        (each["token"], each["logprob"], {rival["token"]: rival["logprob"] for rival in each["top_logprobs"]})
        for each in given.get("content") or ()
    ]
    columns = (given.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    for token, logprob, top in rows or zip(*columns, strict=False):
        best = [entry(*pair) for pair in (top or {}).items()][:rivals]
        yield entry(token, logprob) | ({"top_logprobs": best} if best else {})


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(int(seconds * 1e9), 1)
