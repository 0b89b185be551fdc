import json

import pytest

from tests.support.pool import ROOT
from tests.support.stand_ins.otlp import CALLERS_SPAN, OtlpReceiver, traceparent
from tests.support.waiting import until

ROUTER, WORKER = "POST /v1/chat/completions", "POST /proxy/{alias}/v1/chat/completions"
PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "50"}


@pytest.fixture
def receiver():
    with OtlpReceiver() as running:
        yield running


@pytest.mark.slow
async def test_one_trace_spans_router_worker_and_engine(nodes, receiver):
    tracing = {"endpoint": receiver.url, "headers": {"x-tenant": "a"}}
    head, worker = await nodes.cluster(1, tracing=tracing, env=PROMPTLY, log={"format": "json", "requests": "all"})
    await head.register("m", args=["--fake-wake-s", "0.3"])
    await head.admin("m", "sleep")
    headers = traceparent("1" * 32) | {"tracestate": "vendor=x", "X-Request-Id": "mine"}
    await (await head.stream("m", "a private prompt", max_tokens=5, headers=headers)).rest()

    spans = await receiver.trace("1" * 32, ROUTER, WORKER, "queue", "wake", "upstream")
    names = {span.id: name for name, span in spans.items()} | {CALLERS_SPAN: "caller"}
    parents = {name: names[span.parent] for name, span in spans.items()}
    assert parents == {ROUTER: "caller", WORKER: ROUTER, "queue": WORKER, "wake": "queue", "upstream": WORKER}
    assert len([span for span in receiver.spans if span.trace_id == "1" * 32]) == 5
    assert 0.3 <= spans["wake"].seconds <= spans["queue"].seconds < spans[ROUTER].seconds
    assert [spans[name].attributes["service.instance.id"] for name in (ROUTER, "wake")] == ["head", "w1"]
    wanted = {"gen_ai.request.model": "m", "gen_ai.usage.output_tokens": 5, "poold.request_id": "mine"}
    assert wanted.items() <= spans[ROUTER].attributes.items()
    assert "private" not in repr(receiver.spans)
    assert receiver.headers["x-tenant"] == "a"
    at_engine = (await worker.engine("m"))["last"]["headers"]
    assert (at_engine["traceparent"], at_engine["tracestate"]) == (
        f"00-{'1' * 32}-{spans['upstream'].id}-01",
        "vendor=x",
    )
    for node in (head, worker):
        await until(lambda node=node: '"mine"' in node.log)
        lines = map(json.loads, node.log.splitlines())
        assert [line["trace_id"] for line in lines if line.get("request_id") == "mine"] == ["1" * 32]

    await head.chat("m", headers=traceparent("2" * 32, sampled=False))
    assert (await worker.engine("m"))["last"]["headers"]["traceparent"].endswith("-00")
    assert (await head.chat("m", headers={"traceparent": "nonsense"})).status == 200
    own = (await worker.engine("m"))["last"]["headers"]["traceparent"].split("-")[1]
    assert set(await receiver.trace(own, ROUTER, WORKER, "upstream")) == {ROUTER, WORKER, "upstream"}
    await head.chat("m", fake={"status": 500}, headers=traceparent("3" * 32))
    spans = await receiver.trace("3" * 32, ROUTER, "upstream")
    assert spans[ROUTER].failed
    assert spans["upstream"].attributes["error.type"] == "engine_failed"
    assert not [span for span in receiver.spans if span.trace_id == "2" * 32]


async def test_opentelemetry_is_needed_only_where_traces_are_configured(nodes, tmp_path):
    (tmp_path / "opentelemetry.py").write_text("raise ModuleNotFoundError(name='opentelemetry')")
    without = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    await nodes(env=without)
    node = nodes.make(env=without, tracing={"endpoint": "http://127.0.0.1:1"})
    node.launch()
    assert await node.exit() == 2
    assert "tracing.endpoint needs the module opentelemetry. Install opentelemetry-sdk" in node.log
