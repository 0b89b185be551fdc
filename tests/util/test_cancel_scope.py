import asyncio

import pytest

from poold.util.cancel_scope import CancelScope


async def forever(*scopes):
    if not scopes:
        await asyncio.Event().wait()
    with scopes[0]:
        try:
            await forever(*scopes[1:])
        except KeyError:
            return "handled inside"


async def started(work):
    task = asyncio.create_task(work)
    await asyncio.sleep(0)
    return task


async def test_the_error_comes_out_at_its_own_scope_and_code_inside_cannot_catch_it():
    outer, inner = CancelScope(), CancelScope()
    task = await started(forever(outer, inner))
    inner.cancel(KeyError())
    assert await task == "handled inside"

    outer, inner = CancelScope(), CancelScope()
    task = await started(forever(outer, inner))
    inner.cancel(KeyError("inner"))
    outer.cancel(KeyError("outer"))
    with pytest.raises(KeyError, match="outer"):
        await task


async def test_a_cancellation_of_the_task_wins():
    task = await started(forever(scope := CancelScope()))
    scope.cancel(KeyError())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_task_that_cancels_its_own_scope_is_hit_only_inside_it():
    scope = CancelScope()
    with scope:
        scope.cancel(KeyError())
    await asyncio.sleep(0.001)
    with pytest.raises(KeyError), scope:
        pytest.fail("A cancelled scope was entered.")

    scope = CancelScope()
    with pytest.raises(KeyError), scope:
        scope.cancel(KeyError())
        await forever()
    assert not asyncio.current_task().cancelling()
