"""The Files and Batch API through the official client and the command line, under the gateway's rules."""

import asyncio
import json
import signal
from contextlib import closing

import openai
import pytest

from poold.store.sqlite.store import SqliteStore
from tests.support.commands import poold
from tests.support.stand_ins.batch_files import CHAT, Batch, line, lines, upload
from tests.support.waiting import until

ADMIN = {"admin_key": "admin-key"}
AS_ADMIN = {"Authorization": "Bearer admin-key"}
HELD = {"fake": {"hold_after": 1}}


async def key_of(node, name, **fields):
    return {"Authorization": f"Bearer {(await node.post('/admin/keys', {'name': name, **fields}))['key']}"}


async def test_the_official_client_runs_each_kind_of_batch_and_pages_through_them(nodes):
    node = await nodes(models={"m": {"fake": True, "min_replicas": 0}})
    client, made = node.openai(), []
    bodies = {
        CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
        "/v1/completions": {"prompt": "Hi"},
        "/v1/embeddings": {"input": "Hi"},
        "/v1/responses": {"input": "Hi"},
    }
    for url, body in bodies.items():
        requests = [
            {"custom_id": name, "method": "POST", "url": url, "body": {"model": "m"} | each}
            for name, each in (("good", body), ("bad", {}))
        ]
        content = "\n".join(map(json.dumps, requests)).encode()
        file = await client.files.create(file=("../../name.jsonl", content), purpose="batch")
        assert (file.bytes, file.filename, (await client.files.content(file.id)).content) == (
            len(content),
            "../../name.jsonl",
            content,
        )
        batch = await client.batches.create(
            input_file_id=file.id, endpoint=url, completion_window="24h", metadata={"run": "7"}
        )
        assert (batch.status, batch.expires_at - batch.created_at) == ("validating", 86400)
        assert (await client.files.delete(file.id)).deleted
        made.append(batch.id)
        output, errors = await Batch(node, {"id": batch.id}, None).results()
        assert (output["good"]["response"]["status_code"], errors["bad"]["response"]["status_code"]) == (200, 400)
        done = openai.types.Batch.model_validate((await client.batches.retrieve(batch.id)).to_dict())
        assert (done.status, done.metadata, done.model) == ("completed", {"run": "7"}, "m") and done.usage.input_tokens
        assert done.created_at <= done.in_progress_at <= done.finalizing_at <= done.completed_at

    assert [each.id async for each in client.batches.list(limit=3)] == made[::-1]
    files = [each async for each in client.files.list(limit=3, order="asc", purpose="batch_output")]
    assert len(files) == 8 and files[-1].id == done.error_file_id
    assert len([path for path in (node.state_dir / "batch").rglob("*") if path.is_file()]) == 8
    with pytest.raises(openai.BadRequestError, match="is completed"):
        await client.batches.cancel(done.id)
    with pytest.raises(openai.BadRequestError, match="completion_window"):
        await client.batches.create(input_file_id=done.output_file_id, endpoint=CHAT, completion_window="soon")
    assert [event["kind"] for event in await node.events("batch_started", "batch_ended")] == [
        "batch_started",
        "batch_ended",
    ] * 4
    page = (await node.get("/metrics")).body.decode()
    assert 'poold_batches{status="completed"} 4' in page and 'poold_batch_lines_total{outcome="failed"} 4' in page


async def test_the_gateways_rules_hold(nodes):
    remote = {"engine": "remote", "url": "http://127.0.0.1:1/v1"}
    priced = {
        "fake": True,
        "capacity": 4,
        "price": {"output": 1e6},
        "overrides": {"max_tokens": 3},
        "fallbacks": ["paid"],
    }
    node = await nodes(router=ADMIN, models={"m": priced, "other": {"fake": True, "min_replicas": 0}, "paid": remote})
    own, stranger = await key_of(node, "own", models=["m"], rpm=1, tpm=1), await key_of(node, "stranger")
    batch = await Batch.submit(node, lines(30), own)
    output, _ = await batch.results()
    assert {each["response"]["body"]["usage"]["completion_tokens"] for each in output.values()} == {3}
    (row,) = (await node.get("/admin/usage"))["usage"]
    assert (row["key"], row["requests"], row["completion_tokens"], row["cost"]) == ("own", 30, 90, 90)
    assert (await node.chat("m", headers=own)).status == 200
    await until(lambda: (node.state_dir / "audit.jsonl").read_text().count('"client":"batch"') == 30)

    refused = await (await Batch.submit(node, line(1) + line(2, "other"), own)).ended()
    assert [(each["line"], each["code"]) for each in refused["errors"]["data"]] == [(2, "forbidden")] and refused[
        "failed_at"
    ]

    file_id = (await batch.get())["output_file_id"]
    for path in (f"batches/{batch.id}", f"files/{file_id}", f"files/{file_id}/content"):
        statuses = [
            (await node.get(f"/v1/{path}", headers=headers)).status for headers in (own, AS_ADMIN, stranger, {})
        ]
        assert statuses == [200, 200, 404, 401]
    assert [(await node.get(f"/v1/{kind}", headers=stranger))["data"] for kind in ("files", "batches")] == [[], []]

    await node.call("PATCH", "/admin/keys/stranger", {"budget": {"cost": 30, "period": "day"}})
    output, errors = await (await Batch.submit(node, lines(100), stranger)).results()
    assert 10 <= len(output) <= 20 and {each["error"]["code"] for each in errors.values()} == {"insufficient_quota"}

    await node.admin("m", "stop")
    waiting = await Batch.submit(node, lines(3), own)
    await waiting.when(lambda batch: "'m' is stopped" in (batch["waiting_for"] or ""))
    await node.call("DELETE", "/admin/keys/own")
    assert (await node.get("/v1/batches", headers=await key_of(node, "own")))["data"] == []
    waiting.headers = AS_ADMIN
    _, errors = await waiting.results()
    assert [each["error"]["code"] for each in errors.values()] == ["batch_cancelled"] * 3


async def test_limits_refuse_quickly_and_old_files_go(nodes):
    node = await nodes(batch={"max_file_mb": 2, "max_total_gb": 3 / 1024})
    reader, writer = await asyncio.open_connection("127.0.0.1", node.config["router"]["port"])
    with closing(writer):
        writer.write(
            b"POST /v1/files HTTP/1.1\r\nHost: localhost\r\n"
            b"Content-Type: multipart/form-data; boundary=x\r\nContent-Length: 99999999\r\n\r\n"
        )
        assert b" 413 " in await reader.readline()
    assert "max_file_mb" in (await upload(node, bytes((2 << 20) + 1))).message
    assert "purpose must be" in (await upload(node, b"{}", purpose="fine-tune")).message
    broken = await node.post(
        "/v1/files", data=b"--x\r\nno form", headers={"Content-Type": "multipart/form-data; boundary=x"}
    )
    assert broken.status == 400
    assert (await upload(node, bytes(2 << 20))).status == 200
    assert "max_total_gb" in (await upload(node, bytes(2 << 20))).message

    def on_disk():
        return [path for path in (node.state_dir / "batch").rglob("*") if path.is_file()]

    assert len(on_disk()) == 1
    node.write_config(batch={"keep_days": 1e-6})
    await node.post("/admin/reload")
    await until(lambda: not on_disk())
    assert (await node.get("/v1/files"))["data"] == []


async def test_a_cancelled_or_expired_batch_keeps_its_results(nodes):
    node = await nodes(models={"m": {"fake": True}})
    content = lines(5) + "".join(line(f"slow-{number}", **HELD) for number in range(3))
    cancelled, expired = [await Batch.submit(node, content) for _ in range(2)]
    await cancelled.has_done(5)
    await expired.has_done(5)
    assert "5 of 8, in progress" in (await poold(node, "batches", "show", expired.id)).out
    await poold(node, "batches", "results", cancelled.id, code=5)
    assert "5 of 8, cancelled, 3 not run" in (await poold(node, "batches", "cancel", cancelled.id)).out

    await node.exit(signal.SIGUSR2)
    store, key = SqliteStore(node.state_dir / "poold.db"), f"batch-jobs/{expired.id}"
    await store.open()
    await store.lead("")
    stored = json.loads((await store.read_keys([key]))[key])
    stored["view"]["expires_at"] = 1
    await store.commit({key: json.dumps(stored).encode()})
    await store.close()
    await node.start()
    for batch, status in ((cancelled, "cancelled"), (expired, "expired")):
        output, errors = await batch.results()
        assert (len(output), {each["error"]["code"] for each in errors.values()}) == (5, {f"batch_{status}"})
        assert (await batch.get())["status"] == status and (await batch.get())[f"{status}_at"]
    await node.engine_when("m", running=0)


async def test_the_command_line_submits_follows_and_fetches(nodes):
    node = await nodes(router=ADMIN, models={"m": {"fake": True}})
    request = {"custom_id": "é", "method": "POST", "url": "/v1/embeddings", "body": {"model": "m", "input": "Hi"}}
    (file := node.folder / "my requests.jsonl").write_text(f"{json.dumps(request)}\r\n", encoding="utf-8-sig")
    submitted = await poold(node, "batches", "submit", file)
    batch_id = submitted.out.partition(":")[0]
    assert "█ 1 of 1, completed" in submitted.out
    assert (await poold(node, "batches", "results", batch_id)).json["custom_id"] == "é"
    assert (await poold(node, "batches")).row(batch_id)[:3] == [batch_id, "completed", "m"]
    file.write_text("id,prompt\n1,Hi\n")
    assert "Line 1: The file looks like CSV" in (await poold(node, "batches", "submit", file, code=1)).err
