"""Stored responses, through two routers."""

import json
import signal
import stat

import openai
import pytest
from aiohttp import web

from poold.wire.responses import tag_in, tag_of
from tests.support.commands import poold
from tests.support.stand_ins.batch_files import Batch, upload
from tests.support.waiting import until

PATH = "/v1/responses"


async def respond(node, text, after=None, headers=None, model="m", **fields):
    body = {"model": model, "input": text, "max_output_tokens": 3, **fields}
    return await node.post(PATH, body | ({"previous_response_id": after["id"]} if after else {}), headers=headers)


async def engine_got(nodes, reply):
    [node] = [each for each in nodes if each.name == reply.headers["X-Poold-Worker"]]
    return (await node.engine(reply.headers["X-Poold-Instance"]))["last"]["body"]


def texts(items):
    return [each["content"] if isinstance(each["content"], str) else each["content"][0]["text"] for each in items]


def said(response):
    return texts(response["output"])[0]


def on_disk(text, *nodes):
    files = (path for node in nodes for path in node.state_dir.rglob("*") if path.is_file())
    return any(text.encode() in path.read_bytes() for path in files)


async def test_a_chain_stays_on_its_replica_through_both_routers_and_a_sleep(hosts):
    history, replies = [], [None]
    for turn in range(6):
        reply = await respond(hosts[turn % 2], f"Turn {turn}", replies[-1], instructions=f"Rule {turn}")
        assert (reply["store"], reply["previous_response_id"]) == (True, replies[-1] and replies[-1]["id"])
        history += [f"Turn {turn}", said(reply)]
        replies.append(reply)
    got = await engine_got(hosts, reply)
    assert (texts(got["input"]), got["instructions"], got["store"]) == (history[:-1], "Rule 5", False)
    assert "previous_response_id" not in got
    assert len({each.headers["X-Poold-Instance"] for each in replies[1:]}) == 1

    await hosts[0].admin("m", "sleep", {"level": 1})
    stream = await (await hosts[1].stream("m", "Wake", path=PATH, previous_response_id=reply["id"])).rest()
    [streamed_id] = {event["response"]["id"] for event in stream.events if "response" in event}
    assert (await hosts[0].get(f"{PATH}/{streamed_id}")).json == stream.events[-1]["response"]
    async with hosts[0].openai() as client:
        for order, step in (("asc", 1), ("desc", -1)):
            items = [each async for each in client.responses.input_items.list(streamed_id, limit=5, order=order)]
            assert [each.content[0].text for each in items] == [*history, "Wake"][::step]
    for query in ("limit=0", "limit=101", "limit=%C2%B2", "order=up", "after=nothing"):
        refusal = await hosts[0].get(f"{PATH}/{streamed_id}/input_items?{query}")
        assert (refusal.status, refusal["error"]["param"]) == (400, query.partition("=")[0])
    await hosts[0].admin("m", "wake")


async def test_a_chain_stays_with_one_model_of_a_split(hosts):
    replies = [await respond(hosts[0], "Hello", model="either")]
    for turn in range(10):
        replies.append(await respond(hosts[turn % 2], "More", replies[-1], model="either"))
    assert len({each["model"] for each in replies}) == 1


async def test_only_its_owner_has_a_response_or_its_items(hosts, make_key):
    first, second = hosts
    other = {"Authorization": f"Bearer {(await make_key(first))['key']}"}
    reply = await respond(first, "Mine")
    item, mistyped = reply["output"][0], reply["id"][:-9] + "x" + reply["id"][-8:]
    for identifier, headers in ((reply["id"], other), (mistyped, None), ("resp_1", None)):
        for method, rest in (("GET", ""), ("GET", "?stream=true"), ("GET", "/input_items"), ("POST", "/cancel")):
            assert (await first.call(method, f"{PATH}/{identifier}{rest}", headers=headers)).error == (404, "not_found")
        assert (await first.call("DELETE", f"{PATH}/{identifier}", headers=headers)).status == 404
        refusal = await respond(first, "Theirs", {"id": identifier}, headers)
        assert (refusal.status, refusal["error"]["param"]) == (404, "previous_response_id")
    assert (await first.get(f"{PATH}/{reply['id']}", headers={})).status == 401

    for reference in ({"type": "item_reference", "id": item["id"]}, {"id": item["id"]}):
        given = [reference, {"role": "user", "content": "Go on"}]
        got = await engine_got(hosts, await respond(second, given, store=False))
        assert texts(got["input"]) == [said(reply), "Go on"]
        assert (await respond(first, given, headers=other)).status == 404
    for node in hosts:
        for path in (node.state_dir / "responses").glob("*"):
            assert (stat.S_IMODE(path.parent.stat().st_mode), stat.S_IMODE(path.stat().st_mode)) == (0o700, 0o600)


async def test_text_leaves_the_disk_with_the_last_turn_that_needs_it(hosts):
    first, second = hosts
    root = await respond(first, "A root to forget")
    leaf = await respond(second, "A leaf to forget", root)
    unstored = await respond(first, "Never stored", leaf, store=False)
    assert not unstored["store"] and not on_disk("Never stored", *hosts)
    assert (await first.get(f"{PATH}/{unstored['id']}")).status == 404

    assert (await second.call("DELETE", f"{PATH}/{root['id']}"))["deleted"]
    assert [(await each).status for each in (first.get(f"{PATH}/{root['id']}"), respond(first, "Hi", root))] == [
        404
    ] * 2
    got = await engine_got(hosts, await respond(first, "Still", leaf, store=False))
    assert texts(got["input"])[0] == "A root to forget" and on_disk("to forget", *hosts)
    await first.call("DELETE", f"{PATH}/{leaf['id']}")
    assert not on_disk("to forget", *hosts)


async def test_limits_and_charges_count_the_history(hosts, make_key):
    first, key = hosts[0], await make_key(hosts[0], tpm=100_000)
    headers = {"Authorization": f"Bearer {key['key']}"}
    root = await respond(first, "word " * 800, headers=headers)
    stream = await first.stream(
        "m", "Hi", path=PATH, headers=headers, previous_response_id=root["id"], fake={"hold_after": 1}
    )
    left = [int(each.headers["x-ratelimit-remaining-tokens"]) for each in (root, stream.response)]
    assert left[1] < 100_000 - 1000
    stream.close()

    async def charged():
        rows = (await first.get("/admin/usage", params={"key": key["name"]}))["usage"]
        return sum(row["requests"] for row in rows) == 2 and sum(row["prompt_tokens"] for row in rows)

    assert await until(charged) > root["usage"]["input_tokens"] + 1000


async def test_a_key_that_stands_for_a_network_is_stored_only_if_it_asks(hosts, make_key):
    headers = {"Authorization": f"Bearer {(await make_key(hosts[0], networks=['10.1.0.0/16']))['key']}"}
    replies = [await respond(hosts[0], "Ours", headers=headers, **fields) for fields in ({}, {"store": True})]
    assert [(await hosts[0].get(f"{PATH}/{each['id']}", headers=headers)).status for each in replies] == [404, 200]


async def test_bad_members_are_named(hosts):
    root = await respond(hosts[0], "Hello")
    for name, value in {"store": "yes", "background": 1, "previous_response_id": 7, "input": [1]}.items():
        refusal = await hosts[0].post(PATH, {"model": "m", "input": "Hi", "store": True, name: value})
        assert (refusal.status, refusal["error"]["param"]) == (400, name)
    assert "store: true" in (await respond(hosts[0], "Hi", background=True, store=False)).message
    assert (await respond(hosts[0], [{"role": "user", "content": "Hi"}] * 10_001, root)).status == 413
    assert "background: true" in (await hosts[0].post(f"{PATH}/{root['id']}/cancel")).message


async def test_a_batch_line_continues_a_chain_and_is_stored_only_if_it_asks(hosts):
    first = hosts[0]
    root = await respond(first, "word " * 50)
    bodies = {"on": {"previous_response_id": root["id"]}, "kept": {"store": True}, "late": {"background": True}}
    lines = (
        {"custom_id": name, "url": PATH, "body": {"model": "m", "input": "A line", "max_output_tokens": 2} | body}
        for name, body in bodies.items()
    )
    file = await upload(first, "\n".join(map(json.dumps, lines)))
    made = await first.post("/v1/batches", {"input_file_id": file["id"], "endpoint": PATH})
    output, errors = await Batch(first, made, None).results()
    on, kept = (output[name]["response"]["body"] for name in ("on", "kept"))
    assert on["usage"]["input_tokens"] > root["usage"]["input_tokens"] > kept["usage"]["input_tokens"]
    assert [(await hosts[1].get(f"{PATH}/{each['id']}")).status for each in (on, kept)] == [404, 200]
    assert "Leave out background" in errors["late"]["error"]["message"]


async def test_a_remote_service_gets_the_history_and_its_own_reasoning_but_stores_nothing(hosts, aiohttp_server):
    output = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
        {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "Paid"}]},
    ]
    got = []

    async def answer(request):
        got.append(await request.json())
        return web.json_response({"id": "resp_theirs", "object": "response", "status": "completed", "output": output})

    (app := web.Application()).router.add_post("/v1/responses", answer)
    first, url = hosts[0], str((await aiohttp_server(app)).make_url("/v1"))
    await first.register("paid", fake=False, engine="remote", url=url)
    root = await respond(first, "Hello", model="paid", store=True)
    await respond(first, "More", root, model="paid")
    assert [(each["store"], each.get("previous_response_id")) for each in got] == [(False, None)] * 2
    assert got[1]["input"][1:3] == output
    assert texts((await engine_got(hosts, await respond(first, "Local", root)))["input"]) == ["Hello", "Paid", "Local"]
    await first.call("DELETE", "/admin/models/paid")


async def test_a_background_stream_is_picked_up_at_the_other_router_after_a_restart(hosts):
    first, second = hosts
    whole = await respond(first, "Later", model="lone", max_output_tokens=8)
    fields = {"background": True, "max_output_tokens": 8, "fake": {"hold_after": 3}}
    stream = await (await first.stream("lone", "Later", path=PATH, **fields)).read(6)
    stream.close()
    queued = stream.events[0]["response"]
    assert (queued["status"], queued["background"]) == ("queued", True)
    assert "not finished" in (await respond(second, "Too soon", queued)).message

    old_pid = first.daemon_pid()
    await poold(first, "restart")
    assert first.daemon_pid() != old_pid
    async with second.openai() as client:
        assert (await client.responses.retrieve(queued["id"])).status == "in_progress"
        rest = await client.responses.retrieve(queued["id"], stream=True, starting_after=5)
        [instance] = (await first.model("lone"))["instances"]
        await next(each for each in hosts if each.name == instance["worker_id"]).release("lone")
        events = stream.events + [each.to_dict() async for each in rest]
    assert [each["sequence_number"] for each in events] == list(range(len(events)))
    assert "".join(each.get("delta", "") for each in events) == said(events[-1]["response"]) == said(whole)
    assert (await first.get(f"{PATH}/{queued['id']}")).json == events[-1]["response"]
    assert (await respond(first, "Now", queued))["usage"]["input_tokens"] > whole["usage"]["total_tokens"]


async def test_a_background_response_is_cancelled_refused_or_failed(hosts, make_key):
    first, second = hosts
    [instance] = (await first.model("lone"))["instances"]
    [host] = [each for each in hosts if each.name == instance["worker_id"]]
    async with first.openai() as client, second.openai() as other:
        held = {"model": "lone", "input": "Stop", "background": True, "extra_body": {"fake": {"hold_after": 1}}}
        for end in (other.responses.cancel, other.responses.delete):
            queued = await client.responses.create(**held)
            await host.engine_when("lone", held=1)
            await end(queued.id)
            await host.engine_when("lone", running=0)
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(queued.id)
        queued = await client.responses.create(**held)
        assert [(await each.responses.cancel(queued.id)).status for each in (client, other)] == ["cancelled"] * 2

        *_, last = [each async for each in await client.responses.create(**held, stream=True, max_output_tokens=10**6)]
        assert last.type == "response.failed" and "max_model_len" in last.response.error.message

    headers = {"Authorization": f"Bearer {(await make_key(first, rpm=1, models=['m']))['key']}"}
    replies = [await respond(first, "Hi", headers=headers, background=True, model=each) for each in ("lone", "m", "m")]
    assert [each.status for each in replies] == [403, 200, 429]


async def test_without_a_key_only_what_asks_is_stored_and_keep_days_0_removes_it(nodes):
    node = await nodes(models={"m": {"fake": True}})
    plain = await respond(node, "By default")
    assert (await node.get(f"{PATH}/{plain['id']}")).status == 404
    assert not (node.state_dir / "responses").exists()
    asked = await respond(node, "On request", store=True)
    assert (await node.get(f"/responses/{asked['id']}")).json == asked.json

    node.write_config(responses={"keep_days": 0})
    await poold(node, "reload")
    assert (await respond(node, "Turned off", store=True)).status == 200
    assert "keep_days" in (await respond(node, "Hi", asked)).message
    assert (await node.get(f"{PATH}/{asked['id']}")).status == 404
    await until(lambda: not on_disk("On request", node))
    assert not on_disk("Turned off", node)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.slow
async def test_a_chain_needs_no_manager_and_outlives_its_host_only_in_a_shared_folder(nodes, tmp_path, is_shared):
    tables = {"router": {"probe_timeout_s": 2}, "responses": {"dir": str(tmp_path / "shared")} if is_shared else {}}
    head, *workers = await nodes.cluster(worker={"simulated_gpus": [24]}, **tables)
    router = await nodes(role="router", cluster=workers[0].config["cluster"], **tables)
    await router.register("m", min_replicas=2)
    await head.exit(signal.SIGKILL)
    root = await respond(router, "Hello", store=True)
    leaf = await respond(router, "More", root, store=True)
    [holder] = [each for each in workers if each.name == root.headers["X-Poold-Worker"]]
    [other] = set(workers) - {holder}
    stream = await router.stream(
        "m", "Cut", path=PATH, store=True, previous_response_id=leaf["id"], fake={"hold_after": 2}
    )
    await stream.read(6)
    await holder.exit(signal.SIGKILL)
    await other.engine_when("m", held=1)
    await other.release("m")
    # The id names the host that has gone, and the other has stood in for it.
    resumed = (await stream.rest()).events[-1]["response"]
    assert (resumed["id"], resumed["store"]) == (stream.events[0]["response"]["id"], True)
    got = await engine_got(workers, await respond(router, "On", resumed))
    assert texts(got["input"]) == ["Hello", said(root), "More", said(leaf), "Cut", said(resumed), "On"]

    reply = await respond(router, "And then", leaf, store=True)
    if is_shared:
        items = (await router.get(f"{PATH}/{reply['id']}/input_items?order=asc"))["data"]
        assert texts(items) == ["Hello", said(root), "More", said(leaf), "And then"]
        assert (await router.call("DELETE", f"{PATH}/{leaf['id']}")).status == 200
    else:
        assert reply.error == (503, "worker_unavailable")
        assert "only host that holds" in reply.message and holder.name in reply.message
        await holder.start()
        assert (await respond(router, "Back", leaf)).status == 200


@pytest.mark.slow
async def test_a_background_response_outlives_its_holder_in_a_shared_folder(nodes, tmp_path):
    tables = {"responses": {"dir": str(tmp_path / "shared")}}
    _, *workers = await nodes.cluster(worker={"simulated_gpus": [24]}, **tables)
    router = await nodes(role="router", cluster=workers[0].config["cluster"], **tables)
    await router.register("m", min_replicas=2)
    queued = await respond(router, "Later", store=True, background=True, max_output_tokens=9, fake={"hold_after": 2})
    [other] = [each for each in workers if tag_of(each.name) != tag_in(queued["id"])]
    [holder] = set(workers) - {other}
    await holder.exit(signal.SIGKILL)
    await other.engine_when("m", held=1)

    # The router learns of this only through its reports.
    assert (await router.post(f"{PATH}/{queued['id']}/cancel"))["status"] == "cancelled"
    await other.engine_when("m", running=0)
