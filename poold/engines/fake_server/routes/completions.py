"""OpenAI's chat and text completions. The `n` choices of a prompt are alike, as at temperature 0."""

import json
from collections.abc import Callable

from aiohttp import web

from ..errors import ApiError, CoreDied, Json
from ..job import Job, Piece, Script
from .call import VERSION, ApiCall, events, field, reply, whole

DEFAULT_COMPLETION_TOKENS = 16
FINGERPRINT = f"vllm-{VERSION}"


async def chat(request: web.Request) -> web.StreamResponse:
    call = await ApiCall.read(request)
    prompt, begun = call.chat_prompt(call.body.get("messages"))
    max_tokens = call.at_least_one("max_completion_tokens") or call.at_least_one("max_tokens")
    tool = call.tool_to_call(has_result=call.body["messages"][-1].get("role") == "tool")
    script = call.turn(prompt, begun, max_tokens, tool)
    # Like OpenAI, vLLM ends with "stop" when the caller named the tool.
    if tool and script.finish == "stop" and not isinstance(call.body.get("tool_choice"), dict):
        script = script._replace(finish="tool_calls")
    tool_call = {"id": f"chatcmpl-tool-{call.id}", "type": "function"}
    has_begun = has_answered = False

    def message(said: str, thought: str) -> Json:
        body: Json = {"role": "assistant", "content": said, "refusal": None, "reasoning": thought or None}
        if tool:
            function = {"name": tool, "arguments": said}
            body |= {"content": None, "tool_calls": [{**tool_call, "function": function}]}
        return {"message": body}

    def delta(piece: Piece) -> Json:
        if not piece.text:
            return {"delta": {}}
        if piece.is_reasoning:
            return {"delta": {"reasoning": piece.text}}
        if tool:
            return {"delta": {"tool_calls": [{"index": 0, "function": {"arguments": piece.text}}]}}
        return {"delta": {"content": piece.text}}

    def deltas(piece: Piece) -> list[Json]:
        nonlocal has_begun, has_answered
        # vLLM sends the role only with the first token.
        opening: list[Json] = [] if has_begun else [{"role": "assistant", "content": ""}]
        if tool and not piece.is_reasoning and not has_answered:
            opening.append({"content": None, "tool_calls": [{**tool_call, "index": 0, "function": {"name": tool}}]})
        has_begun, has_answered = True, not piece.is_reasoning
        return [*({"delta": each} for each in opening), delta(piece)]

    completion = Completion(call, "chatcmpl", [script])
    if completion.is_streamed:
        return await completion.stream("chat.completion.chunk", deltas)
    return await completion.at_once("chat.completion", message)


async def complete(request: web.Request) -> web.StreamResponse:
    call = await ApiCall.read(request)
    max_tokens = call.at_least_one("max_tokens") or DEFAULT_COMPLETION_TOKENS
    completion = Completion(call, "cmpl", [call.script(p, p, max_tokens) for p in call.texts("prompt")])
    if completion.is_streamed:
        return await completion.stream("text_completion", lambda piece: [{"text": piece.text}])
    return await completion.at_once("text_completion", lambda said, _: {"text": said})


class Completion:
    def __init__(self, call: ApiCall, id_prefix: str, scripts: list[Script]) -> None:
        self.is_streamed = call.get("stream", bool, False)
        self._call = call
        self._id = f"{id_prefix}-{call.id}"
        self._scripts = scripts
        self._n = call.at_least_one("n") or 1
        options: Json = call.get("stream_options", dict, {})
        if options and not self.is_streamed:
            raise ApiError(400, "Stream options can only be defined when `stream=True`.", "stream_options")
        self._usage_at_end = field(options, "include_usage", bool, False)
        self._usage_always = self._usage_at_end and field(options, "continuous_usage_stats", bool, False)

    async def at_once(self, kind: str, content: Callable[[str, str], Json]) -> web.Response:
        choices: list[Json] = []
        with self._call.job() as job:
            for script in self._scripts:
                said, thought, finish = await whole(job, script)
                for _ in range(self._n):
                    choices.append(_choice(len(choices), content(said, thought), finish))
        return reply(self._envelope(kind, choices, system_fingerprint=FINGERPRINT, usage=self._usage(job)))

    async def stream(self, kind: str, contents: Callable[[Piece], list[Json]]) -> web.StreamResponse:
        job = self._call.job()

        async def send(prompt: int, body: Json, finish: str | None = None) -> None:
            extra: Json = {"usage": self._usage(job)} if self._usage_always else {}
            if finish and not self._usage_at_end:
                extra["system_fingerprint"] = FINGERPRINT
            for index in range(prompt * self._n, (prompt + 1) * self._n):
                await stream.data(self._envelope(kind, [_choice(index, body, finish)], **extra))

        async with events(self._call.request) as stream:
            try:
                with job:
                    for prompt, script in enumerate(self._scripts):
                        async for piece in job.say(script):
                            *opening, last = contents(piece)
                            for each in opening:
                                await send(prompt, each)
                            await send(prompt, last, piece.finish)
                if self._usage_at_end:
                    usage = self._usage(job)
                    await stream.data(self._envelope(kind, [], usage=usage, system_fingerprint=FINGERPRINT))
            except CoreDied as error:
                # The one event that vLLM writes with spaces.
                await stream.write(f"data: {json.dumps(error.body())}\n\n".encode())
            await stream.write(b"data: [DONE]\n\n")
        return stream

    def _envelope(self, kind: str, choices: list[Json], **extra: object) -> Json:
        head = {"id": self._id, "object": kind, "created": self._call.created, "model": self._call.model}
        return {**head, "choices": choices, **extra}

    def _usage(self, job: Job) -> Json:
        prompt, generated = sum(script.prompt_tokens for script in self._scripts), job.generated * self._n
        return {"prompt_tokens": prompt, "total_tokens": prompt + generated, "completion_tokens": generated}


def _choice(index: int, content: Json, finish: str | None) -> Json:
    ending = {"finish_reason": finish, "stop_reason": None} if finish else {"finish_reason": None}
    return {"index": index, **content, "logprobs": None, **ending, "token_ids": None}
