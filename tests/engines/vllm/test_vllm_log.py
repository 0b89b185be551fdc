import pytest

from poold.domain.errors import Code
from poold.domain.failures import Retry
from poold.engines.vllm.log import diagnose

CORE = "(EngineCore pid=52) ERROR 12-25 10:09:54 [core.py:1200] "
AFTERMATH = (
    '(APIServer pid=51)   File "vllm/v1/engine/utils.py", line 9, in wait\n' * 80
    + "(APIServer pid=51) RuntimeError: Engine core initialization failed. See root cause above.\n"
)


@pytest.mark.parametrize(
    ("log", "says", "retry", "code"),
    [
        (
            "usage: ...\napi_server.py: error: unrecognized arguments: --nope\n",
            "--nope",
            Retry.NEVER,
            Code.ENGINE_FAILED,
        ),
        (
            "ValidationError: 1 validation error for ModelConfig\n  Value error, User-specified max_model_len (9999) "
            "is greater than the derived max_model_len (8192)\n    For further information visit ...\n",
            "Lower max_model_len",
            Retry.WITH_LESS_CONTEXT,
            Code.ENGINE_FAILED,
        ),
        (
            "httpx.HTTPStatusError: Client error '403 Forbidden' for url 'org/typo'\n"
            + "  File ...\n" * 80
            + "OSError: We couldn't connect to 'https://huggingface.co' to load the files\n",
            "check its id",
            Retry.NEVER,
            Code.ENGINE_FAILED,
        ),
        (
            f"{CORE}    raise ValueError(\n{CORE}ValueError: Free memory on device cuda:0 (3.1/24.0 GiB) on startup is "
            f"less than desired GPU memory utilization\n{AFTERMATH}",
            "3.1/24.0 GiB",
            Retry.SOON,
            Code.RESOURCE_INSUFFICIENT,
        ),
        (
            f"{CORE}PermissionError: [Errno 13] lock file belongs to uid 1000, not to this process's account or the "
            f"directory's owner: '/tmp/f5bforg-name.lock'\n{AFTERMATH}",
            "remove that file",
            Retry.NEVER,
            Code.ENGINE_FAILED,
        ),
        (
            f"{CORE}KeyError: 'lm_head.weight'\n{AFTERMATH}",
            "KeyError: 'lm_head.weight'",
            Retry.SOON,
            Code.ENGINE_FAILED,
        ),
    ],
)
def test_the_telling_line_is_found_wherever_it_stands(log, says, retry, code):
    failure = diagnose("WARNING 12-25 [x.py:1] may run out of memory\n" + log)
    assert says in failure.message
    assert "\n" not in failure.message
    assert (failure.retry, failure.code) == (retry, code)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        (
            "max_num_seqs (1024) exceeds available Mamba cache blocks (62). Each decode sequence requires one",
            ("--max-num-seqs", "62"),
        ),
        (
            "Free memory on device cuda:1 (77.25/80.0 GiB) on startup is less than desired GPU memory utilization "
            "(0.9878, 79.02 GiB). Decrease GPU memory utilization",
            ("--gpu-memory-utilization", "0.9625"),
        ),
        (
            "Free memory on device cuda:0 (40.0/80.0 GiB) on startup is less than desired GPU memory utilization "
            "(0.9, 72.0 GiB).",
            None,
        ),
    ],
)
def test_a_remedy_is_read_from_vllms_own_figures(line, remedy):
    assert diagnose(f"{CORE}ValueError: {line}\n{AFTERMATH}").remedy == remedy


def test_a_log_without_a_cause_gives_none():
    assert diagnose("INFO 12-25 [x.py:1] Application startup complete.\n") is None
