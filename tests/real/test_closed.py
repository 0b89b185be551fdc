"""Another user of the host can call no route of real vLLM."""

import re

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.support.commands import poold
from tests.support.real import EMBED, START_TIMEOUT_S
from tests.support.stand_ins.stranger import DENIED, as_stranger


@pytest.mark.both_builds
async def test_another_user_is_refused_on_every_route_on_a_socket_and_on_a_port(real):
    async def start_again(on_socket):
        real.write_config(worker={"engine_sockets": on_socket})
        await poold(real, "reload")
        await real.admin(EMBED, "sleep", {"level": 3})
        assert (await real.post("/v1/embeddings", {"model": EMBED, "input": "Hello"})).status == 200
        return (await real.running(EMBED, timeout=START_TIMEOUT_S))["instances"][0]

    log = "".join(path.read_text(errors="replace") for path in real.state_dir.glob("logs/*.log"))
    listed = set(re.findall(r"Route: (/\S*), Methods: ([A-Z, ]+)", log))
    routes = [f"{method} {path}" for path, methods in listed for method in methods.replace(",", " ").split()]
    assert {"POST /sleep", "POST /collective_rpc", "GET /health", "POST /v1/chat/completions"} <= set(routes)
    routes += ["OPTIONS /sleep", "GET /metrics", "GET /unknown"]
    assert set((await as_stranger(real, EMBED, routes)).values()) == {DENIED}

    try:
        instance = await start_again(on_socket=False)
        assert "from the standby" in (await real.events("started"))[-1]["message"]
        assert set((await as_stranger(real, EMBED, routes)).values()) == {401}
        assert await as_stranger(real, EMBED, ["WEBSOCKET /v1/realtime"]) == {"WEBSOCKET /v1/realtime": 403}
        with pytest.raises(InvalidStatus) as refusal:
            await connect(f"ws{real.url()[4:]}/v1/realtime?model={EMBED}", proxy=None)
        assert b"serves no WebSocket at /v1/realtime" in refusal.value.response.body
        assert (await real.admin(EMBED, "sleep", {"level": 1}))["level"] == 1
        key = real.engine_key(instance["port"])["Authorization"].split()[1]
        assert key not in "".join(path.read_text(errors="replace") for path in real.state_dir.glob("logs/*.log"))
    finally:
        await start_again(on_socket=True)
