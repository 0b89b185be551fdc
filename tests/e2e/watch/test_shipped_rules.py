"""The files in monitoring/."""

import json
import re
import subprocess

import pytest

from tests.support.pool import ROOT
from tests.support.programs import program
from tests.support.scrape import scrape

FOLDER = ROOT / "monitoring"
ALERTS = (FOLDER / "alerts.yml").read_text()
GRAFANA = json.loads((FOLDER / "grafana.json").read_text())
QUERIES = [target["expr"] for panel in GRAFANA["panels"] for target in panel.get("targets", ())]


def promtool(*args):
    done = subprocess.run([program("promtool", "install Prometheus"), *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_scrape_config_and_its_rules_are_valid():
    promtool("check", "config", FOLDER / "prometheus.yml")


def test_each_alert_fires_when_it_should():
    promtool("test", "rules", FOLDER / "alerts.test.yml")
    tested = re.findall(r"- alertname: (\w+)", (FOLDER / "alerts.test.yml").read_text())
    assert set(tested) == set(re.findall(r"alert: (\w+)", ALERTS))


def test_the_grafana_queries_are_valid(tmp_path):
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(QUERIES)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "grafana", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


@pytest.mark.slow
async def test_rules_queries_and_docs_agree_with_what_poold_exports(nodes):
    node = await nodes(worker={"simulated_gpus": [24]})
    await node.register("m", memory_gib=4)
    await node.chat("m")
    own, engines = await scrape(node), await scrape(node, "/metrics/engines", "worker")
    samples = own.samples + engines.samples

    selectors = re.findall(r"\b(poold_\w+|vllm:\w+)(?:\{(.*?)\})?", "\n".join([ALERTS, *QUERIES]))
    assert len(selectors) > 30
    for name, matchers in selectors:
        series = [each.labels for each in samples if each.name == name]
        assert series, name
        for label, operator, value in re.findall(r'(\w+)(=~|!=|=)"(.*?)"', matchers):
            assert label in series[0], (name, label)
            assert operator != "=" or value in {labels[label] for labels in series}, (name, label, value)

    documented = set(re.findall(r"^\| `(poold_\w+)`", (ROOT / "docs/running/monitoring.md").read_text(), re.MULTILINE))
    assert documented == set(re.findall(r"^# TYPE (poold_\w+)", own.text, re.MULTILINE))
