"""Requests that reach dispatch with no HTTP client."""

import asyncio
import json

import pytest

from poold.domain.access import KeySpec
from poold.domain.endpoints import CHAT
from poold.domain.errors import Code
from poold.router.admission.body import JsonBody
from poold.router.dispatch.request import ReplyWriter, Request
from tests.support.inprocess import running_here
from tests.support.pool import say
from tests.support.waiting import until


class Collected(ReplyWriter):
    events = b""

    def write(self, events):
        self.events += b"".join(event.data for event in events)


def request(name, model="m", key=None, **fields):
    body = JsonBody(json.dumps({"model": model, "messages": say("Hello"), "max_tokens": 5, **fields}).encode(), CHAT)
    return Request(
        id=name, endpoint=CHAT, key=key or KeySpec(name="job"), body=body, began=asyncio.get_running_loop().time()
    )


def audited(node):
    entries = map(json.loads, (node.state_dir / "audit.jsonl").read_text().splitlines())
    return {entry["request_id"]: entry for entry in entries}


async def test_a_request_without_http_is_answered_counted_and_audited_like_any_other(nodes):
    node = nodes.make(models={"m": {"fake": True}})
    async with running_here(node) as daemon:
        await node.running("m")
        over_http = await node.chat("m", max_tokens=5, headers={"X-Request-Id": "http"})
        whole = await daemon.router.pipeline.dispatch(request("whole"), ReplyWriter())
        streamed = await daemon.router.pipeline.dispatch(request("streamed", stream=True), writer := Collected())
        usage = {row["key"]: row for row in (await node.get("/admin/usage"))["usage"]}

    assert json.loads(whole.answer.body)["choices"] == over_http["choices"]
    assert writer.events.endswith(b"data: [DONE]\n\n") and b'"usage"' not in writer.events
    prompt = over_http["usage"]["prompt_tokens"]
    assert [(each.prompt_tokens, each.completion_tokens) for each in (whole, streamed)] == [(prompt, 5)] * 2
    assert [usage["job"][name] for name in ("requests", "prompt_tokens", "completion_tokens")] == [2, 2 * prompt, 10]
    entries = audited(node)
    for name in ("whole", "streamed"):
        differing = {key for key, value in entries["http"].items() if entries[name][key] != value}
        assert differing - {"time", "ttft_s", "duration_s"} == {"request_id", "key", "client"}


async def test_refusals_are_outcomes_and_a_cancelled_request_is_still_audited(nodes):
    node = nodes.make(models={"m": {"fake": True}})
    async with running_here(node) as daemon:
        await node.running("m")
        dispatch, limited = daemon.router.pipeline.dispatch, KeySpec(name="slow", rpm=1, models=("m",))
        asked = [request("other", "x", limited), request("first", key=limited), request("second", key=limited)]
        outcomes = [await dispatch(each, ReplyWriter()) for each in asked]
        endless = request("left", stream=True, max_tokens=10_000, fake={"token_ms": 10})
        running = asyncio.create_task(dispatch(endless, writer := Collected()))
        await until(lambda: writer.events)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running

    assert [each.error and each.error.code for each in outcomes] == [Code.FORBIDDEN, None, Code.RATE_LIMIT_EXCEEDED]
    entries = audited(node)
    assert [entries[name]["status"] for name in ("other", "first", "second", "left")] == [403, 200, 429, 499]
    assert entries["left"]["completion_tokens"] > 0
