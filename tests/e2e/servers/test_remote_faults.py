"""The ways in which a remote service fails, on every API."""

import asyncio
import json
import time
from email.utils import formatdate

import pytest
from aiohttp import web

from tests.support.commands import poold
from tests.support.stand_ins.batch_files import Batch, lines
from tests.support.waiting import free_port, until

pytestmark = pytest.mark.slow

SAID = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": SAID, "max_tokens": 2},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
    "/v1/messages": {"messages": SAID, "max_tokens": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    "/v1/embeddings": {"input": "Hi"},
}
WORD = {"choices": [{"delta": {"content": "paid"}}]}
WHOLE = {"choices": [{"message": {"content": "paid"}}], "error": None}


def events(*items):
    text = "".join(f"{each}\n\n" if isinstance(each, str) else f"data: {json.dumps(each)}\n\n" for each in items)
    return web.Response(text=text, content_type="text/event-stream")


FAULTS = {
    "inside": (502, lambda: web.json_response({"error": {"code": 502, "message": "Down"}})),
    "listed": (429, lambda: web.json_response([{"error": {"status": "RESOURCE_EXHAUSTED"}}])),
    "page": (502, lambda: web.Response(text="<html>Sign in</html>", content_type="text/html")),
    "first": (429, lambda: events({"error": {"code": 429, "message": "Slow down"}})),
    "comment": (502, lambda: events(": PROCESSING", {"error": {"message": "Down"}})),
    "role": (502, lambda: events({"choices": [{"delta": {"role": "assistant", "content": ""}}]}, {"error": "Down"})),
    "overloaded": (502, lambda: events({"type": "message_start"}, {"type": "error", "error": {"type": "overloaded"}})),
    "created": (
        429,
        lambda: events(
            {"type": "response.created", "response": {"error": None}},
            {"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded"}}},
        ),
    ),
    "empty": (502, lambda: events(": PROCESSING", "data: [DONE]")),
    "key": (502, lambda: events({"type": "error", "error": {"type": "authentication_error"}})),
    "own": (400, lambda: events({"type": "error", "code": "context_length_exceeded", "message": "Too long"})),
}


class Moody:
    """A request's `user` names what it does."""

    def __init__(self):
        self.bodies, self.mood = [], None

    async def answer(self, request):
        self.bodies.append(body := await request.json())
        mood = self.mood or body.get("user")
        if mood in FAULTS:
            return FAULTS[mood][1]()
        if mood == "dated":
            return web.json_response({}, status=429, headers={"Retry-After": formatdate(time.time() + 90, usegmt=True)})
        if mood == "strict" and "stream_options" in body:
            return web.json_response({"detail": [{"loc": ["body", "stream_options"]}]}, status=422)
        if mood == "drops":
            request.transport.close()
        if mood == "stalls":
            await (reply := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
            await reply.write(events(WORD).body)
        await asyncio.sleep({"silent": 60, "stalls": 60, "slow": 2}.get(mood, 0))
        return events(WORD, "data: [DONE]") if body.get("stream") else web.json_response(WHOLE)


@pytest.fixture
async def service(aiohttp_server):
    made, app = Moody(), web.Application()
    app.router.add_post("/{path:.*}", made.answer)
    made.spec = {"engine": "remote", "url": str((await aiohttp_server(app)).make_url("/v1"))}
    return made


async def test_an_error_inside_a_success_and_a_silence_count_as_failures(nodes, service):
    models = {
        "alone": service.spec,
        "second": service.spec,
        "backed": service.spec | {"fallbacks": ["second", "local"]},
        "local": {"fake": True},
    }
    node = await nodes(models=models, worker={"hang_timeout_s": 1})
    for name in models:
        await node.running(name)

    async def check(path, stream, mood, status):
        body = ROUTES[path] | {"user": mood} | ({"stream": True} if stream else {})
        alone, backed = [await node.post(path, body | {"model": name}) for name in ("alone", "backed")]
        assert (alone.status, backed.status) == (status, 400 if status == 400 else 200), (path, stream, mood, backed)
        assert b"PROCESSING" not in backed.body

    ways = [(path, stream) for path in ROUTES for stream in {False, path != "/v1/embeddings"}]
    for mood, (status, _) in FAULTS.items():
        await asyncio.gather(*(check(*way, mood, status) for way in ways))
    slow = asyncio.create_task(node.chat("alone", user="slow", max_tokens=8000))
    await asyncio.gather(*(check(*way, "silent", 504) for way in ways))
    assert (await slow).text == "paid"
    stalled = await (await node.stream("backed", user="stalls")).rest()
    assert stalled.text == "paid" and "sent nothing for 1 s" in str(stalled.errors)
    assert (await (await node.stream("alone", user="strict")).rest()).text == "paid"
    assert (await node.chat("alone", user="strict", stream=True, stream_options={"include_usage": True})).status == 422
    assert 80 <= int((await node.chat("alone", user="dated")).headers["Retry-After"]) <= 90


@pytest.mark.parametrize("hosts", [1, 2])
async def test_a_call_that_a_service_takes_and_never_answers_is_charged(nodes, service, hosts):
    worker = {"hang_timeout_s": 1}
    node = await nodes(worker=worker) if hosts == 1 else (await nodes.cluster(1, worker=worker))[0]
    await node.register("local")
    moods = ("drops", "silent", "inside", "page")
    for mood in moods:
        await node.register(mood, fake=False, **service.spec, fallbacks=["local"], price={"output": 1e6})
    replies = await asyncio.gather(*(node.chat(mood, user=mood, max_tokens=2) for mood in moods))
    assert {each.status for each in replies} == {200}
    rows = (await node.get("/admin/usage"))["usage"]
    assert {row["model"]: row["requests"] for row in rows} == {"local": 4, "drops": 0, "silent": 0}
    assert all(row["prompt_tokens"] for row in rows)
    assert next(row["cost"] for row in rows if row["model"] == "silent") == 2


async def test_a_failing_service_is_shown_with_its_cause_until_it_answers(nodes, service):
    gone = {"engine": "remote", "url": f"http://127.0.0.1:{free_port()}/v1"}
    node = await nodes(models={"paid": service.spec, "gone": gone})
    await node.chat("paid", user="inside")
    assert not (await node.instance_when("paid", status="RUNNING"))["is_failing"]
    await node.chat("paid", user="key")
    await node.chat("gone")
    for name in ("paid", "gone"):
        await node.instance_when(name, is_failing=True)
    shown = (await poold(node, "status")).out
    assert shown.count("failing") == 2 and "refused the pool's access" in shown and "Cannot connect" in shown
    assert (await node.chat("paid")).text == "paid"
    await node.instance_when("paid", is_failing=False, error=None)

    async def told():
        events = (await node.get("/admin/events"))["events"]
        return [(each["model"], each["kind"]) for each in events if each["kind"].startswith("service")]

    async def has_all():
        return len(await told()) == 3

    await until(has_all)
    assert await told() == [("paid", "service_failing"), ("gone", "service_failing"), ("paid", "service_recovered")]


async def test_a_split_passes_over_the_models_that_cannot_serve_and_says_so(nodes, service):
    models = {name: {"fake": True, "fake_response": name} for name in ("up", "off")} | {"paid": service.spec}
    models["broken"] = {"engine": "command", "command": ["false", "{port}"], "memory_gib": 0}
    splits = {"m": {"targets": dict.fromkeys(models, 1)}}
    node = await nodes(models=models, splits=splits, worker={"crash_limit": 1})
    for name in ("up", "off", "paid"):
        await node.running(name)
    service.mood = "key"

    async def answers():
        return {each.text for each in await asyncio.gather(*(node.chat("m") for _ in range(30)))}

    assert await answers() == {"up", "off"}
    await node.admin("off", "stop")
    assert await answers() == {"up"}
    output, _ = await (await Batch.submit(node, lines(40))).results()
    assert len(output) == 40
    shown, events = (await poold(node, "status")).out, (await node.get("/admin/events"))["events"]
    skipped = {each["model"] for each in events if each["kind"] == "target_skipped"}
    assert skipped == {"off", "paid", "broken"}
    assert all(f"The target '{name}' of the split 'm' cannot serve" in shown for name in skipped)
    service.mood = None

    async def is_back():
        return "paid" in await answers()

    await until(is_back, every=0.5)


async def test_a_batch_moves_on_when_a_model_of_its_split_stops(nodes):
    models = {name: {"fake": True, "capacity": 2} for name in "ab"}
    node = await nodes(models=models, splits={"m": {"targets": {"a": 1, "b": 1}}})
    batch = await Batch.submit(node, lines(100, fake={"token_ms": 10}))
    await batch.has_done(1)
    await node.admin("b", "stop")
    assert len((await batch.results())[0]) == 100
