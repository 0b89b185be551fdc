"""Anthropic's Messages API."""

from aiohttp import web

from ..errors import CoreDied, Json
from ..job import Script
from ..text import tokenize
from .call import ApiCall, events, invalid, reply, whole


async def create(request: web.Request) -> web.StreamResponse:
    call = await ApiCall.read(request)
    if not (max_tokens := call.at_least_one("max_tokens")):
        raise invalid("max_tokens", "present")
    script = call.script(*_prompt(call), max_tokens)
    if call.get("stream", bool, False):
        return await _stream(call, script)
    with call.job() as job:
        said, _, finish = await whole(job, script)
    return reply(_message(call, [{"type": "text", "text": said}], finish, _usage(script, job.generated)))


async def count_tokens(request: web.Request) -> web.Response:
    prompt, _ = _prompt(await ApiCall.read(request))
    count = len(tokenize(prompt))
    return reply({"input_tokens": count, "context_management": {"original_input_tokens": count}})


async def _stream(call: ApiCall, script: Script) -> web.StreamResponse:
    job = call.job()
    async with events(call.request) as stream:
        started, finish = False, None
        try:
            with job:
                async for piece in job.say(script):
                    if not started:
                        await stream.named("message_start", message=_message(call, [], None, _usage(script, 0)))
                        block = {"type": "text", "text": ""}
                        await stream.named("content_block_start", content_block=block, index=0)
                    started, finish = True, piece.finish
                    if piece.text:
                        delta = {"type": "text_delta", "text": piece.text}
                        await stream.named("content_block_delta", delta=delta, index=0)
        except CoreDied as error:
            await stream.named("error", error={"type": "internal_error", "message": str(error)})
            return stream
        await stream.named("content_block_stop", index=0)
        ending = {"stop_reason": _stop_reason(finish), "stop_sequence": None}
        await stream.named("message_delta", delta=ending, usage=_usage(script, job.generated))
        await stream.named("message_stop")
    return stream


def _prompt(call: ApiCall) -> tuple[str, str]:
    return call.chat_prompt(call.body.get("messages"), call.body.get("system"))


def _stop_reason(finish: str | None) -> str | None:
    return {"stop": "end_turn", "length": "max_tokens"}.get(finish or "")


def _usage(script: Script, generated: int) -> Json:
    return {"input_tokens": script.prompt_tokens, "output_tokens": generated}


def _message(call: ApiCall, content: list[Json], finish: str | None, usage: Json) -> Json:
    return {
        "id": f"chatcmpl-{call.id}",
        "type": "message",
        "role": "assistant",
        "content": content,
        "model": call.model,
        "stop_reason": _stop_reason(finish),
        "usage": usage,
    }
