"""Metrics as plain values, and their Prometheus form.

Roles count in ordinary lists and dicts, which costs a request no lock and no label look-up. A scrape copies
those into `Family` values on the event loop, and a thread turns the copies into text.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Literal

from attrs import frozen
from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.parser import text_string_to_metric_families

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# From a cached first token to a cold start.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)

Labels = tuple[str, ...]


class Histogram:
    """Durations, counted in the buckets of `SECONDS`."""

    __slots__ = ("counts", "sum")

    def __init__(self) -> None:
        self.counts = [0] * (len(SECONDS) + 1)
        self.sum = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.sum += seconds

    def copy(self) -> "Histogram":
        twin = Histogram()
        twin.counts, twin.sum = self.counts.copy(), self.sum
        return twin


@frozen
class Family:
    kind: Literal["gauge", "counter", "histogram"]
    name: str
    help: str
    labels: Labels
    series: Mapping[Labels, float | Histogram]


def gauge(name: str, help: str, labels: Labels, series: Mapping[Labels, float]) -> Family:
    return Family("gauge", name, help, labels, dict(series))


def counter(name: str, help: str, labels: Labels, series: Mapping[Labels, float]) -> Family:
    return Family("counter", name, help, labels, dict(series))


def histogram(name: str, help: str, labels: Labels, series: Mapping[Labels, Histogram]) -> Family:
    return Family("histogram", name, help, labels, {values: each.copy() for values, each in series.items()})


def render(families: Iterable[Family]) -> bytes:
    """With this process's own CPU, memory and open files. It blocks."""
    return generate_latest(_Collected([*map(_metric_of, families), *ProcessCollector(registry=None).collect()]))


def merge(pages: Iterable[tuple[Mapping[str, str], str]]) -> bytes:
    """Several processes' metrics as one page, each sample with its process's labels. It blocks."""
    merged: dict[str, Metric] = {}
    for labels, page in pages:
        try:
            found = list(text_string_to_metric_families(page))
        except (ValueError, IndexError):
            # One engine's invalid page must not hide the metrics of the others.
            continue
        for each in found:
            metric = merged.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            metric.samples += [sample._replace(labels={**sample.labels, **labels}) for sample in each.samples]
    return generate_latest(_Collected(list(merged.values())))


def _metric_of(family: Family) -> Metric:
    name = family.name
    metric = Metric(name.removesuffix("_total"), family.help, family.kind)
    for values, value in family.series.items():
        labels = dict(zip(family.labels, values, strict=True))
        if isinstance(value, Histogram):
            for bound, count in zip((*map(str, SECONDS), "+Inf"), accumulate(value.counts), strict=True):
                metric.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
            metric.add_sample(f"{name}_count", labels, sum(value.counts))
            metric.add_sample(f"{name}_sum", labels, value.sum)
        else:
            metric.add_sample(name, labels, value)
    return metric


@frozen(eq=False)
class _Collected:
    metrics: Sequence[Metric]

    def collect(self) -> Sequence[Metric]:
        return self.metrics
