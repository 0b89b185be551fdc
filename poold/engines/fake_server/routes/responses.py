"""OpenAI's Responses API, without a store."""

from itertools import count

from aiohttp import web

from ..errors import ApiError, CoreDied, Json
from ..job import Job, Script
from .call import ApiCall, events, reply, whole


async def respond(request: web.Request) -> web.StreamResponse:
    call = await ApiCall.read(request)
    if previous := call.get("previous_response_id", str, ""):
        raise ApiError(404, f"Response with id '{previous}' not found.", "response_id")
    given = call.body.get("input")
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    prompt, begun = call.chat_prompt(messages, call.body.get("instructions"))
    script = call.script(prompt, begun, call.at_least_one("max_output_tokens"))
    if call.get("stream", bool, False):
        return await _stream(call, script)
    with call.job() as job:
        said, _, finish = await whole(job, script)
    return reply(_finished(call, script, job, said, finish))


async def _stream(call: ApiCall, script: Script) -> web.StreamResponse:
    job, numbers = call.job(), count()
    place = {"item_id": f"msg_{call.id}", "content_index": 0, "output_index": 0}

    async def send(name: str, **fields: object) -> None:
        await stream.named(f"response.{name}", sequence_number=next(numbers), **fields)

    async with events(call.request) as stream:
        texts: list[str] = []
        finish = None
        try:
            with job:
                await send("created", response=_begun(call))
                await send("in_progress", response=_begun(call))
                async for piece in job.say(script):
                    if not texts:
                        await send("output_item.added", output_index=0, item=_item(call, None))
                        await send("content_part.added", **place, part=_part(""))
                    texts.append(piece.text)
                    finish = piece.finish
                    if piece.text:
                        await send("output_text.delta", **place, delta=piece.text, logprobs=[])
        except CoreDied:
            if call.request.transport:
                call.request.transport.close()
            return stream
        said = "".join(texts)
        await send("output_text.done", **place, text=said, logprobs=[])
        await send("content_part.done", **place, part=_part(said))
        await send("output_item.done", output_index=0, item=_item(call, said))
        await send("completed", response=_finished(call, script, job, said, finish))
    return stream


def _part(said: str) -> Json:
    return {"annotations": [], "text": said, "type": "output_text", "logprobs": None}


def _item(call: ApiCall, said: str | None) -> Json:
    return {
        "id": f"msg_{call.id}",
        "content": [] if said is None else [_part(said)],
        "role": "assistant",
        "status": "in_progress" if said is None else "completed",
        "type": "message",
    }


def _begun(call: ApiCall) -> Json:
    return {
        "id": f"resp_{call.id}",
        "created_at": call.created,
        "incomplete_details": None,
        "model": call.model,
        "object": "response",
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "none",
        "tools": [],
        "status": "in_progress",
        "usage": None,
    }


def _finished(call: ApiCall, script: Script, job: Job, said: str, finish: str | None) -> Json:
    return _begun(call) | {
        "incomplete_details": {"reason": "max_output_tokens"} if finish == "length" else None,
        "output": [_item(call, said)],
        "status": "incomplete" if finish == "length" else "completed",  # vLLM hides an abort.
        "usage": {
            "input_tokens": script.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": job.generated,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": script.prompt_tokens + job.generated,
        },
    }
