"""Large bodies and replies stay within max_queued_mb, and the right request makes way."""

import asyncio
import gzip
import json
from pathlib import Path

import pytest

from tests.support.waiting import until

MB = 1 << 20
NARROW = {"fake": True, "capacity": 1}


def peak_mb(node):
    status = Path(f"/proc/{node.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def body(model, mb, **fields):
    return json.dumps({"model": model, "prompt": "Hi", "padding": "x" * int(mb * MB), **fields}).encode()


async def pieces(data):
    for at in range(0, len(data), MB):
        yield data[at : at + MB]


async def key(node, name, **fields):
    return {"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name, **fields}))['key']}"}


async def held_bytes(node):
    page = (await node.get("/metrics", role="worker")).body.decode()
    return next(float(line.split()[1]) for line in page.splitlines() if line.startswith("poold_held_bytes"))


async def test_refused_bodies_are_let_go(nodes):
    node = await nodes(models={"m": NARROW})
    limited, before = await key(node, "limited", rpm=1), peak_mb(node)
    await node.chat("m", headers=limited)
    for data, status in ((body("m", 30), 429), (body("unknown", 30), 404), (body("m", 30)[:-1], 400)):
        for _ in range(5):
            assert (await node.post("/v1/completions", data=pieces(data), headers=limited)).status == status
    assert peak_mb(node) - before < 120 and await held_bytes(node) == 0


@pytest.mark.parametrize("sent", ["whole", "in chunks", "compressed"])
async def test_many_large_bodies_at_once_stay_within_the_budget(nodes, sent):
    node = await nodes(router={"max_queued_mb": 40}, models={"m": NARROW, "other": NARROW})
    holder, before = await node.stream("m", fake={"hold_after": 1}), peak_mb(node)
    data = gzip.compress(body("m", 12), 1) if sent == "compressed" else body("m", 12)
    headers = {"whole": {"Content-Length": str(len(data))}, "compressed": {"Content-Encoding": "gzip"}}.get(sent, {})
    posts = [asyncio.create_task(node.post("/v1/completions", data=pieces(data), headers=headers)) for _ in range(30)]

    await until(lambda: sum(each.done() for each in posts) >= 27)
    assert (await node.chat("other")).text
    holder.close()

    replies = await asyncio.gather(*posts)
    assert {each.status for each in replies} == {200, 429}
    assert all("max_queued_mb" in each.message for each in replies if each.status == 429)
    assert peak_mb(node) - before < 160 and await held_bytes(node) == 0


async def test_json_that_would_inflate_when_decoded_is_not_decoded(nodes):
    node = await nodes()
    before, data = peak_mb(node), b'{"model": "m", "user": [%b[]]}' % (b"[]," * 5_000_000)
    assert (await node.post("/v1/completions", data=pieces(data))).status == 404
    assert peak_mb(node) - before < 80


@pytest.mark.parametrize("remote", [False, True], ids=["one host", "two hosts"])
async def test_a_low_priority_on_one_model_makes_way_for_a_high_one_on_another(nodes, remote):
    if remote:
        router, worker = await nodes.cluster(1, router={"max_queued_mb": 1})
    else:
        router = worker = await nodes(router={"max_queued_mb": 1})
    await asyncio.gather(router.register("m", capacity=1), router.register("n"))
    low, high = await key(router, "low", priority=-5), await key(router, "high", priority=100)
    holder = await router.stream("m", headers=low, fake={"hold_after": 1})
    waiting = asyncio.create_task(router.post("/v1/completions", data=body("m", 0.7), headers=low))
    await worker.instance_when("m", queued_requests=1)

    assert (await router.post("/v1/completions", data=body("n", 0.7), headers=high)).text
    assert (await waiting).error == (429, "worker_busy")
    holder.close()


async def test_bodies_that_engines_have_do_not_keep_newcomers_out(nodes):
    node = await nodes(router={"max_queued_mb": 1}, models={"m": {"fake": True}})
    streams = [await node.stream("m", padding="x" * 700_000, fake={"hold_after": 1}) for _ in range(4)]
    await node.release("m")
    assert [(await each.rest()).errors for each in streams] == [[]] * 4
    too_large = await node.post("/v1/completions", data=body("m", 1))
    assert too_large.error == (413, "request_too_large") and "max_queued_mb" in too_large.message


@pytest.mark.parametrize("remote", [False, True], ids=["one host", "two hosts"])
async def test_large_replies_pass_through_whole_and_counted_without_being_held(nodes, remote):
    router, worker = await nodes.cluster(1) if remote else [await nodes()] * 2
    await router.register("m", fake_response="w" * 100_000, args=["--fake-tokens-per-event", "100"])
    request = {"model": "m", "prompt": "Hi", "max_tokens": 1, "n": 100}
    expected, before = await router.post("/v1/completions", request), {node: peak_mb(node) for node in (router, worker)}
    assert len(expected.body) == int(expected.headers["Content-Length"]) > 9 * MB

    unread = [await router.session.post(router.url() + "/v1/completions", json=request) for _ in range(12)]
    for response in unread:
        assert (await response.json())["choices"] == expected["choices"]

    assert all(peak_mb(node) - before[node] < 50 for node in before)
    [row] = (await router.get("/admin/usage"))["usage"]
    assert row["completion_tokens"] == 13 * expected["usage"]["completion_tokens"] > 0
