"""Streams that real engines have sent are cut at every event, and continued with what those engines sent for the rest.

To record them again, serve the model of `scripted_model.py` as "m", and set RECORD to a build's name and its URL:
`RECORD="llama.cpp http://127.0.0.1:8080"`.
"""

import asyncio
import json
import os
import re
import urllib.request
from collections import Counter
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from poold.config.schema import RouterConfig
from poold.domain.access import KeySpec
from poold.domain.endpoints import CHAT
from poold.domain.errors import PoolError
from poold.domain.inference import Answer, UpstreamFailed, Usage
from poold.engines.rules import EngineRules
from poold.protocols import sse
from poold.protocols.base import Sent, Unsound
from poold.protocols.openai import OpenAi
from poold.protocols.registry import ENDPOINTS
from poold.protocols.resuming.as_chat import as_chat
from poold.router.admission.body import JsonBody
from poold.router.dispatch.progress import Progress
from poold.router.dispatch.request import ReplyWriter, Request
from poold.router.stages.base import Context
from poold.router.stages.resume import Resume, Transcribe
from poold.wire.routes import Route
from tests.support.stand_ins.agents import claude_code
from tests.support.stand_ins.models.scripted_model import Script
from tests.support.turns import PATHS, RESPONSES, agent_request, events_in, turn_in

BUILDS = {"vllm-0.32": "vllm", "vllm-0.36": "vllm", "llama.cpp": "llamacpp"}
FOLDER = Path(__file__).parents[1] / "fixtures" / "streams"
SCRIPT = Script()
# One reply ends with its call, and one reaches its limit in the text.
LIMITS = 100, 7
every_stream = pytest.mark.parametrize(("build", "path"), [(build, path) for build in BUILDS for path in PATHS])


@cache
def recording(build):
    file = FOLDER / f"{build}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def reply_to(build, path, body):
    key = path + " " + re.sub("_[0-9a-f]{16}", "", json.dumps(json.loads(body), sort_keys=True))
    name, _, url = os.environ.get("RECORD", "").partition(" ")
    if name == build and key not in recording(build):
        with urllib.request.urlopen(
            urllib.request.Request(url + path, body, {"Content-Type": "application/json"})
        ) as got:
            recording(build)[key] = got.read().decode()
        (FOLDER / f"{build}.json").write_text(json.dumps(recording(build), indent=0, sort_keys=True) + "\n")
    return recording(build)[key].encode()


class Receiver(ReplyWriter):
    received = b""

    def write(self, events):
        self.received += b"".join(each.data for each in events)


class Exchange:
    """One request through the two stages. `cuts` has the numbers of events after which its streams break."""

    def __init__(self, build, path, cuts=(), *, limit=100, at_once=1, then=lambda reply: reply, **fields):
        self._build, self._cuts, self._at_once, self._then = build, list(cuts), at_once, then
        self.lengths, self.client = [], Receiver()
        endpoint = next(each for each in ENDPOINTS if each.path == path)
        asked = {"model": "m", "stream": True} | agent_request(path, limit=limit) | fields
        route, body = Route(alias="m", engine=BUILDS[build]), JsonBody(sse.json_of(asked), endpoint)
        self._request = Request(
            id="r", endpoint=endpoint, key=KeySpec(name="k"), began=0, body=body, model="m", route=route
        )

    def turn(self):
        turn = turn_in(self._request.endpoint.path, events_in(asyncio.run(self._run())))
        assert (self.used.prompt_tokens, self.used.completion_tokens) == turn.tokens
        return turn

    async def _run(self):
        parts = dict.fromkeys(("table", "leases", "backends", "manager", "tasks"))
        context = Context(config=RouterConfig, **parts)
        self._resume, transcribe = Resume(context, self._engine), Transcribe(context, self._retrying)
        self.progress = progress = Progress(self._request, self.client, context.now)
        self.used = progress.used(await transcribe.handle(self._request, progress))
        assert transcribe.room.left == transcribe.room.limit
        return self.client.received

    async def _retrying(self, request, sink):
        while True:
            try:
                return await self._resume.handle(request, sink)
            except UpstreamFailed:
                if sink.progress.has_begun:
                    request = replace(request, continuation=await sink.continuation())

    async def _engine(self, request, sink):
        reply = reply_to(self._build, request.endpoint.path, request.body.data)
        reply = self._then(reply) if self.lengths else reply
        if not (reply and json.loads(request.body.data)["stream"]):
            return Answer(200 if reply else 400, b"", reply, 0)
        events = [request.protocol.read_event(each) for each in sse.Framer().feed(reply)]
        self.lengths.append(len(events))
        sent = events[: self._cuts.pop(0)] if self._cuts else events
        sink.attach(None)
        for at in range(0, len(sent), self._at_once):
            sink.write(sent[at : at + self._at_once])
        if len(sent) < len(events):
            raise UpstreamFailed("The connection broke.")
        return Answer(200, b"", None, 0)


def comparable(turn, build, path):
    """llama.cpp calls a response complete that has reached its limit."""
    return evolve(turn, ending="") if (build, path) == ("llama.cpp", RESPONSES) else turn


@every_stream
@pytest.mark.parametrize("limit", LIMITS)
def test_a_stream_that_is_cut_at_any_event_is_the_same_to_its_client(build, path, limit):
    whole = (uncut := Exchange(build, path, limit=limit)).turn()
    assert uncut.client.received == reply_to(build, path, uncut._request.body.data)
    calls = [["write", json.dumps(SCRIPT.arguments)]] if limit == 100 else []
    assert (whole.reasoning, whole.text[:9], whole.calls) == (SCRIPT.reasoning, SCRIPT.text[:9], calls)
    for cut in range(uncut.lengths[0]):
        resumed = Exchange(build, path, [cut], limit=limit).turn()
        assert comparable(resumed, build, path) == comparable(whole, build, path), f"after {cut} events"


@every_stream
@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.integers(0, 25), min_size=2, max_size=4), st.sampled_from(LIMITS), st.integers(1, 4))
def test_so_is_one_that_is_cut_again_and_again(build, path, cuts, limit, at_once):
    whole, resumed = (Exchange(build, path, each, limit=limit, at_once=at_once).turn() for each in ([], cuts))
    assert comparable(resumed, build, path) == comparable(whole, build, path)


def cut_after(build, path, words):
    events = sse.Framer().feed(reply_to(build, path, Exchange(build, path)._request.body.data))
    return [next(at for at, each in enumerate(events, 1) if words.encode() in each)]


@every_stream
def test_reasoning_that_takes_another_way_is_left_out_and_the_answer_is_whole(build, path):
    cuts = cut_after(build, path, "think1")
    turn = Exchange(build, path, cuts, then=lambda reply: reply.replace(b"think1", b"ponder")).turn()
    assert "ponder" not in turn.reasoning and turn.reasoning.startswith("Think: think1.")
    assert evolve(turn, reasoning=SCRIPT.reasoning) == Exchange(build, path).turn()


@every_stream
def test_an_engine_that_takes_no_begun_answer_must_write_the_same_text_again(build, path):
    def refusing(reply):
        return b"" if reply.startswith(b"{") else reply

    cuts = cut_after(build, path, "say1")
    assert Exchange(build, path, cuts, then=refusing).turn() == Exchange(build, path).turn()
    for wrong in (b"else", b""):
        exchange = Exchange(build, path, cuts, then=lambda reply, to=wrong: re.sub(rb" say\d\.", to, refusing(reply)))
        with pytest.raises(PoolError, match=r"cannot be resumed, since the next engine wrote (another|a shorter) text"):
            exchange.turn()
        assert b"else" not in exchange.client.received and b"Write" not in exchange.client.received


@every_stream
def test_an_engine_that_ignores_the_begun_answer_and_thinks_anew_ends_the_stream(build, path):
    def anew(reply):
        asked = RESPONSES if path == RESPONSES else PATHS[0]
        return reply if reply.startswith(b"{") else reply_to(build, asked, Exchange(build, asked)._request.body.data)

    with pytest.raises(PoolError, match="began a new answer"):
        Exchange(build, path, cut_after(build, path, "say1"), then=anew).turn()


@pytest.mark.parametrize(("growth", "is_whole"), [(0, True), (9, False)], ids=["dropped", "closed"])
def test_an_engine_that_ignores_the_begun_answer_and_writes_anew_is_found_out(growth, is_whole):
    words = ["It", " was", " a", " dark", " and", " stormy", " night"]
    events = [sse.event_of({"id": "1", "choices": [{"delta": {"content": each}}]}) for each in words]
    sent = Sent([OpenAi().read_event(each) for each in (sse.event_of({"id": "1"}), *events[:6])], Counter(text=6))
    rest = OpenAi().continuation(CHAT, {"messages": [{"role": "user", "content": "Hello"}]}, sent, EngineRules)

    async def measure(body):
        return Usage(5 + growth * (len(body["messages"]) - 1), 1)

    asyncio.run(rest.request(measure))
    with nullcontext() if is_whole else pytest.raises(Unsound, match="began a new answer"):
        assert [data for each in events for data in rest.splice(OpenAi().read_event(each))] == events[6:]


def test_a_call_that_is_held_back_is_charged_if_the_stream_ends_there():
    exchange = Exchange("llama.cpp", PATHS[0], cut_after("llama.cpp", PATHS[0], "write2"), then=lambda _: b"")
    with pytest.raises(PoolError):
        exchange.turn()
    assert b"Write" not in exchange.client.received
    assert exchange.progress.used().completion_tokens >= SCRIPT.thinks + SCRIPT.says + SCRIPT.writes


def test_an_agents_messages_request_becomes_a_chat():
    request, _ = claude_code("m", "session")
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    request["messages"][-1]["content"][0]["content"] = [{"type": "text", "text": "a.py"}, picture]
    request["messages"][-2]["content"].insert(0, {"type": "thinking", "thinking": "Hm.", "signature": ""})
    chat = as_chat(request | {"cache_salt": "salt", "stop_sequences": ["."], "tool_choice": {"type": "any"}})
    call = {"id": "call_0", "type": "function", "function": {"name": "Bash", "arguments": '{"command": "ls"}'}}
    assert chat["messages"] == [
        {"role": "system", "content": "You work on code.Linux."},
        {"role": "user", "content": "List the files."},
        {"role": "assistant", "content": "", "reasoning": "Hm.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_0", "content": "a.py"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]},
    ]
    kept = [chat[name] for name in ("cache_salt", "stop", "tool_choice", "reasoning_effort")]
    assert (kept, chat["tools"][0]["function"]["name"]) == (["salt", ["."], "required", "high"], "Bash")
    with pytest.raises(Unsound, match="document"):
        as_chat({"messages": [{"role": "user", "content": [{"type": "document"}]}]})
