"""One inference request's way through the engine: its waits, its tokens, and the ways that it can end."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import NamedTuple, Self

from .errors import CoreDied
from .state import EngineState, Signal, fire
from .text import GARBAGE, tokenize


class Pace(NamedTuple):
    reply_s: float = 0
    token_s: float = 0
    first_token_s: float = 0
    hold_after: int | None = None


class Script(NamedTuple):
    """What the model is going to say to one prompt."""

    prompt: str
    prompt_tokens: int
    tokens: Iterable[str]
    length: int
    finish: str
    reasoning: int = 0  # So many of the first tokens are thoughts.


class Piece(NamedTuple):
    text: str
    finish: str | None = None
    is_reasoning: bool = False


class _Aborted(Exception):
    pass


class Job:
    """A request is in flight inside `with job:`."""

    def __init__(self, engine: EngineState, model: str, pace: Pace, *, is_probe: bool, salt: str = "") -> None:
        self.generated = 0
        self._engine = engine
        self._model = model
        self._salt = salt
        self._pace = pace
        self._is_probe = is_probe
        self._hold_after = pace.hold_after
        self._released = engine.released
        self._abort = Signal()

    def __enter__(self) -> Self:
        engine = self._engine
        engine.count_time()
        self._count("requests")
        engine.counts["probes"] += self._is_probe
        self._awake = engine.awake
        if not (self._awake.done() or engine.keeps_requests):
            engine.gpus.violation("a request reached a sleeper")
        else:
            engine.in_flight.add(self._abort)
        self._count("running")
        engine.counts["peak_running"] = max(engine.counts["peak_running"], engine.counts["running"])
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._engine.count_time()
        self._count("running", -1)
        self._count("aborted" if failure or self._abort.done() else "finished")
        self._engine.in_flight.discard(self._abort)
        fire(self._abort)

    async def pool(self, prompts: list[str]) -> int:
        """Take prompts through the engine without generating, and return their number of tokens."""
        with suppress(_Aborted):
            for prompt in prompts:
                await self._prefill(prompt)
            await self._hold()
            await self._step(time.monotonic() + self._pace.first_token_s + self._pace.reply_s)
        return sum(len(tokenize(prompt)) for prompt in prompts)

    async def say(self, script: Script) -> AsyncIterator[Piece]:
        """As in vLLM, "length" comes with the last text, and "stop" in an empty piece after it."""
        try:
            await self._prefill(script.prompt)
            token_s = self._pace.token_s + self._pace.reply_s / max(script.length, 1)
            due = time.monotonic() + self._pace.first_token_s
            tokens, said = iter(script.tokens), 0
            while said < script.length:
                due += await self._hold()
                is_reasoning = said < script.reasoning
                count = self._batch((script.reasoning if is_reasoning else script.length) - said)
                due += token_s * count
                due += await self._step(due)
                text = "".join(islice(tokens, count))
                said += count
                self.generated += count
                self._count("generation_tokens", count)
                finish = "length" if (said, "length") == (script.length, script.finish) else None
                yield Piece(GARBAGE * count if self._engine.garbage else text, finish, is_reasoning)
                if finish:
                    return
            await self._hold()
            await self._step(due)
            yield Piece("", script.finish)
        except _Aborted:
            yield Piece("", "abort")

    def _batch(self, left: int) -> int:
        until_hold = left if self._hold_after is None else self._hold_after - self.generated
        return min(left, until_hold, self._engine.options.fake_tokens_per_event)

    async def _prefill(self, prompt: str) -> None:
        engine = self._engine
        with self._counted_as("waiting"):
            await self._wait(self._awake)
        engine.in_flight.add(self._abort)
        if engine.options.fake_crash_on and engine.options.fake_crash_on in prompt:
            engine.core.signal(signal.SIGKILL)
            await self._wait(engine.dead)
        if not self._is_probe:
            tokens = tokenize(prompt)
            engine.prefix_cache.look_up(self._model + self._salt, tokens)
            self._count("prompt_tokens", len(tokens))

    async def _hold(self) -> float:
        """Wait for a release if the request asked for that here, and return how long it took."""
        if self._hold_after is None or self.generated < self._hold_after:
            return 0
        self._hold_after, since = None, time.monotonic()
        with self._counted_as("held"):
            await self._wait(self._released)
        return time.monotonic() - since

    async def _step(self, due: float) -> float:
        """Return for how long the request was paused."""
        if (delay := due - time.monotonic()) > 0:
            await self._wait(Signal(), timeout=delay)
        since, is_paused = time.monotonic(), not self._engine.awake.done()
        await self._wait(self._engine.awake)
        await self._wait(self._engine.step())
        return time.monotonic() - since if is_paused else 0

    async def _wait(self, event: Signal, timeout: float | None = None) -> None:
        if not event.done():
            ends = [event, self._abort, self._engine.dead]
            await asyncio.wait(ends, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        if self._engine.dead.done():
            raise CoreDied
        if self._abort.done():
            raise _Aborted

    def _count(self, name: str, amount: int = 1) -> None:
        self._engine.counts[f"probe_{name}" if self._is_probe else name] += amount

    @contextmanager
    def _counted_as(self, name: str) -> Iterator[None]:
        self._count(name)
        try:
            yield
        finally:
            self._count(name, -1)
