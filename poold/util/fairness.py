"""Keeps long jobs on the event loop, such as reading a huge body, from slowing everybody's requests."""

import asyncio
from functools import lru_cache

# A request needs about this many turns of the loop until its first token.
_TURNS = 10
# On a loop that is full, the long jobs still get a step this often.
_LONGEST_S = 0.005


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
