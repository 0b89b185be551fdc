"""Agent frameworks on a real llama-server, whose model thinks and calls a tool."""

import signal

import pytest

from tests.e2e.responses.frameworks import converse
from tests.support.programs import program
from tests.support.stand_ins.models.scripted_model import Script

KEY = "key-of-the-agents"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


@pytest.mark.slow
async def test_conversations_with_tools_and_reasoning_outlast_a_restart(nodes, tmp_path):
    server, script = program("llama-server", "run scripts/install-llama-cpp"), Script()
    tables = {"router": {"api_keys": [KEY]}, "cluster": {"token": nodes.TOKEN}}
    first = await nodes("first", llamacpp={"command": [server, "--threads", "1"]}, **tables)
    tables["cluster"] = tables["cluster"] | {"managers": [first.url("manager")]}
    await first.register("scripted", fake=False, model_path=str(script.write_gguf(tmp_path / "scripted.gguf")))
    second = await nodes("second", role="router", **tables)

    tool = {"name": "write", "parameters": SCHEMA}
    for items in await converse(first, second, lambda: first.restart(signal.SIGKILL), "scripted", KEY, tool):
        assert [each.content[0].text for each in items if each.type == "reasoning"] == [script.reasoning] * 3

    async with second.openai() as client:
        queued = await client.responses.create(model="scripted", input="Hello", background=True)
        events = [each async for each in await client.responses.retrieve(queued.id, stream=True)]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert events[-1].response.id == queued.id and events[-1].response.output_text.startswith(script.text)
