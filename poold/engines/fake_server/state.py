"""The engine's state in the API server: its core process, its sleep level, its shutdown and its counters."""

import asyncio
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from .core import STEP, Core
from .errors import ApiError, CoreDied, GpuError, Json
from .gpus import Gpus
from .nodes import SLEEP, WAKE, Followers
from .options import Options
from .prefix_cache import PrefixCache
from .text import Vocabulary

T = TypeVar("T")
Signal = asyncio.Future[None]

TAGS = frozenset({"weights", "kv_cache"})
# A caller may close its requests and then stop the engine, and the signal can arrive before the closes.
CLOSE_GRACE_S = 0.02
LINGER_AFTER_DEATH_S = 1.0
KILL_CORE_AFTER_S = 5.0


def fire(event: Signal) -> None:
    if not event.done():
        event.set_result(None)


class EngineState:
    def __init__(self, options: Options, core: Core, gpus: Gpus, followers: Followers) -> None:
        self.followers = followers
        self.options = options
        self.core = core
        self.gpus = gpus
        self.vocabulary = Vocabulary()
        self.prefix_cache = PrefixCache(options.fake_prefix_cache_blocks, options.fake_block_tokens)
        self.counts: Counter[str] = Counter()
        self.last: Json | None = None
        self.level = 0
        self.keeps_requests = False
        self.garbage = False
        self.terminated = False
        self.in_flight: set[Signal] = set()  # Firing one aborts its request.
        self.dead = Signal()
        self.awake = Signal()
        self.released = Signal()
        self._asleep: set[str] = set()
        self._steps: deque[Signal] = deque()
        self._transition = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.seconds = {"awake_s": 0.0, "busy_s": 0.0}
        self._counted_at: float | None = None
        fire(self.awake)

    def count_time(self) -> None:
        """Called before the engine's sleep or its requests change. The first request, a warm-up, starts the clock."""
        now = time.monotonic()
        if self._counted_at is not None and not self._asleep:
            self.seconds["awake_s"] += now - self._counted_at
            # Requests stand still from the beginning of a sleep.
            self.seconds["busy_s"] += now - self._counted_at if self.counts["running"] and self.awake.done() else 0
        self._counted_at = now

    async def run(self) -> None:
        """Return when the server should exit: after SIGTERM, or after the core's death."""
        loop, terminate = asyncio.get_running_loop(), Signal()

        def on_signal(*_: object) -> None:
            # Set at once: a signal to the whole group also ends the core, and that must not read as a crash.
            self.terminated = True
            loop.call_soon_threadsafe(fire, terminate)

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, on_signal)  # This wakes the loop whichever thread is signalled.
            signal.signal(number, on_signal)
        core = asyncio.create_task(self._read_core())
        await asyncio.wait([terminate, self.dead], return_when=asyncio.FIRST_COMPLETED)
        if self.dead.done():
            print(f"ERROR EngineDeadError: {CoreDied()}", file=sys.stderr, flush=True)
            await asyncio.wait([terminate], timeout=LINGER_AFTER_DEATH_S)
            return
        with self.gpus.transition("stop"):
            self.core.signal(signal.SIGTERM)
            await self._expect_idle("SIGTERM")
            await asyncio.wait([core], timeout=self.options.fake_stop_s + KILL_CORE_AFTER_S)
            self.core.signal(signal.SIGKILL)
        while self.in_flight:  # They hang until their callers leave.
            await asyncio.wait(self.in_flight)

    async def _read_core(self) -> None:
        self.core.pipe.setblocking(False)
        with suppress(ConnectionError):
            while echoes := await asyncio.get_running_loop().sock_recv(self.core.pipe, 65536):
                for _ in echoes:
                    fire(self._steps.popleft())
                if self._steps:
                    self._send(len(self._steps))
        if not self.terminated:
            fire(self.dead)

    def step(self) -> Signal:
        """Fires once the core has answered. Steps asked for meanwhile go as one batch after that."""
        step = Signal()
        self._steps.append(step)
        if len(self._steps) == 1:
            self._send(1)
        return step

    def _send(self, steps: int) -> None:
        if not self.terminated:
            with suppress(ConnectionError):
                self.core.pipe.send(STEP * min(steps, 1024))

    def release(self) -> None:
        fire(self.released)
        self.released = Signal()

    async def is_sleeping(self) -> bool:
        async with self._transition:
            await self._work(0)
            return bool(self._asleep)

    async def sleep(self, level: int, *, keep: bool = False) -> None:
        await self._run_shielded(self._sleep(level, keep))

    async def wake(self, tags: frozenset[str]) -> bool:
        """Return whether the engine is now wholly awake."""
        return await self._run_shielded(self._wake(tags))

    async def reload_weights(self) -> None:
        await self._run_shielded(self._reload_weights())

    async def _run_shielded(self, transition: Coroutine[None, None, T]) -> T:
        """Run transitions one at a time, and finish each even if its caller leaves."""

        async def in_turn() -> T:
            async with self._transition:
                return await transition

        task = asyncio.create_task(in_turn())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return await asyncio.shield(task)

    async def _sleep(self, level: int, keep: bool) -> None:
        if self._asleep:
            return await self._work(0)
        with self.gpus.transition("sleep"):
            self.count_time()
            self.awake, self.keeps_requests = Signal(), keep
            if not keep:
                await self._expect_idle("sleep")
                for request in self.in_flight:
                    fire(request)
            try:
                with self.gpus.freeing():
                    await self._work(self.options.fake_sleep_s)
                    await asyncio.to_thread(self.gpus.keep_residue)
            except GpuError as error:
                raise ApiError(500, f"Call to sleep method failed: {error}") from error
            await self._tell_followers(SLEEP)
        self.count_time()
        self.level, self._asleep = level, set(TAGS)
        self.garbage |= level == 2
        self.prefix_cache.clear()
        self.counts["sleeps"] += 1
        self.counts["pauses"] += keep
        return None

    async def _wake(self, tags: frozenset[str]) -> bool:
        if not self._asleep & tags:
            await self._work(0)
            return not self._asleep
        with self.gpus.transition("wake"):
            try:
                await asyncio.to_thread(self.gpus.take_share)
            except GpuError as error:
                raise ApiError(500, "Call to wake_up method failed: CUDA Error: out of memory") from error
            await self._tell_followers(WAKE)
            await self._work(self.options.fake_wake_s if "weights" in self._asleep & tags else 0)
        if self.options.fake_fail_wake:
            raise ApiError(500, "Call to wake_up method failed: CUDA Error: invalid argument")
        self.count_time()
        self._asleep -= tags
        if not self._asleep:
            self.level, self.keeps_requests = 0, False
            self.counts["wakes"] += 1
            fire(self.awake)
        return not self._asleep

    async def _tell_followers(self, what: bytes) -> None:
        try:
            await asyncio.to_thread(self.followers.tell, what)
        except (GpuError, ConnectionError) as error:
            raise ApiError(500, f"Call to a remote worker failed: {error}") from error

    async def _reload_weights(self) -> None:
        if "weights" in self._asleep:
            raise ApiError(500, "Call to collective_rpc method failed: CUDA error: an illegal memory access")
        with self.gpus.transition("reload"):
            await self._work(self.options.fake_reload_s)
        self.garbage &= self.options.fake_broken_reload

    async def _work(self, seconds: float) -> None:
        await asyncio.wait([self.dead], timeout=seconds)
        await asyncio.wait([self.step(), self.dead], return_when=asyncio.FIRST_COMPLETED)
        if self.dead.done():
            raise CoreDied

    async def _expect_idle(self, what: str) -> None:
        if requests := set(self.in_flight):
            _, left = await asyncio.wait(requests, timeout=CLOSE_GRACE_S)
            if left:
                self.gpus.violation(f"{what} with requests in flight: {len(left)}")
