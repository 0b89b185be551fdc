"""Anthropic's Messages API."""

import json
from contextlib import suppress

from aiohttp import web

from ..errors import CoreDied, Json
from ..job import Script
from ..text import tokenize
from .call import ApiCall, events, invalid, reply, whole


async def create(request: web.Request) -> web.StreamResponse:
    call = await ApiCall.read(request)
    if not (max_tokens := call.at_least_one("max_tokens")):
        raise invalid("max_tokens", "present")
    prompt, begun = _prompt(call)
    last = call.body["messages"][-1].get("content")
    has_result = isinstance(last, list) and any(block.get("type") == "tool_result" for block in last)
    tool = call.tool_to_call(has_result=has_result)
    script = call.turn(prompt, begun, max_tokens, tool)
    if call.get("stream", bool, False):
        return await _stream(call, script, tool)
    with call.job() as job:
        said, thought, finish = await whole(job, script)
    content = [*([_thinking(thought) | {"signature": call.id}] if thought else []), _answer(call, tool, said)]
    return reply(_message(call, content, _stop_reason(finish, tool), _usage(script, job.generated)))


async def count_tokens(request: web.Request) -> web.Response:
    prompt, _ = _prompt(await ApiCall.read(request))
    count = len(tokenize(prompt))
    return reply({"input_tokens": count, "context_management": {"original_input_tokens": count}})


async def _stream(call: ApiCall, script: Script, tool: str | None) -> web.StreamResponse:
    job, blocks, finish = call.job(), list[Json](), None

    async def add(kind: str, **members: str) -> None:
        await stream.named("content_block_delta", delta={"type": f"{kind}_delta", **members}, index=len(blocks) - 1)

    async def stop_block() -> None:
        if blocks[-1]["type"] == "thinking":
            await add("signature", signature=call.id)
        await stream.named("content_block_stop", index=len(blocks) - 1)

    async with events(call.request) as stream:
        try:
            with job:
                async for piece in job.say(script):
                    block, finish = _thinking("") if piece.is_reasoning else _answer(call, tool, ""), piece.finish
                    if block not in blocks:
                        start = _message(call, [], None, _usage(script, 0))
                        await (stop_block() if blocks else stream.named("message_start", message=start))
                        await stream.named("content_block_start", content_block=block, index=len(blocks))
                        blocks.append(block)
                    if piece.text and block["type"] == "tool_use":
                        await add("input_json", partial_json=piece.text)
                    elif piece.text:
                        await add(block["type"], **{block["type"]: piece.text})
        except CoreDied as error:
            await stream.named("error", error={"type": "internal_error", "message": str(error)})
            return stream
        await stop_block()
        ending = {"stop_reason": _stop_reason(finish, tool), "stop_sequence": None}
        await stream.named("message_delta", delta=ending, usage=_usage(script, job.generated))
        await stream.named("message_stop")
    return stream


def _thinking(thought: str) -> Json:
    return {"type": "thinking", "thinking": thought}


def _answer(call: ApiCall, tool: str | None, said: str) -> Json:
    if not tool:
        return {"type": "text", "text": said}
    block: Json = {"type": "tool_use", "id": f"chatcmpl-tool-{call.id}", "name": tool, "input": {}}
    with suppress(ValueError):
        block["input"] = json.loads(said)
    return block


def _prompt(call: ApiCall) -> tuple[str, str]:
    return call.chat_prompt(call.body.get("messages"), call.body.get("system"))


def _stop_reason(finish: str | None, tool: str | None) -> str | None:
    return {"stop": "tool_use" if tool else "end_turn", "length": "max_tokens"}.get(finish or "")


def _usage(script: Script, generated: int) -> Json:
    return {"input_tokens": script.prompt_tokens, "output_tokens": generated}


def _message(call: ApiCall, content: list[Json], stop_reason: str | None, usage: Json) -> Json:
    return {
        "id": f"chatcmpl-{call.id}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "model": call.model,
        "stop_reason": stop_reason,
        "usage": usage,
    }
