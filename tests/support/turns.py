"""An agent's request in each API, and a strict reading of the stream that answers it."""

import json
from collections import defaultdict

from attrs import Factory, define

CHAT, MESSAGES, RESPONSES = PATHS = "/v1/chat/completions", "/v1/messages", "/v1/responses"
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def agent_request(path, prompt="Hello", limit=1000, *, tools=True):
    messages, function = [{"role": "user", "content": prompt}], {"name": "write", "parameters": SCHEMA}
    request, tool = {
        CHAT: (
            {"messages": messages, "max_tokens": limit, "stream_options": {"include_usage": True}},
            {"type": "function", "function": function},
        ),
        MESSAGES: ({"messages": messages, "max_tokens": limit}, {"name": "write", "input_schema": SCHEMA}),
        RESPONSES: ({"input": messages, "max_output_tokens": limit}, {"type": "function", **function}),
    }[path]
    return request | ({"tools": [tool]} if tools else {})


@define
class AgentTurn:
    """All that a client can tell of a reply, but for its ids and for how it is divided into events."""

    reasoning: str = ""
    text: str = ""
    calls: list = Factory(list)
    """Each with its name and its arguments, as text."""
    ending: str = ""
    """"length", "call" or "stop"."""
    tokens: tuple = ()


def turn_in(path, events):
    """Fails unless the events are one valid stream."""
    assert not [each for each in events if each.get("error")], events[-1]
    return {CHAT: _chat_turn, MESSAGES: _messages_turn, RESPONSES: _responses_turn}[path](events)


def events_in(data):
    """Checks that each named event has its type's name."""
    events = []
    for event in data.decode().split("\n\n"):
        fields = dict(line.split(": ", 1) for line in event.splitlines())
        if fields.get("data", "[DONE]") != "[DONE]":
            events.append(json.loads(fields["data"]))
            assert fields.get("event") == events[-1].get("type")
    return events


def _chat_turn(events):
    turn, choices = AgentTurn(), [choice for each in events for choice in each["choices"]]
    assert len({(each["id"], each["object"]) for each in events}) == 1
    assert ["role" in each["delta"] for each in choices] == [True] + [False] * (len(choices) - 1)
    assert not any(each["finish_reason"] for each in choices[:-1])
    for delta in (each["delta"] for each in choices):
        turn.reasoning += delta.get("reasoning") or delta.get("reasoning_content") or ""
        turn.text += delta.get("content") or ""
        for call in delta.get("tool_calls") or ():
            if call.get("id"):
                turn.calls.append([call["function"]["name"], ""])
            assert call["index"] == len(turn.calls) - 1
            turn.calls[-1][1] += call["function"].get("arguments") or ""
    turn.ending = {"tool_calls": "call", "length": "length", "stop": "stop"}[choices[-1]["finish_reason"]]
    [usage] = [each["usage"] for each in events if each.get("usage")]
    turn.tokens = usage["prompt_tokens"], usage["completion_tokens"]
    assert usage["total_tokens"] == sum(turn.tokens)
    return turn


def _messages_turn(events):
    start, *inside, end, stop = events
    assert [each["type"] for each in (start, end, stop)] == ["message_start", "message_delta", "message_stop"]
    blocks, stopped = [], []
    for event in inside:
        assert event["index"] not in stopped
        if event["type"] == "content_block_start":
            assert event["index"] == len(blocks)
            blocks.append(defaultdict(str, event["content_block"]))
        elif event["type"] == "content_block_stop":
            stopped.append(event["index"])
        else:
            [(name, text)] = [each for each in event["delta"].items() if each[0] != "type"]
            block = blocks[event["index"]]
            assert block["type"] == {"partial_json": "tool_use", "signature": "thinking"}.get(name, name)
            block[name] += text
    assert sorted(stopped) == list(range(len(blocks)))
    assert all("signature" in each for each in blocks if each["type"] == "thinking")
    assert len({each["type"] for each in blocks}) == len(blocks), "a block was divided"
    usage = start["message"]["usage"] | end["usage"]
    return AgentTurn(
        "".join(each["thinking"] for each in blocks),
        "".join(each["text"] for each in blocks),
        [[each["name"], each["partial_json"]] for each in blocks if each["type"] == "tool_use"],
        {"tool_use": "call", "max_tokens": "length", "end_turn": "stop"}[end["delta"]["stop_reason"]],
        (sum(count for name, count in usage.items() if name.endswith("input_tokens")), usage["output_tokens"]),
    )


def _responses_turn(events):
    """llama.cpp gives no sequence numbers and no indexes, and its calls have no id but their call_id."""
    assert [each.get("sequence_number") for each in events] in (list(range(len(events))), [None] * len(events))
    assert len({each["response"]["id"] for each in events if "response" in each}) == 1
    assert [each["type"] for each in events].count("response.created") == 1
    texts, done = {}, {}
    for event in events:
        item = event.get("item", {})
        if not (key := event.get("item_id") or item.get("id") or item.get("call_id")):
            continue
        assert key not in done and (key in texts) == (event["type"] != "response.output_item.added")
        texts[key] = texts.get(key, "") + event.get("delta", "")
        assert event.get("output_index") in (None, list(texts).index(key))
        if event["type"].endswith(".done"):
            assert _text_of(item or event.get("part") or event) == texts[key]
        if event["type"] == "response.output_item.done":
            done[key] = item
    assert events[-1]["type"] in ("response.completed", "response.incomplete")
    response = events[-1]["response"]
    output, usage = response["output"], response["usage"]
    assert [(each["type"], _text_of(each)) for each in output] == [(done[key]["type"], texts[key]) for key in texts]
    assert len({each["type"] for each in output}) == len(output), "an item was divided"
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
    calls = [[each["name"], each["arguments"]] for each in output if each["type"] == "function_call"]
    return AgentTurn(
        *("".join(_text_of(each) for each in output if each["type"] == kind) for kind in ("reasoning", "message")),
        calls,
        "length" if response["status"] == "incomplete" else "call" if calls else "stop",
        (usage["input_tokens"], usage["output_tokens"]),
    )


def _text_of(value):
    return "".join(map(_text_of, value["content"])) if "content" in value else value.get("text", value.get("arguments"))
