"""Kills the engine of a scripted model under the official clients' streams, and checks what each ends with."""

import asyncio
import json
import os
import signal
from contextlib import suppress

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

    The script's text should outlast a stream's start, and its arguments should also outlast its reasoning. On a busy
    machine, the engine may run past the place for a kill all the same. New streams are then started.
    """
    changed, first_words, last_words = ChangeSignal(), "Say:", script.text.split()[-1]

    async def all_of(streams, words):
        await changed.until(lambda: all(words in each.received or each.task.done() for each in streams))

    async def start(words):
        streams = [AgentStream(clients, model, path, changed) for path in PATHS]
        await all_of(streams, words)
        return streams

    async def abandon(streams):
        for each in streams:
            each.task.cancel()
        for each in streams:
            with suppress(asyncio.CancelledError):
                await each.task

    def are_before(streams, words):
        return not any(words in each.received or each.task.done() for each in streams)

    async def kills_in_time():
        pid = (await node.instance_when(model, status="RUNNING"))["pid"]
        calling, saying, thinking = await start(last_words), await start(first_words), await start("Think:")
        streams, left = [*calling, *saying, *thinking], kills
        if not all(map(are_before, (calling, saying, thinking), ("Write:", last_words, first_words))):
            await abandon(streams)
            return False
        while left and are_before(thinking, "Write:"):
            os.kill(pid, signal.SIGKILL)
            pid = (await node.instance_when(model, pid=lambda new, old=pid: new not in (None, old)))["pid"]
            left -= 1
            await all_of(thinking, first_words)
        for stream in streams:
            assert await stream.task == (script.text, [script.arguments])
            turn = turn_in(stream.path, stream.events)
            assert (turn.reasoning, turn.ending, turn.tokens[1]) == (script.reasoning, "call", len(script.tokens))
        return not left

    claude = anthropic.AsyncAnthropic(base_url=node.url(), api_key="none", max_retries=0)
    async with asyncio.timeout(timeout_s), node.openai() as gpt, claude:
        clients = {CHAT: gpt, MESSAGES: claude, RESPONSES: gpt}
        # A client builds its types when it first meets them, and the engine would run far ahead meanwhile.
        await abandon(await start(first_words))
        while not await kills_in_time():
            print("The engine was too far ahead.")
