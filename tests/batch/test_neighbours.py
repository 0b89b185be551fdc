"""No key's batches or files can stall another's, and a paid line is paid for once."""

import asyncio

import pytest
from aiohttp import web

from tests.support.stand_ins.batch_files import CHAT, Batch, line, lines, upload
from tests.support.waiting import free_port, until

ADMIN = {"admin_key": "admin-key"}


async def keys_of(node, *names):
    return [{"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name}))['key']}"} for name in names]


async def test_deep_waiting_or_failing_batches_do_not_hold_up_another_key(nodes):
    model = {"fake": True, "memory_gib": 16}
    models = {"m": model | {"always_on": True, "memory_gib": 2}, "used": model, "a": model, "b": model}
    node = await nodes(router=ADMIN, models=models, worker={"simulated_gpus": [24]}, batch={"quiet_s": 600})
    hog, other = await keys_of(node, "hog", "other")
    for name in models:
        await node.running(name)
    assert (await node.chat("used", headers=other)).status == 200
    waiting = await Batch.submit(node, "".join(line(name, name, "x" * 9_000_000) for name in "ab"), hog)
    await waiting.when(lambda batch: batch["status"] == "in_progress")

    def nested(depths):
        return "".join(line(depth, deep="HERE").replace('"HERE"', "[" * depth + "]" * depth) for depth in depths)

    depths = range(900, 1000)
    refused = (await (await Batch.submit(node, nested(depths), hog)).ended())["errors"]
    depths = depths[: refused["data"][0]["line"] - 1] if refused else depths
    deep = await Batch.submit(node, nested(depths), hog)
    assert len((await (await Batch.submit(node, lines(20), other)).results())[0]) == 20
    assert sum(map(len, await deep.results())) == len(depths) > 50
    assert (await waiting.get())["request_counts"] == {"total": 2, "completed": 0, "failed": 0}

    order = {"input_file_id": (await upload(node, "{}\n" * 100, hog))["id"], "endpoint": CHAT}
    failed = [Batch(node, await node.post("/v1/batches", order, headers=hog), hog) for _ in range(60)]
    assert len((await failed[-1].ended())["errors"]["data"]) == 100
    await failed[0].when(lambda batch: len(batch["errors"]["data"]) == 1)
    events = (await node.get("/admin/events?limit=1000"))["events"]
    assert sum(" of hog " in each["message"] for each in events) == 50


async def test_a_key_that_uploads_all_it_can_leaves_room_for_others_and_for_results(nodes):
    node = await nodes(router=ADMIN, models={"m": {"fake": True}}, batch={"max_total_gb": 1 / 1024})
    hog, other = await keys_of(node, "hog", "other")
    held = await Batch.submit(node, lines(30, fake={"hold_after": 1}), hog)
    for size in (100_000, 1000):
        while (reply := await upload(node, bytes(size), hog)).status == 200:
            pass
        assert reply.status == 413 and "its share of max_total_gb" in reply.message
    assert len((await (await Batch.submit(node, lines(100), other)).results())[0]) == 100
    await node.instance_when("m", batch_requests=30)
    await node.release("m")
    assert len((await held.results())[0]) == 30


class Paid:
    """It answers a call once it is open. A call with `user` "never" is never answered."""

    def __init__(self):
        self.calls = self.running = self.most = 0
        self.is_open = asyncio.Event()

    async def answer(self, request):
        body = await request.json()
        self.calls, self.running = self.calls + 1, self.running + 1
        self.most = max(self.most, self.running)
        try:
            await (asyncio.Event() if body.get("user") == "never" else self.is_open).wait()
        finally:
            self.running -= 1
        usage = {"prompt_tokens": 3, "completion_tokens": 5}
        return web.json_response({"choices": [{"message": {"content": "paid"}}], "usage": usage})


@pytest.fixture
async def paid(aiohttp_server):
    made, app = Paid(), web.Application()
    app.router.add_post("/{path:.*}", made.answer)
    made.spec = {"engine": "remote", "url": str((await aiohttp_server(app)).make_url("/v1")), "capacity": 32}
    yield made
    made.is_open.set()


async def charged(node):
    rows = (await node.get("/admin/usage"))["usage"]
    return tuple(sum(row[name] for row in rows) for name in ("requests", "completion_tokens"))


async def test_a_paid_line_gives_way_to_no_client_edit_or_restart(nodes, paid):
    node = await nodes()
    await node.register("m", fake=False, **paid.spec)
    batch = await Batch.submit(node, lines(30))
    await until(lambda: paid.calls == 30)
    clients = asyncio.gather(*(node.chat("m") for _ in range(10)))
    await node.instance_when("m", queued_requests=8)
    assert paid.most == 32
    assert (await node.call("PATCH", "/admin/models/m", {"headers": {"X-Version": "2"}})).status == 200
    paid.is_open.set()
    assert {each.text for each in await clients} == {"paid"} and len((await batch.results())[0]) == 30
    assert paid.calls == 40

    paid.is_open.clear()
    batch = await Batch.submit(node, lines(50))
    await until(lambda: paid.running)
    restart = asyncio.create_task(node.restart(15))
    await until(lambda: "Stopping once" in node.log)
    paid.is_open.set()
    await restart
    assert len((await batch.results())[0]) == 50
    assert (paid.calls, await charged(node)) == (90, (90, 450))


@pytest.mark.slow
async def test_a_cancelled_batch_pays_for_the_lines_that_ran_and_sends_no_others(nodes, paid):
    node, worker = await nodes.cluster(1, models={"m": paid.spec})
    batch = await Batch.submit(node, line("never", user="never") + lines(99))
    await until(lambda: paid.calls == 30)
    await node.post(f"/v1/batches/{batch.id}/cancel")
    await worker.instance_when("m", batch_requests=30)
    paid.is_open.set()
    output, errors = await batch.results()
    assert (len(output), paid.calls, errors["never"]["error"]["code"]) == (29, 30, "batch_cancelled")
    # The line that was given up is charged its max_tokens.
    assert await charged(node) == (30, 29 * 5 + 2)


async def test_lines_wait_for_a_service_that_is_unreachable(nodes, paid, aiohttp_server):
    port, app = free_port(), web.Application()
    node = await nodes(models={"m": paid.spec | {"url": f"http://127.0.0.1:{port}"}})
    batch = await Batch.submit(node, lines(40))
    await batch.when(lambda batch: "Cannot connect" in (batch["waiting_for"] or ""))
    paid.is_open.set()
    app.router.add_post("/{path:.*}", paid.answer)
    await aiohttp_server(app, port=port)
    assert (len((await batch.results())[0]), paid.calls) == (40, 40)
