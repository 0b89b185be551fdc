import asyncio

import pytest
from aiohttp import web

from poold.config.telemetry import WebhookConfig
from poold.domain import codec
from poold.domain.errors import PoolError
from poold.domain.events import PoolEvent
from poold.telemetry import webhook
from poold.util.tasks import cancel
from tests.support.waiting import free_port, until


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(webhook, "_PAUSES_S", (0, 0))


async def send(config, *messages):
    """Returns the counts of outcomes, once each event has one."""
    hook = webhook.Webhook(lambda: config)
    hook.offer(PoolEvent(time=0, kind="slept", message="of no concern"))
    for message in messages:
        hook.offer(PoolEvent(time=0, kind="worker_lost", message=message))
    running = asyncio.create_task(hook.run())
    await until(lambda: sum(next(hook.families()).series.values()) == len(messages))
    await cancel(running)
    return {outcome: count for (outcome,), count in next(hook.families()).series.items()}


async def test_only_passing_trouble_is_tried_again_and_order_is_kept(aiohttp_server, caplog):
    statuses, calls = [503, 429, 200, 404, 302, 500, 500, 500, 204], []

    async def take(request):
        calls.append(await request.json() | {"header": request.headers["X-Token"]})
        return web.Response(status=statuses.pop(0), headers={"Location": "/"})

    app = web.Application()
    app.router.add_post("/s3cret", take)
    config = WebhookConfig(url=str((await aiohttp_server(app)).make_url("/s3cret")), headers={"X-Token": "t"})
    assert await send(config, *"abcde") == {"delivered": 2, "lost": 3}
    assert "".join(call["message"] for call in calls) == "aaabcddde"
    assert len({call["id"] for call in calls}) == 5
    assert {call["header"] for call in calls} == {"t"}
    assert "The webhook answers 404" in caplog.text


async def test_a_dead_receiver_is_named_once_and_without_its_url(caplog):
    config = WebhookConfig(url=f"http://127.0.0.1:{free_port()}/s3cret")
    assert await send(config, "a", "b") == {"delivered": 0, "lost": 2}
    assert caplog.text.count("cannot be reached") == 1
    assert "s3cret" not in caplog.text


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({"url": "hooks.example/s3cret"}, "url must be a URL"),
        ({"url": "http://host:s3cret/"}, "url must be a URL"),
        ({"headers": {"X-Token": "s3cret\r\nHost: x"}}, "headers must give 'X-Token'"),
        ({"events": ["worker_gone"]}, "must be one of"),
    ],
)
def test_bad_settings_are_refused_without_showing_secrets(table, problem):
    with pytest.raises(PoolError, match=problem) as refusal:
        codec.read_strictly(table, WebhookConfig)
    assert "s3cret" not in refusal.value.message
