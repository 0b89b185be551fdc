import asyncio
import threading

import pytest

from poold.util.threads import OneAtATime


async def test_no_call_begins_beside_one_that_is_stuck_though_its_caller_has_left():
    calls, may_end, began = OneAtATime(0.3), threading.Event(), []
    with pytest.raises(TimeoutError):
        await calls.run(may_end.wait)
    with pytest.raises(TimeoutError):
        await calls.run(began.append, "beside it")
    may_end.set()
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})
    with pytest.raises(ZeroDivisionError):
        await calls.run(divmod, 1, 0)
    assert not began
