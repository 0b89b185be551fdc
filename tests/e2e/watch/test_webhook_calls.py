import signal

import pytest
from aiohttp import web

from tests.support.scrape import scrape_when
from tests.support.waiting import until


@pytest.mark.slow
async def test_a_crash_loop_a_pending_model_and_a_lost_worker_each_call_once(nodes, aiohttp_server):
    calls = []

    async def take(request):
        assert "Authorization" not in request.headers, "the cluster token leaked"
        calls.append(await request.json())
        return web.Response()

    app = web.Application()
    app.router.add_post("/hook", take)
    url = str((await aiohttp_server(app)).make_url("/hook"))
    head, worker = await nodes.cluster(1, worker={"crash_limit": 2})
    head.write_config(webhook={"url": url, "pending_after_s": 1})
    assert "webhook.url" in (await head.post("/admin/reload"))["applied"]

    await head.register("on-demand", min_replicas=0, wait=False)
    await head.register("nowhere", labels={"rack": "z"}, wait=False)
    await head.register("broken", args=["--fake-fail-start", "RuntimeError: <!channel> boom"], wait=False)
    await until(lambda: len(calls) == 2)
    await head.admin("broken", "stop")
    await worker.exit(signal.SIGKILL)
    head.write_config(cluster={"heartbeat_interval_s": 0.1, "heartbeat_timeout_s": 0.2})
    await head.post("/admin/reload")
    await scrape_when(head, lambda page: page("poold_webhook_events_total", outcome="delivered") == 3)

    by_kind = {call["kind"]: call for call in calls}
    assert sorted(call["kind"] for call in calls) == ["crash_loop", "still_pending", "worker_lost"]
    assert (by_kind["crash_loop"]["model"], by_kind["crash_loop"]["worker_id"]) == ("broken", "w1")
    assert "<!channel> boom" in by_kind["crash_loop"]["message"]
    assert "&lt;!channel&gt; boom" in by_kind["crash_loop"]["text"]
    assert by_kind["still_pending"]["model"] == "nowhere"
    assert by_kind["still_pending"]["duration_s"] >= 1
    assert "lacks the label" in by_kind["still_pending"]["message"]
    assert by_kind["worker_lost"]["worker_id"] == "w1"
