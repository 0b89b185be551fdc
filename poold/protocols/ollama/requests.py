"""Ollama's requests, and what they come to in OpenAI's API."""

import re
from abc import abstractmethod
from typing import Annotated, Any, Literal, NamedTuple, Self

import msgspec
from msgspec import Raw

from poold.domain.codec import not_json
from poold.domain.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, INFILL, TOKENIZE, Endpoint
from poold.domain.errors import Code, PoolError, invalid
from poold.protocols.base import Json
from poold.protocols.ollama.catalog import OllamaModel
from poold.protocols.ollama.history import exchanges_in

# A decoded value takes many times the size of its text.
_MOST_VALUES = 1_000_000
_MOST_CALLS = 256
_NO_TIME = re.compile(r"[+-]?0[0.hmsunµ]*")
_IMAGE_TYPES = {"iVBOR": "png", "R0lG": "gif", "UklG": "webp"}
_PLAIN_TEMPLATE = re.compile(r"{{-?\s*\.Prompt\s*-?}}")


class Translated(NamedTuple):
    endpoint: Endpoint
    body: Json
    extras: Json
    """Members beyond OpenAI's own, which a remote service might refuse."""


class _Options(msgspec.Struct):
    """The options that would load a model differently, such as `num_ctx`, are ignored: others use it too."""

    num_predict: float | None = None
    seed: float | None = None
    stop: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_k: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: float | None = None

    def standard(self) -> Json:
        """Ollama takes a count that is too low for none."""
        return _given(
            max_tokens=int(self.num_predict) if self.num_predict and self.num_predict >= 1 else None,
            seed=None if self.seed is None or self.seed < 0 else int(self.seed),
            stop=list(filter(None, self.stop or ())) or None,
            temperature=self.temperature,
            top_p=self.top_p or None,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
        )

    def extras(self) -> Json:
        """Engines differ in their names for these, and each skips the others'."""
        return _given(
            top_k=None if self.top_k is None else max(int(self.top_k), 0),
            min_p=self.min_p,
            typical_p=self.typical_p,
            repeat_penalty=self.repeat_penalty or None,
            repetition_penalty=self.repeat_penalty or None,
            repeat_last_n=None if self.repeat_last_n is None else int(self.repeat_last_n),
        )


class AboutModel(msgspec.Struct, kw_only=True):
    model: str | None = None
    name: str | None = None
    """The old spelling of `model`."""
    stream: bool | None = None

    @classmethod
    def read(cls, data: bytes) -> Self:
        if data.count(b",") + data.count(b"[") > _MOST_VALUES:
            raise PoolError(Code.REQUEST_TOO_LARGE, f"The body holds more than {_MOST_VALUES:,} values.")
        try:
            request = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=cls)
        except msgspec.ValidationError as error:
            raise invalid(f"The request is not valid: {error}.") from None
        except (ValueError, RecursionError) as error:
            raise not_json(error) from None
        if not request.asked:
            raise invalid("model is required", "model")
        return request

    @property
    def asked(self) -> str:
        return self.model or self.name or ""

    @property
    def is_streamed(self) -> bool:
        return self.stream is not False


class ModelRequest(AboutModel, kw_only=True):
    keep_alive: float | str | None = None
    truncate: bool | None = None

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Such a request only loads the model."""

    @abstractmethod
    def _translate(self, model: OllamaModel) -> Translated: ...

    @property
    def unloads(self) -> bool:
        return self.keep_alive == 0 or bool(_NO_TIME.fullmatch(str(self.keep_alive)))

    def translate(self, model: OllamaModel) -> Translated | None:
        """None if no engine need be asked. Nothing is ever unloaded, since others may be using the model."""
        if not self.is_empty:
            return self._translate(model)
        if self.unloads or model.is_awake:
            return None
        # This wakes the model as any request does, and costs no token.
        return Translated(TOKENIZE, {"model": model.name, "prompt": "", "content": ""}, {})


class Generation(ModelRequest, kw_only=True):
    options: _Options | None = None
    format: Literal["json", ""] | dict[str, Any] | None = None
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def _generating(self, endpoint: Endpoint, model: OllamaModel, body: Json, **extras: object) -> Translated:
        options = self.options or _Options()
        body = {"model": model.name, "stream": self.is_streamed} | body | options.standard()
        if self.is_streamed:
            body["stream_options"] = {"include_usage": True}
        if self.format == "json":
            body["response_format"] = {"type": "json_object"}
        elif self.format:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": self.format}}
        return Translated(endpoint, body, options.extras() | extras)

    def _chat(self, model: OllamaModel, messages: list[Json], **more: object) -> Translated:
        body = _given(messages=messages, **more)
        if self.logprobs:
            body |= {"logprobs": True, "top_logprobs": self.top_logprobs or 1}
        if any(isinstance(each["content"], list) for each in messages):
            model.require("vision")
        if self.think is None:
            return self._generating(CHAT, model, body)
        if self.think:
            model.require("reasoning")
        if isinstance(self.think, str):
            body["reasoning_effort"] = "high" if self.think == "max" else self.think
        # Chat templates know the switch by one of these names.
        switch = dict.fromkeys(("enable_thinking", "thinking"), bool(self.think))
        return self._generating(CHAT, model, body, chat_template_kwargs=switch)


class _Function(msgspec.Struct):
    name: str
    arguments: dict[str, Raw] | None = None


class _ToolCall(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Tool(msgspec.Struct):
    function: Json

    def translate(self) -> Json:
        """Ollama's Go client writes null for what a tool leaves out."""
        function = _given(**self.function)
        if isinstance(parameters := function.get("parameters"), dict):
            function["parameters"] = _given(**parameters)
        return {"type": "function", "function": function}


class _Message(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: Annotated[list[_ToolCall], msgspec.Meta(max_length=_MOST_CALLS)] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class ChatRequest(Generation, kw_only=True):
    messages: list[_Message] | None = None
    tools: list[_Tool] | None = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def _translate(self, model: OllamaModel) -> Translated:
        if self.tools:
            model.require("tools")
        calls = _OpenCalls()
        messages = [_message_of(each, calls) for each in self.messages or ()]
        return self._chat(model, messages, tools=[each.translate() for each in self.tools or ()] or None)


class GenerateRequest(Generation, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    raw: bool | None = None
    images: list[str] | None = None
    context: list[int] | None = None

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_chat(self) -> bool:
        """The prompt goes through the model's chat template."""
        return not (self.raw or self.suffix or self.template)

    def _translate(self, model: OllamaModel) -> Translated:
        if self.raw and (self.template or self.system or self.context):
            raise invalid("raw mode does not support template, system, or context", "raw")
        if self.template and not _PLAIN_TEMPLATE.fullmatch(self.template):
            raise invalid("poold runs no Go templates. Fill the template in, and send it with raw: true.", "template")
        if not self.is_chat:
            return self._completion(model)
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        for prompt, response in exchanges_in(self.context) if self.context else ():
            messages += {"role": "user", "content": prompt}, {"role": "assistant", "content": response}
        return self._chat(model, [*messages, {"role": "user", "content": _content_of(self.prompt, self.images)}])

    def _completion(self, model: OllamaModel) -> Translated:
        if self.images:
            raise invalid("images need the model's chat template, so leave out raw, template and suffix.", "images")
        # Without a limit, a completion ends after 16 tokens.
        body = _given(max_tokens=model.defaults.get("max_tokens") or model.profile.max_model_len)
        if self.logprobs:
            body["logprobs"] = self.top_logprobs or 1
        if self.suffix and not model.is_foreign:
            around = {"input_prefix": self.prompt or "", "input_suffix": self.suffix}
            return self._generating(INFILL, model, body | around)
        return self._generating(COMPLETIONS, model, body | _given(prompt=self.prompt or "", suffix=self.suffix or None))


class EmbedRequest(ModelRequest, kw_only=True):
    input: str | list[str] | None = None
    dimensions: int | None = None

    @property
    def is_empty(self) -> bool:
        return not self.input

    def _translate(self, model: OllamaModel) -> Translated:
        extras = {} if self.truncate is False else {"truncate_prompt_tokens": -1}
        return Translated(EMBEDDINGS, {"model": model.name, "input": self.input}, extras)


class OldEmbedRequest(ModelRequest, kw_only=True):
    prompt: str | None = None

    @property
    def is_empty(self) -> bool:
        return not self.prompt

    def _translate(self, model: OllamaModel) -> Translated:
        # Ollama does not normalise here, and the vectors must match those that a client has stored.
        extras = {"truncate_prompt_tokens": -1, "embd_normalize": -1}
        return Translated(EMBEDDINGS, {"model": model.name, "input": self.prompt}, extras)


class _OpenCalls:
    """Pairs tools' results with their calls. Ollama's clients may name only the tool, or rely on the order."""

    def __init__(self) -> None:
        self._made = 0
        self._tools: dict[str, str] = {}

    def open(self, calls: list[_ToolCall]) -> list[Json]:
        self._tools, opened = {}, []
        for call in calls:
            self._made += 1
            # Some chat templates insist on nine letters or digits.
            identifier, function = call.id or f"call{self._made:05}", call.function
            self._tools[identifier] = function.name
            written = {"name": function.name, "arguments": msgspec.json.encode(function.arguments or {}).decode()}
            opened.append({"id": identifier, "type": "function", "function": written})
        return opened

    def close(self, result: _Message) -> str:
        fitting = (each for each, tool in self._tools.items() if result.tool_name in (None, "", tool))
        identifier = result.tool_call_id or next(fitting, "call00000")
        self._tools.pop(identifier, None)
        return identifier


def _message_of(message: _Message, calls: _OpenCalls) -> Json:
    role = message.role.lower()
    return _given(
        role=role,
        content=_content_of(message.content, message.images),
        reasoning_content=message.thinking or None,
        tool_calls=calls.open(message.tool_calls) if message.tool_calls else None,
        tool_call_id=calls.close(message) if role == "tool" else None,
    )


def _content_of(text: str | None, images: list[str] | None) -> str | list[Json]:
    if not images:
        return text or ""
    parts: list[Json] = [{"type": "image_url", "image_url": {"url": _data_url(each)}} for each in images]
    return [*parts, {"type": "text", "text": text or ""}]


def _data_url(image: str) -> str:
    kind = next((kind for start, kind in _IMAGE_TYPES.items() if image.startswith(start)), "jpeg")
    # The base64 program breaks its output into lines.
    return f"data:image/{kind};base64,{''.join(image.split())}"


def _given(**members: object) -> Json:
    return {name: value for name, value in members.items() if value is not None}
