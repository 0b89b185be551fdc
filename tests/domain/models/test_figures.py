import random

import pytest

from poold.domain.models.figures import Figures, confidence, quantile


def histogram(values):
    figures = Figures()
    for value in values:
        figures.add(Figures.of_success(0, wait_s=value))
    return figures.measured["wait_s"]


def test_quantiles_are_right_to_two_digits_in_little_room():
    counts = histogram(each / 100 for each in range(1, 10_001))
    assert (quantile(counts, 0.5), quantile(counts, 0.95), quantile({}, 0.5)) == (50, 95, None)
    assert len(counts) < 300


def test_equal_versions_rarely_seem_to_differ_and_a_slower_one_does():
    draw = random.Random(0).lognormvariate

    def share_found(shift):
        pairs = (
            (histogram(draw(0, 1) for _ in range(200)), histogram(draw(shift, 1) for _ in range(40)))
            for _ in range(200)
        )
        return sum(confidence(*each) >= 0.95 for each in pairs) / 200

    assert share_found(0) <= 0.07 and share_found(0.7) >= 0.85
    assert confidence(histogram([1] * 4), histogram([9] * 400)) is None


@pytest.mark.parametrize(
    ("canary", "stable", "fails"),
    [
        ((8, 8), (8, 0), True),
        ((5, 5), (100, 0), True),
        ((100, 10), (2000, 2), True),
        ((4, 4), (100, 0), False),
        ((20, 10), (400, 190), False),
        ((10_000, 100), (100_000, 0), False),
        ((10, 10), (0, 0), False),
    ],
)
def test_only_a_clear_excess_of_failures_condemns_a_canary(canary, stable, fails):
    assert Figures(*canary).clearly_fails_beside(Figures(*stable)) is fails
