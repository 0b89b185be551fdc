"""Agent frameworks continue stored responses on real vLLM."""

import signal

from tests.e2e.responses.frameworks import converse
from tests.support.commands import poold
from tests.support.real import CHAT

CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}}, "required": ["city"]}


async def test_conversations_with_tools_move_between_routers_and_outlast_a_restart(real, nodes):
    made = await real.post("/admin/keys", {"name": "frameworks"})
    try:
        second = await nodes("second", role="router", cluster={"managers": [real.url("manager")]})
        tool = {"name": "weather", "parameters": CITY}
        await converse(real, second, lambda: poold(real, "restart"), CHAT, made["key"], tool, "weather")
        await second.exit(signal.SIGTERM)
    finally:
        await real.call("DELETE", "/admin/keys/frameworks")
        await real.post("/admin/access/open")
