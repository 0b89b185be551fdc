"""Kills the engine of a scripted model under the official clients' streams, and checks what each ends with."""

import asyncio
import json
import os
import signal

import anthropic

from tests.support.turns import CHAT, MESSAGES, PATHS, RESPONSES, agent_request, turn_in
from tests.support.waiting import until


class AgentStream:
    def __init__(self, node, model, path):
        self.path, self.events = path, []
        self._request = {"model": model} | agent_request(path)
        self.task = asyncio.create_task(
            {CHAT: self._chat, MESSAGES: self._messages, RESPONSES: self._respond}[path](node)
        )

    def has(self, words):
        return any(words in json.dumps(each) for each in self.events[::-1])

    async def _chat(self, node):
        async with node.openai() as client, client.chat.completions.stream(**self._request) as stream:
            async for event in stream:
                self.events += [event.chunk.to_dict()] if event.type == "chunk" else []
            message = (await stream.get_final_completion()).choices[0].message
        return message.content, [json.loads(each.function.arguments) for each in message.tool_calls]

    async def _messages(self, node):
        client = anthropic.AsyncAnthropic(base_url=node.url(), api_key="none", max_retries=0)
        async with client, client.messages.stream(**self._request) as stream:
            async for event in stream:
                # The client adds events of its own, and keeps changing the message that it has been sent.
                self.events += [json.loads(event.to_json(warnings=False))] if "_" in event.type else []
            _, text, call = (await stream.get_final_message()).content
        self.events = [each for each in self.events if each["type"] != "input_json"]
        return text.text, [call.input]

    async def _respond(self, node):
        async with node.openai() as client:
            async for event in await client.responses.create(**self._request, stream=True):
                self.events.append(event.to_dict(warnings=False))
        return event.response.output_text, [json.loads(event.response.output[-1].arguments)]


async def check_killed_streams(node, model, script, kills, timeout_s):
    """One kill finds each API's streams in their reasoning, their text and their call's arguments.

    The script's text must outlast a stream's start, and its arguments must also outlast its reasoning.
    """
    first_words, last_words = "Say:", script.text.split()[-1]

    async def start(until_words):
        streams = [AgentStream(node, model, path) for path in PATHS]
        await until(lambda: all(each.has(until_words) or each.task.done() for each in streams), timeout_s)
        return streams

    async def kill():
        os.kill((await node.instance(model))["pid"], signal.SIGKILL)

    calling, saying, thinking = await start(last_words), await start(first_words), await start("Think:")
    await kill()
    for streams, unsent in ((calling, "Write:"), (saying, last_words), (thinking, first_words)):
        assert not any(each.has(unsent) for each in streams), "the kill came too late"
    for _ in range(kills - 1):
        await node.instance_when(model, status="STARTING")
        lengths = [len(each.events) for each in saying]
        await until(
            lambda had=lengths: all(len(each.events) > n for each, n in zip(saying, had, strict=True)), timeout_s
        )
        await kill()

    for stream in (*calling, *saying, *thinking):
        assert await asyncio.wait_for(stream.task, timeout_s) == (script.text, [script.arguments])
        turn = turn_in(stream.path, stream.events)
        assert (turn.reasoning, turn.ending, turn.tokens[1]) == (script.reasoning, "call", len(script.tokens))
