"""What poold reads from logs of a start on a GPU. Their lines come from the wheel's own format strings."""

import pytest

from poold.domain.errors import Code
from poold.domain.failures import WITHOUT, Retry
from poold.engines.fake_server import memory as fake
from poold.engines.fake_server.options import parse
from poold.engines.vllm.log import diagnose, memory_use
from poold.engines.vllm.names import Message
from poold.util.units import GIB
from tests.official.wheel import installed

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("wheel")]


def info(message, *values):
    return "(EngineCore pid=52) INFO 12-25 10:09:54 [file.py:1] " + installed().line(message, *values)


def error(message, *values):
    return "(EngineCore pid=52) ERROR 12-25 10:09:54 [core.py:1] ValueError: " + installed().line(message, *values)


def until_warm(cache_gib):
    """The estimate is 3.5 GiB."""
    after = info(Message.CACHE_AFTER_WARM_UP, 7.1, 0.02, 0.6, 0.5, 0.6, 1280, cache_gib, 20.0, 18.5)
    return info(Message.WEIGHTS, 15.0, 4.2) + info(Message.CACHE_ESTIMATE, 3.5) + after


def test_the_settled_cache_counts_and_not_the_estimate():
    tokens = info(Message.CACHE_TOKENS, "GPU", "20,480", "8,192", 2.5)
    use = memory_use(until_warm(2.75) + tokens + info(Message.CACHE_SETTLED, 1280, "2.50"))
    assert (use.weights, use.left_for_cache, use.size_of_tokens) == (15 * GIB, 2.5 * GIB, 2.5 * GIB)
    assert (use.tokens, use.context, use.ran_short) == (20_480, 8192, False)


def test_the_estimate_counts_where_vllm_settles_nothing():
    assert memory_use(info(Message.CACHE_ESTIMATE, 3.5)).left_for_cache == 3.5 * GIB


def test_a_start_that_runs_short_after_its_warm_up_tells_what_was_really_left():
    log = until_warm(2.5) + error(Message.CACHE_TOO_SMALL, 24_576, 3.0, 2.49)
    use = memory_use(log)
    assert (use.ran_short, use.left_for_cache, use.tokens, use.size_of_tokens) == (True, 2.5 * GIB, 24_576, 3 * GIB)
    assert diagnose(log).retry is Retry.WITH_LESS_CONTEXT


@pytest.mark.parametrize("message", [Message.NO_CACHE, Message.NO_CONTEXT_FITS])
def test_no_cache_at_all_after_the_warm_up_is_a_shortfall(message):
    log = until_warm(0.0) + error(message)
    assert memory_use(log).ran_short and memory_use(log).left_for_cache < 0
    assert diagnose(log).code is Code.RESOURCE_INSUFFICIENT


@pytest.mark.parametrize(
    ("message", "values", "remedy"),
    [
        (Message.TOO_FEW_STATES, (256, 62), ("--max-num-seqs", "62")),
        (Message.TOO_LITTLE_FREE, ("cuda:0", 77.25, 80.0, 0.9878, 79.02), ("--gpu-memory-utilization", "0.9625")),
        (Message.LACKS_COHERE_PACKAGE, (), ("--tool-call-parser", WITHOUT)),
    ],
)
def test_remedies(message, values, remedy):
    assert diagnose(error(message, *values)).remedy == remedy


def test_the_fake_engine_logs_its_memory_in_vllms_words(capsys):
    fake.settle_cache(parse(["--fake-weights-gib=8", "--fake-activations-gib=1", "--fake-graphs-gib=1"]), 12)
    assert capsys.readouterr().out == "".join(
        "INFO " + installed().line(*each)
        for each in (
            (Message.WEIGHTS, "8.00", 0.1),
            (Message.CACHE_ESTIMATE, "3.00"),
            (Message.CACHE_AFTER_WARM_UP, "3.00", 0.0, 1.0, 1.0, 0.0, 2048, "2.00", "12.00", "12.00"),
            (Message.CACHE_SETTLED, 2048, "2.00"),
        )
    )
