"""OpenAI's Responses API, without a store."""

from itertools import count

from aiohttp import web

from ..errors import ApiError, CoreDied, Json
from ..job import Job, Script
from .call import ApiCall, events, reply, whole

# For each type of item: the beginning of its id, and the name of its text in events.
_KINDS = {
    "message": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "function_call": ("fc", "function_call_arguments"),
}


async def respond(request: web.Request) -> web.StreamResponse:
    call = await ApiCall.read(request)
    if previous := call.get("previous_response_id", str, ""):
        raise ApiError(404, f"Response with id '{previous}' not found.", "response_id")
    given = call.body.get("input")
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else given
    last = messages[-1] if isinstance(messages, list) and messages and isinstance(messages[-1], dict) else {}
    # vLLM ignores these members here, and goes by the last item's status.
    goes_on = last.get("type", "message") == "message" and last.get("status") in ("in_progress", "incomplete")
    call.body = call.body | {"continue_final_message": goes_on, "add_generation_prompt": not goes_on}
    if last:
        messages = [each for each in messages or () if not isinstance(each, dict) or each.get("type") != "reasoning"]
    prompt, begun = call.chat_prompt(messages, call.body.get("instructions"))
    tool = call.tool_to_call(has_result=last.get("type") == "function_call_output")
    script = call.turn(prompt, begun, call.at_least_one("max_output_tokens"), tool)
    thinking, answer = _Item(call, "reasoning"), _Item(call, "function_call" if tool else "message", tool)
    if call.get("stream", bool, False):
        return await _stream(call, script, thinking, answer)
    with call.job() as job:
        answer.text, thinking.text, finish = await whole(job, script)
    return reply(_finished(call, script, job, [thinking, answer] if thinking.text else [answer], finish))


class _Item:
    def __init__(self, call: ApiCall, kind: str, tool: str | None = None) -> None:
        prefix, self.text_type = _KINDS[kind]
        self.id, self.kind, self.tool, self.text = f"{prefix}_{call.id}", kind, tool, ""
        self.logprobs: Json = {"logprobs": []} if kind == "message" else {}
        self._call_id = f"chatcmpl-tool-{call.id}"

    def part(self) -> Json:
        further: Json = {"annotations": [], "logprobs": None} if self.kind == "message" else {}
        return {"text": self.text, "type": self.text_type} | further

    def as_json(self, status: str = "completed") -> Json:
        head = {"id": self.id, "status": status, "type": self.kind}
        if self.tool:
            return head | {"call_id": self._call_id, "name": self.tool, "arguments": self.text}
        further: Json = {"role": "assistant"} if self.kind == "message" else {"summary": []}
        return head | further | {"content": [self.part()] if status == "completed" else []}


async def _stream(call: ApiCall, script: Script, thinking: _Item, answer: _Item) -> web.StreamResponse:
    job, numbers, items, finish = call.job(), count(), list[_Item](), None

    async def send(name: str, /, **fields: object) -> None:
        await stream.named(f"response.{name}", sequence_number=next(numbers), **fields)

    async def send_inside(name: str, /, **fields: object) -> None:
        place = {} if items[-1].tool else {"content_index": 0}
        await send(name, item_id=items[-1].id, output_index=len(items) - 1, **place, **fields)

    async def begin(item: _Item) -> None:
        await send("output_item.added", output_index=len(items), item=item.as_json("in_progress"))
        items.append(item)
        if not item.tool:
            await send_inside("content_part.added", part=item.part())

    async def end(item: _Item) -> None:
        if item.tool:
            await send_inside(f"{item.text_type}.done", arguments=item.text, name=item.tool)
        else:
            await send_inside(f"{item.text_type}.done", text=item.text, **item.logprobs)
            await send_inside("content_part.done", part=item.part())
        await send("output_item.done", output_index=len(items) - 1, item=item.as_json())

    async with events(call.request) as stream:
        try:
            with job:
                await send("created", response=_begun(call))
                await send("in_progress", response=_begun(call))
                async for piece in job.say(script):
                    item, finish = thinking if piece.is_reasoning else answer, piece.finish
                    if item not in items:
                        if items:
                            await end(items[-1])
                        await begin(item)
                    item.text += piece.text
                    if piece.text:
                        await send_inside(f"{item.text_type}.delta", delta=piece.text, **item.logprobs)
        except CoreDied:
            if call.request.transport:
                call.request.transport.close()
            return stream
        await end(items[-1])
        await send("completed", response=_finished(call, script, job, items, finish))
    return stream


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


def _finished(call: ApiCall, script: Script, job: Job, items: list[_Item], finish: str | None) -> Json:
    return _begun(call) | {
        "incomplete_details": {"reason": "max_output_tokens"} if finish == "length" else None,
        "output": [each.as_json() for each in items],
        "status": "incomplete" if finish == "length" else "completed",  # vLLM hides an abort.
        "usage": {
            "input_tokens": script.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": job.generated,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": script.prompt_tokens + job.generated,
        },
    }
