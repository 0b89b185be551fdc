"""What a worker reads in the body of a call."""

import asyncio
import json

import pytest

from poold.domain.endpoints import CHAT
from poold.domain.inference import Call
from poold.engines.client import model_in

LONG = json.dumps([{"role": "user", "content": '"model": "other", ' * 200_000}]).encode()


async def test_the_options_of_a_huge_body_are_found_once_while_the_loop_serves_others():
    call = Call(CHAT, b'{"model":"base","input":%b,"tool_choice":{"type":"f"},"model":"adapter"}' % LONG, b"")
    reading, turns = asyncio.create_task(call.options()), 0
    while not reading.done():
        turns += 1
        await asyncio.sleep(0)
    assert json.loads(reading.result()) == {"model": "adapter", "tool_choice": {"type": "f"}}
    assert turns > 20 and await call.options() is reading.result()


@pytest.mark.parametrize("body", [b"--boundary\r\n%b" % LONG, b'{"model":"m","input":%b' % LONG], ids=["form", "cut"])
async def test_a_huge_body_that_is_no_json_names_no_model(body):
    assert model_in(await Call(CHAT, body, b"").options()) == ""
