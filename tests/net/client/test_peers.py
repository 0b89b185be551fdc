"""Which failures send a call on to the next manager."""

import pytest
from aiohttp import web

from poold.domain.errors import Code, PoolError
from poold.net.client.peers import IN_DOUBT, Network
from poold.net.server.api import error_reply, json_reply
from poold.wire import operations as ops
from poold.wire.messages import ByAlias
from tests.support.waiting import free_port


async def obliging(_):
    return json_reply({"message": "done"})


async def leaderless(_):
    return error_reply(PoolError(Code.MANAGER_UNAVAILABLE, "No manager leads."))


async def deposed_midway(_):
    return error_reply(PoolError(Code.MANAGER_UNAVAILABLE, f"No manager leads. {IN_DOUBT}", in_doubt=True))


async def dying(request):
    request.transport.close()
    return web.Response()


@pytest.fixture
async def managers(aiohttp_raw_server):
    """None stands for a manager that is not running."""
    network = Network(None, None)

    async def serving(*handlers):
        ports = [(await aiohttp_raw_server(each)).port if each else free_port() for each in handlers]
        return network.managers([f"http://127.0.0.1:{port}" for port in ports])

    yield serving
    await network.close()


async def test_a_change_that_was_not_made_goes_to_the_next_manager(managers):
    peer = await managers(None, leaderless, obliging)
    assert (await peer.call(ops.RESTART_MODEL, ByAlias("m"))).message == "done"


@pytest.mark.parametrize("first", [deposed_midway, dying])
async def test_a_change_in_doubt_is_not_made_again_unless_that_is_harmless(managers, first):
    assert (await (await managers(first, obliging)).call(ops.DEMAND, ByAlias("m"))).message == "done"
    peer = await managers(first, obliging)
    with pytest.raises(PoolError) as failure:
        await peer.call(ops.RESTART_MODEL, ByAlias("m"))
    assert failure.value.message.count(IN_DOUBT) == 1
    assert (await peer.call(ops.RESTART_MODEL, ByAlias("m"))).message == "done"


async def test_an_outage_is_told_in_the_same_words_each_time(managers):
    peer, messages = await managers(leaderless, None, leaderless), set()
    for _ in range(3):
        with pytest.raises(PoolError) as failure:
            await peer.call(ops.DEMAND, ByAlias("m"))
        messages.add(failure.value.message)
    [message] = messages
    assert (message.count("No manager leads."), message.count("connection refused")) == (1, 1)


async def test_doubt_is_a_field_and_does_not_depend_on_the_wording(managers):
    async def reworded(_):
        return error_reply(PoolError(Code.MANAGER_UNAVAILABLE, "Perhaps it was stored.", in_doubt=True))

    for first in (reworded, deposed_midway, dying):
        with pytest.raises(PoolError) as failure:
            await (await managers(first, obliging)).call(ops.RESTART_MODEL, ByAlias("m"))
        assert failure.value.in_doubt
