import pytest

from poold.domain.checks import did_you_mean


@pytest.mark.parametrize("meant", ["aardvark", "model-1234", "zebra"])
def test_a_hint_is_found_among_thousands_of_names(meant):
    names = ["zebra", *(f"model-{number}" for number in range(5000)), "aardvark"]
    assert did_you_mean(meant + "x", names) == f" Did you mean {meant!r}?"
