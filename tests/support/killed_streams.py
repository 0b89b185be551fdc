"""Kills the engine of a scripted model under the official clients' streams, and checks what each ends with."""

import asyncio
import json
import os
import signal

import anthropic

from poold.util.tasks import ChangeSignal
from tests.support.turns import CHAT, MESSAGES, PATHS, RESPONSES, agent_request, turn_in


class AgentStream:
    def __init__(self, clients, model, path, changed):
        self.path, self.events, self.received = path, [], ""
        self._request = {"model": model} | agent_request(path)
        self._changed = changed
        ask = {CHAT: self._chat, MESSAGES: self._messages, RESPONSES: self._respond}[path]
        self.task = asyncio.create_task(ask(clients[path]))
        self.task.add_done_callback(lambda _: changed.announce())

    def _add(self, event):
        text = event.to_json(warnings=False)
        self.events.append(json.loads(text))
        self.received += text
        self._changed.announce()

    async def _chat(self, client):
        async with client.chat.completions.stream(**self._request) as stream:
            async for event in stream:
                if event.type == "chunk":
                    self._add(event.chunk)
            message = (await stream.get_final_completion()).choices[0].message
        return message.content, [json.loads(each.function.arguments) for each in message.tool_calls]

    async def _messages(self, client):
        async with client.messages.stream(**self._request) as stream:
            async for event in stream:
                # The client adds events of its own.
                if event.type.startswith(("message_", "content_block_")):
                    self._add(event)
            _, text, call = (await stream.get_final_message()).content
        return text.text, [call.input]

    async def _respond(self, client):
        async for event in await client.responses.create(**self._request, stream=True):
            self._add(event)
        return event.response.output_text, [json.loads(event.response.output[-1].arguments)]


async def check_killed_streams(node, model, script, kills, timeout_s):
    """One kill finds each API's streams in their reasoning, their text and their call's arguments.

    The script's text must outlast a stream's start, and its arguments must also outlast its reasoning.
    """
    changed, first_words, last_words = ChangeSignal(), "Say:", script.text.split()[-1]

    async def all_of(streams, condition):
        await changed.until(lambda: all(condition(each) or each.task.done() for each in streams))

    async def start(words):
        streams = [AgentStream(clients, model, path, changed) for path in PATHS]
        await all_of(streams, lambda each: words in each.received)
        return streams

    async def kill():
        os.kill(pid := (await node.instance(model))["pid"], signal.SIGKILL)
        return pid

    claude = anthropic.AsyncAnthropic(base_url=node.url(), api_key="none", max_retries=0)
    async with asyncio.timeout(timeout_s), node.openai() as gpt, claude:
        clients = {CHAT: gpt, MESSAGES: claude, RESPONSES: gpt}
        # A client builds its types when it first meets them, and the engine would run far ahead meanwhile.
        rehearsal = [each.task for each in await start(first_words)]
        for task in rehearsal:
            task.cancel()
        await asyncio.wait(rehearsal)
        calling, saying, thinking = await start(last_words), await start(first_words), await start("Think:")
        killed = await kill()
        for streams, unsent in ((calling, "Write:"), (saying, last_words), (thinking, first_words)):
            assert not any(unsent in each.received for each in streams), f"the kill came after {unsent}"
        for _ in range(kills - 1):
            await node.instance_when(model, pid=lambda pid, old=killed: pid not in (None, old))
            await all_of(thinking, lambda each: first_words in each.received)
            killed = await kill()
            assert not any(each.task.done() for each in thinking)

        for stream in (*calling, *saying, *thinking):
            assert await stream.task == (script.text, [script.arguments])
            turn = turn_in(stream.path, stream.events)
            assert (turn.reasoning, turn.ending, turn.tokens[1]) == (script.reasoning, "call", len(script.tokens))
