from poold.telemetry.metrics import Histogram, histogram, merge, render
from tests.support.scrape import Page


def test_a_bucket_holds_its_own_bound_and_a_scrape_is_a_copy():
    times = Histogram()
    for seconds in (0, 0.5, 0.501, 9999):
        times.add(seconds)
    family = histogram("t_seconds", "Times.", ("model",), {('a"\n\\',): times})
    times.add(1)
    page = Page(render([family]).decode())
    buckets = [page("t_seconds_bucket", model='a"\n\\', le=le) for le in ("0.01", "0.5", "1.0", "600.0", "+Inf")]
    assert buckets == [1, 2, 3, 3, 4]
    assert (page("t_seconds_count"), page("t_seconds_sum")) == (4, 10000.001)


def test_merging_skips_nonsense_and_an_engine_cannot_claim_another_model():
    counted = '# TYPE n_total counter\nn_total{model="other"} %d\n'
    pages = [({"model": "a"}, counted % 1), ({"model": "b"}, "<html> is {not metrics"), ({"model": "c"}, counted % 2)]
    page = Page(merge(pages).decode())
    assert [(each.labels, each.value) for each in page.samples] == [({"model": "a"}, 1), ({"model": "c"}, 2)]
    assert [family.type for family in page.families] == ["counter"]
