"""The middleware that poold gives vLLM. tests/real has it in vLLM itself, but with no model that has a WebSocket."""

import pytest

from poold.engines.vllm.guard.poold_guard import KEY_VARIABLE, RequireKey


@pytest.mark.parametrize(("kind", "refusal"), [("http", "http.response.start"), ("websocket", "websocket.close")])
@pytest.mark.parametrize("given", [None, b"", b"Bearer ", b"Bearer k", b"Bearer \xff", b"Bearer key"])
async def test_only_the_key_passes(monkeypatch, kind, refusal, given):
    async def send(message):
        sent.append(message["type"])

    async def app(scope, receive, send):
        await send({"type": "served"})

    monkeypatch.setenv(KEY_VARIABLE, "key")
    sent = []
    await RequireKey(app)({"type": kind, "headers": [] if given is None else [(b"authorization", given)]}, None, send)
    assert sent[0] == ("served" if given == b"Bearer key" else refusal)
