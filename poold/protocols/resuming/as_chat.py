"""A Messages request as the chat request that vLLM and llama.cpp make of it.

vLLM takes the beginning of an answer only in a chat request.
"""

import json
from collections.abc import Iterator
from typing import Any

from poold.protocols.base import Json, Unsound
from poold.protocols.resuming.chat import assistant_message

_TRANSLATED = ("system", "messages", "stop_sequences", "tools", "tool_choice", "thinking", "output_config", "metadata")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Claude Code begins its system prompt with this, and the engines leave it out.
_BILLING_LINE = "x-anthropic-billing-header"


def as_chat(request: Json) -> Json:
    # Many templates take only one system message, at the beginning.
    system = [request.get("system"), *(each["content"] for each in request["messages"] if each["role"] == "system")]
    texts = (block["text"] for content in system for block in _blocks(content))
    instructions = "".join(text for text in texts if not text.startswith(_BILLING_LINE))
    messages = [{"role": "system", "content": instructions}] if instructions else []
    messages += [each for turn in request["messages"] if turn["role"] != "system" for each in _messages(turn)]
    chat = {name: value for name, value in request.items() if name not in _TRANSLATED}
    chat |= {"messages": messages, "stream_options": {"include_usage": True}}
    if stop := request.get("stop_sequences"):
        chat["stop"] = stop
    if tools := request.get("tools"):
        chat["tools"] = [{"type": "function", "function": _function(each)} for each in tools]
    if tools and (choice := request.get("tool_choice")):
        named = {"type": "function", "function": {"name": choice.get("name")}}
        chat["tool_choice"] = _TOOL_CHOICES.get(choice["type"], named)
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    output = request.get("output_config") or {}
    if schema := (output.get("format") or {}).get("schema"):
        chat["response_format"] = {"type": "json_schema", "json_schema": {"name": "json_schema", "schema": schema}}
    if effort := output.get("effort"):
        chat["reasoning_effort"] = effort
    match request.get("thinking"):
        case {"type": "disabled"}:
            chat["reasoning_effort"] = "none"
        case {"type": "enabled", "budget_tokens": budget}:
            chat |= {"thinking_token_budget": budget, "thinking_budget_tokens": budget}
    return chat


def _function(tool: Json) -> Json:
    further: Json = {name: tool[name] for name in ("description", "strict", "defer_loading") if name in tool}
    return {"name": tool["name"], **further, "parameters": tool.get("input_schema")}


def _messages(turn: Json) -> Iterator[Json]:
    role, reasoning, parts, calls = turn["role"], "", [], []
    for block in _blocks(turn["content"]):
        match block["type"]:
            case "thinking" | "redacted_thinking":
                reasoning += block.get("thinking", "")
            case "tool_use":
                function = {"name": block["name"], "arguments": json.dumps(block.get("input") or {})}
                calls.append({"id": block["id"], "type": "function", "function": function})
            case "tool_result":
                yield from _result(block)
            case _:
                parts.append(_part(block))
    content = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or ""
    if role == "assistant":
        yield assistant_message(reasoning, content) | ({"tool_calls": calls} if calls else {})
    elif parts:
        yield {"role": role, "content": content}


def _result(block: Json) -> Iterator[Json]:
    parts = [_part(each) for each in _blocks(block.get("content"))]
    text = "\n".join(each["text"] for each in parts if "text" in each)
    yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}
    if images := [each for each in parts if "text" not in each]:
        yield {"role": "user", "content": images}


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _part(block: Json) -> Json:
    match block:
        case {"type": "text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"url": url}}:
            return {"type": "image_url", "image_url": {"url": url}}
        case {"type": "image", "source": {"media_type": kind, "data": data}}:
            return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}}
    raise Unsound(f"the request has a block of the type {str(block.get('type'))[:50]}")
