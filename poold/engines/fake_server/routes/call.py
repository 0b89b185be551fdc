"""What every inference route does: read and check the request, plan the reply, and send JSON or events."""

import hashlib
import json
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import chain
from typing import Any, Self, TypeVar

from aiohttp import web

from .. import text
from ..errors import ApiError, CoreDied, Json
from ..job import Job, Pace, Script
from ..state import EngineState

T = TypeVar("T")

ENGINE = web.AppKey("engine", EngineState)
VERSION = "0.32.0+fake"
MESSAGE_TOKENS = 24
TOOL_ARGUMENTS = '{"city": "Paris", "unit": "celsius"}'
THOUGHTS = ("Let", " me", " think.")
RECORDED_BODY_BYTES = 64 * 1024


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")


def reply(value: object, status: int = 200) -> web.Response:
    return web.Response(body=compact(value), status=status, content_type="application/json")


def field(body: Json, name: str, kind: type[T], default: T) -> T:
    value = body.get(name)
    if value is None:
        return default
    if type(value) is kind or (kind is float and type(value) is int):
        return value  # type: ignore[return-value]
    raise invalid(name, f"a valid {kind.__name__}")


def invalid(name: str, expected: str) -> ApiError:
    return ApiError(400, f"1 validation error:\n  body.{name}: Input should be {expected}", f"body.{name}")


def content_text(content: object) -> str:
    """A message's content, given as a string or as parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "\n".join(field(part, "text", str, "") for part in content)
    raise invalid("messages.content", "a string or a list of parts")


class ApiCall:
    def __init__(self, request: web.Request, body: Json) -> None:
        self.request = request
        self.body = body
        self.engine = request.app[ENGINE]
        self.options = self.engine.options
        self.id = request.headers.get("X-Request-Id") or os.urandom(8).hex()
        self.created = int(time.time())
        self.model = self._served_name()
        self._adapter = dict(self.options.lora_modules).get(self.model)
        self._overrides: Json = self.get("fake", dict, {})
        for number in ("temperature", "top_p"):
            if self.get(number, float, 0.0) < 0:
                raise ApiError(400, f"{number} must be non-negative.", number)
        if status := field(self._overrides, "status", int, 0):
            raise ApiError(status, f"The request asked for status {status}.")

    @classmethod
    async def read(cls, request: web.Request) -> Self:
        raw, body = await request.read(), None
        with suppress(ValueError, RecursionError):
            body = json.loads(raw)
        record(request, raw, body)
        if not isinstance(body, dict) or request.content_type != "application/json":
            raise ApiError(400, "1 validation error:\n  body: Input should be a JSON object", "body")
        return cls(request, body)

    def get(self, name: str, kind: type[T], default: T) -> T:
        return field(self.body, name, kind, default)

    def at_least_one(self, name: str) -> int | None:
        if self.body.get(name) is None:
            return None
        if (value := self.get(name, int, 0)) < 1:
            raise ApiError(400, f"{name} must be at least 1, got {value}.", name)
        return value

    def _served_name(self) -> str:
        names, asked = self.options.served_model_name, self.get("model", str, "")
        if asked in dict(self.options.lora_modules):
            return asked
        if asked and asked not in names:
            message = f"The model `{asked}` does not exist. Valid aliases: {', '.join(names)}."
            raise ApiError(404, message, "model")
        return names[0]

    def texts(self, name: str) -> list[str]:
        """A field that holds a text or its token ids, or a list of either."""
        value: Any = self.body.get(name)
        if not isinstance(value, list) or (value and isinstance(value[0], int)):
            value = [value]
        if value and all(isinstance(item, str) for item in value):
            return list(value)
        if value and all(isinstance(ids, list) and all(type(n) is int for n in ids) for ids in value):
            return [self.engine.vocabulary.text(ids) for ids in value]
        raise invalid(name, "text or token ids")

    def chat_prompt(self, messages: object, system: object = None) -> tuple[str, str]:
        """The rendered prompt, and the part of the assistant's message that it already holds."""
        if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
            raise invalid("messages", "a list of messages")
        turns = [("system", content_text(system))] if system else []
        turns += [(field(m, "role", str, "user"), content_text(m.get("content"))) for m in messages]
        continues = self.get("continue_final_message", bool, False)
        generates = self.get("add_generation_prompt", bool, True)
        if continues and generates:
            raise ApiError(400, "Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
        prompt = text.render_chat(turns, generation_prompt=generates, continue_final=continues)
        return prompt, turns[-1][1].rstrip() if continues else ""

    def count_prompt(self, prompt: str, reserved: int = 0) -> int:
        count, limit = len(text.tokenize(prompt)), self.options.max_model_len
        if count + reserved > limit:
            raise ApiError(
                400,
                f"This model's maximum context length is {limit} tokens. However, your prompt contains "
                f"{count} input tokens. Please reduce the length of the input prompt.",
                "input_tokens",
            )
        return count

    def script(
        self,
        prompt: str,
        begun: str,
        max_tokens: int | None,
        *,
        says: str | None = None,
        thinks: bool = False,
    ) -> Script:
        """Plan the reply to a prompt that ends with `begun`, which may be the start of that reply."""
        context = self.options.max_model_len
        if max_tokens and max_tokens > context:
            message = f"max_tokens={max_tokens} cannot be greater than max_model_len={context}."
            raise ApiError(400, message, "max_tokens")
        prompt_tokens = self.count_prompt(prompt, reserved=1)
        limit = min(max_tokens or context, context - prompt_tokens)
        width = field(self._overrides, "token_bytes", int, 0)
        thoughts = THOUGHTS[:limit] if thinks else ()
        says = self.options.fake_response if says is None else says
        if says is not None:
            rest = [token.ljust(width, "x") for token in text.rest_of(says, begun)]
            tokens, wanted = chain(thoughts, rest), len(thoughts) + len(rest)
        else:
            adapter = self.model + self._adapter if self._adapter else ""
            tokens = chain(thoughts, text.continuation(adapter + prompt, width))
            left = max(MESSAGE_TOKENS - len(text.tokenize(begun)), 0)
            wanted = limit if max_tokens else len(thoughts) + left
        finish = "stop" if wanted < limit else "length"
        return Script(prompt, prompt_tokens, tokens, min(wanted, limit), finish, len(thoughts))

    def tool_to_call(self, *, has_result: bool) -> str | None:
        """The named tool or the first one, unless the caller forbids tools or brings a tool's result. In any API."""
        tools: list[object] = self.get("tools", list, [])
        choice = self.body.get("tool_choice")
        if not tools or choice in ("none", {"type": "none"}) or has_result:
            return None
        for chosen in (choice, tools[0]):
            if isinstance(chosen, dict) and (name := field(field(chosen, "function", dict, chosen), "name", str, "")):
                return name
        raise invalid("tools", "a list of functions")

    def turn(self, prompt: str, begun: str, max_tokens: int | None, tool: str | None) -> Script:
        """An assistant's reply. One that has begun has done its thinking."""
        thinks = self.options.fake_reasoning and not begun
        return self.script(prompt, begun, max_tokens, says=TOOL_ARGUMENTS if tool else None, thinks=thinks)

    def job(self) -> Job:
        if self.engine.dead.done() or not self.engine.followers.are_alive():
            raise CoreDied
        if self.id.startswith("poold-probe"):
            return Job(self.engine, self.model, Pace(), is_probe=True)
        asked, options = self._overrides, self.options
        pace = Pace(
            reply_s=options.fake_delay_ms / 1000,
            token_s=field(asked, "token_ms", float, options.fake_token_ms) / 1000,
            first_token_s=field(asked, "first_token_ms", float, options.fake_first_token_ms) / 1000,
            hold_after=field(asked, "hold_after", int, 0) if "hold_after" in asked else None,
        )
        return Job(self.engine, self.model, pace, is_probe=False, salt=self.get("cache_salt", str, ""))


def record(request: web.Request, raw: bytes, body: object) -> None:
    """Keep the last request for /fake/state. Probes would hide the one that a test is looking for."""
    if not request.headers.get("X-Request-Id", "").startswith("poold-probe"):
        own_key = f"Bearer {os.environ.get('POOLD_ENGINE_KEY')}"
        request.app[ENGINE].last = {
            "path": request.raw_path,
            "headers": {name.lower(): value for name, value in request.headers.items() if value != own_key},
            "body_sha256": hashlib.sha256(raw).hexdigest(),
            "body": body if len(raw) < RECORDED_BODY_BYTES else None,
        }


class Events(web.StreamResponse):
    async def data(self, payload: Json) -> None:
        await self.write(b"data: " + compact(payload) + b"\n\n")

    async def named(self, name: str, /, **fields: object) -> None:
        await self.write(f"event: {name}\ndata: ".encode() + compact({"type": name, **fields}) + b"\n\n")


@asynccontextmanager
async def events(request: web.Request) -> AsyncIterator[Events]:
    stream = Events(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await stream.prepare(request)
    with suppress(ConnectionError):
        yield stream


async def whole(job: Job, script: Script) -> tuple[str, str, str | None]:
    """A reply's text, its reasoning, and why it ended."""
    pieces = [piece async for piece in job.say(script)]
    said = "".join(piece.text for piece in pieces if not piece.is_reasoning)
    return said, "".join(piece.text for piece in pieces if piece.is_reasoning), pieces[-1].finish
