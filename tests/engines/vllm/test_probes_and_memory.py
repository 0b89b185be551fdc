"""What poold reads from vLLM's answers and from its log."""

import pytest

from poold.domain.models.facts import ModelFacts
from poold.domain.models.level import Level
from poold.engines.control import Probe
from poold.engines.vllm.control import _near_ties
from poold.engines.vllm.log import memory_use
from poold.models.instance import Assignment
from poold.models.spec import ModelSpec
from poold.util.units import GIB
from poold.worker.instance.driver import Slept
from poold.worker.instance.health import answers_as_before
from poold.worker.instance.record import EngineRecord, InstanceRecord, SleepRecord
from poold.worker.instance.sleep import after_sleep
from poold.worker.views import pinned_at_level1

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
def test_newer_versions_pin_only_the_weights_own_size_and_free_it_at_level_2(version, exact):
    assignment = Assignment(id="1", spec=ModelSpec(alias="m", model_name="m"), facts=ModelFacts(weights_bytes=GIB))
    record = InstanceRecord(assignment=assignment, created_at=0, engine=EngineRecord(version=version))
    record.sleep = SleepRecord(holds_ram=True, depth=Level.SLEEP_2)
    record.sleep = after_sleep(record, Slept({}, None))
    assert (pinned_at_level1(record), record.sleep.holds_ram) == ((GIB, False) if exact else (2 * GIB, True))


@pytest.mark.parametrize(
    ("answers", "is_right"), [(["by chance", "right"], True), (["wrong", "wrong", "right"], False)]
)
async def test_a_wrong_answer_is_asked_for_once_more(answers, is_right):
    class Engine:
        async def repeat(self, probe):
            return Probe(path="/", text=answers.pop(0))

    assert await answers_as_before(Engine(), Probe(path="/", text="right")) is is_right
