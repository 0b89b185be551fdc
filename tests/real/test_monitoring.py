import re

from tests.support.pool import ROOT
from tests.support.real import CHAT
from tests.support.scrape import scrape
from tests.support.stand_ins.otlp import traceparent


async def test_a_trace_goes_on_inside_vllm(real, real_traces):
    trace_id = "4bf92f3577b34da6a3ce929d0e0e4736"
    assert (await real.chat(CHAT, max_tokens=2, headers=traceparent(trace_id))).status == 200
    spans = await real_traces.trace(trace_id, "upstream", "llm_request")
    assert spans["llm_request"].parent == spans["upstream"].id


async def test_vllm_has_the_metrics_that_the_grafana_dashboard_names(real):
    await real.chat(CHAT, max_tokens=2)
    own, merged = (
        await scrape(real, f"/instances/{CHAT}/metrics", "worker"),
        await scrape(real, "/metrics/engines", "worker"),
    )
    named = set(re.findall(r"vllm:\w+", (ROOT / "monitoring/grafana.json").read_text()))
    assert named
    assert named <= {each.name for each in merged.find(model=CHAT)}
    assert len(merged.find(model=CHAT)) == len(own.samples)
