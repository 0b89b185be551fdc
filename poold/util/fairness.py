"""How requests and long jobs, such as reading a huge body, take turns on the event loop."""

import asyncio
import types
from collections.abc import Generator
from functools import lru_cache

# A request needs about this many turns of the loop until its first token.
_TURNS = 12
# On a loop that is full, the long jobs still get a step this often.
_LONGEST_S = 0.005


@types.coroutine
def keep_in_step() -> Generator[None, None, None]:
    """Let the other requests that are ready come this far, before any goes on.

    Code that runs for one request after the other stays in the CPU's caches, which makes it much cheaper.
    """
    yield


async def make_way() -> None:
    """Call it between the steps of a long job. The jobs take turns, and a whole request fits between two steps.

    After a plain `sleep(0)`, a request would wait for a step of every job in each of its turns.
    """
    loop = asyncio.get_running_loop()
    async with _line_of(loop):
        until = loop.time() + _LONGEST_S
        for _ in range(_TURNS):
            await asyncio.sleep(0)
            if loop.time() > until:
                break


@lru_cache(maxsize=1)
def _line_of(_: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
