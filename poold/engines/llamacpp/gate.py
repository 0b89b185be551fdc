"""Lets requests take turns in a cache that llama-server's slots share.

The server admits a request without a look at the others, and fails them all once they have filled the cache together.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import cycle
from typing import Any

import msgspec
from attrs import define

from poold.domain.endpoints import CHAT, COMPLETIONS
from poold.domain.errors import invalid
from poold.domain.failures import EngineFailure
from poold.domain.inference import Call, UpstreamFailed
from poold.engines.llamacpp.control import LlamaCppControl, Properties
from poold.engines.llamacpp.truncation import truncate_inputs
from poold.util.tasks import ChangeSignal

NEED_NO_CACHE = ("/tokenize", "/detokenize", "/v1/messages/count_tokens")
_LIMITS = ("n_predict", "max_completion_tokens", "max_tokens", "max_output_tokens")
# The server turns these into tokens only when it runs the request.
_MEDIA = (b'"image_url"', b'"input_image"', b'"image"', b'"input_audio"', b'"multimodal_data"')
# A draft's tokens take room before they are accepted.
_SPARE_TOKENS = 32
_LARGEST_COUNTED_BODY = 1 << 20
_MOST_PROMPTS_COUNTED = 16
# The server looks for a closed connection only after a second with no other answer, such as one to this check.
_IDLE_CHECKS_S = (0.05, 0.2, 1.2)


@define(eq=False)
class _Claim:
    tokens: int
    rank: tuple[bool, int]


class CacheGate:
    def __init__(self, control: LlamaCppControl, shared_tokens: int | None, default_limit: int) -> None:
        """`shared_tokens` is None if the slots share no cache, and 0 if the server has chosen its size."""
        self._control = control
        self._shared_tokens = shared_tokens
        self._default_limit = default_limit
        self._properties: Properties | None = None
        self._waiting: list[_Claim] = []
        self._running: list[_Claim] = []
        self._abandoned: int | None = None
        """What requests that poold no longer follows may still hold. None stands for those of an earlier poold."""
        self._changed = ChangeSignal()

    @asynccontextmanager
    async def admit(self, call: Call) -> AsyncIterator[None]:
        await truncate_inputs(call, self._control)
        claim = await self._wait(call)
        try:
            yield
        except BaseException as error:
            if claim:
                # The server notices a closed connection up to a second later.
                self._abandoned = (self._abandoned or 0) + claim.tokens
            if isinstance(error, UpstreamFailed) and "is too large to process" in error.message:
                raise invalid("The input is longer than the model's context.", "input") from None
            raise
        finally:
            if claim:
                self._running.remove(claim)
                self._changed.announce()

    async def _wait(self, call: Call) -> _Claim | None:
        if self._shared_tokens is None or call.endpoint.path in NEED_NO_CACHE or (call.line and not call.body):
            return None
        with suppress(EngineFailure):
            self._properties = self._properties or await self._control.properties()
        if (server := self._properties) is None:
            # The request itself will show what is wrong with the server.
            return None
        size = max(self._shared_tokens, server.context)
        if server.slots * server.context <= size:
            return None
        claim = _Claim(min(await self._most_tokens(call, server), size), (call.quiet_s is not None, -call.priority))
        self._waiting.append(claim)
        try:
            await self._until_it_fits(claim, size, call)
        finally:
            self._waiting.remove(claim)
            self._changed.announce()
        self._running.append(claim)
        return claim

    async def _until_it_fits(self, claim: _Claim, size: int, call: Call) -> None:
        def is_next() -> bool:
            return claim is min(self._waiting, key=lambda each: each.rank)

        pauses_s = cycle(_IDLE_CHECKS_S)
        while True:
            abandoned = size if self._abandoned is None else self._abandoned
            if is_next() and abandoned + claim.tokens + sum(each.tokens for each in self._running) <= size:
                return
            call.make_way()
            if not (abandoned and is_next()):
                await self._changed.next()
            elif await self._control.requests_in_flight() > len(self._running):
                await asyncio.sleep(next(pauses_s))
            elif abandoned == (size if self._abandoned is None else self._abandoned):
                self._abandoned = 0
                self._changed.announce()

    async def _most_tokens(self, call: Call, server: Properties) -> int:
        """What the request can come to hold, with all its output."""
        everything = server.slots * server.context
        if not call.endpoint.generates or len(call.body) > _LARGEST_COUNTED_BODY:
            return everything
        try:
            fields = msgspec.json.decode(call.body, type=dict[str, Any])
            limits = [fields[name] for name in _LIMITS if fields.get(name) is not None] or [self._default_limit]
            copies = max(int(fields.get(name) or 1) for name in ("n", "n_cmpl"))
            prompts = _prompts_in(fields.get("prompt")) if call.endpoint.path == COMPLETIONS.path else [None]
            if min(limits) < 0 or len(prompts) > _MOST_PROMPTS_COUNTED or any(each in call.body for each in _MEDIA):
                return server.context * max(copies, 1) * len(prompts)
            lengths = [await self._prompt_tokens(call, fields, prompt, server) for prompt in prompts]
            output = int(max(limits)) + _SPARE_TOKENS
            return max(copies, 1) * sum(min(length + output, server.context) for length in lengths)
        except (EngineFailure, ValueError, TypeError, KeyError, RecursionError):
            return everything

    async def _prompt_tokens(self, call: Call, fields: dict[str, Any], prompt: object, server: Properties) -> int:
        if call.endpoint.path == COMPLETIONS.path:
            return len(await self._control.tokenize(prompt))
        if call.endpoint.path == CHAT.path:
            return len(await self._control.tokenize(await self._control.apply_template(fields)))
        if call.endpoint.path == "/v1/messages":
            return await self._control.count_message_tokens(fields)
        # The server cannot count these. A token has at least a byte, and a template adds at most its own text.
        return len(call.body) + server.template_bytes


def _prompts_in(prompt: object) -> list[Any]:
    """A list that holds a token is one prompt."""
    if isinstance(prompt, list) and prompt and not any(isinstance(each, int) for each in prompt):
        return prompt
    return [prompt]
