"""What poold reads from vLLM's answers and from its log."""

import pytest

from poold.engines.control import Probe
from poold.engines.vllm.control import _near_ties
from poold.engines.vllm.engine import Vllm
from poold.engines.vllm.memory import memory_use
from poold.util.units import GIB

LOGPROBS = {
    "tokens": [" Mercury", ","],
    "top_logprobs": [{" Mercury": -1.0, " the": -1.1, " hot": -4.0}, {",": -0.1, " and": -3.0}],
}


@pytest.mark.parametrize(
    ("answer", "is_same"),
    [
        (" Mercury, Venus, and Earth", True),
        (" Mercury, Venus and Mars", True),
        (" the smallest ones", True),
        (" hot and dry", False),
        ("!!!!!!", False),
        ("", False),
    ],
)
def test_a_near_tie_is_no_wrong_answer(answer, is_same):
    probe = Probe(path="/", text=" Mercury, Venus, and Earth", near_ties=tuple(_near_ties(LOGPROBS)))
    assert probe.matches(Probe(path="/", text=answer)) is is_same


def test_a_cache_that_is_too_small_tells_what_the_context_needs():
    use = memory_use(
        "ValueError: To serve at least one request with the model's max seq len (131072), (16.0 GiB KV cache is "
        "needed, which is larger than the available KV cache memory (4.5 GiB)."
    )
    assert (use.ran_short, use.left_for_cache, use.tokens, use.size_of_tokens) == (True, 4.5 * GIB, 131_072, 16 * GIB)


@pytest.mark.parametrize(("version", "exact"), [("0.32.0", False), ("0.35.0rc1", True), ("1.0", True), (None, False)])
def test_newer_versions_pin_only_the_weights_own_size(version, exact):
    assert Vllm.pins_exactly(version) is exact
