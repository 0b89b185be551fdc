"""What poold makes of each engine's words for a request that does not fit."""

import json

import pytest

from poold.domain.inference import Answer
from poold.router.dispatch.engines import overflow_in
from poold.wire.routes import Route

IS = "This model's maximum context length is 8192 tokens. However, "
SGLANG = "Requested token count exceeds the model's maximum context length of 8192 tokens. You requested "


@pytest.mark.parametrize(
    ("engine", "message", "limit", "lowered"),
    [
        ("vllm", "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=8192.", 32000, 8192),
        ("vllm", IS + "you requested 9000 tokens (1000 in the messages, 8000 in the completion).", 8000, 7192),
        ("vllm", IS + "you requested 8192 output tokens and your prompt contains at least 1 input tokens.", 8192, 4096),
        ("vllm", IS + "you requested 0 output tokens and your prompt contains at least 8193 input tokens.", 0, 0),
        ("vllm", IS + "you requested 9100 tokens (9000 in the messages, 100 in the completion).", 100, 0),
        ("vllm", IS + "your prompt contains at least 8193 input tokens, even without any output tokens.", 8192, 0),
        (
            "llamacpp",
            "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it",
            100,
            0,
        ),
        ("command", "The input (9000 tokens) is longer than the model's context length (8192 tokens).", 100, 0),
        ("command", SGLANG + "1000 tokens from the input messages and 8000 tokens for the completion.", 8000, 7192),
        ("vllm", "The engine prompt length 8192 exceeds the max_model_len 8192. Please reduce prompt.", 100, 0),
    ],
)
def test_the_limit_is_lowered_only_where_that_can_help(engine, message, limit, lowered):
    answer = Answer(400, b"", json.dumps({"error": {"message": message}}).encode(), 0)
    # Any engine may be behind a remote service.
    for name in (engine, "remote"):
        overflow = overflow_in(answer, Route(alias="m", engine=name))
        assert (overflow.context, overflow.lowered(limit)) == (8192, lowered)


@pytest.mark.parametrize("body", [b'{"error": {"message": "temperature is too high"}}', b'{"error": 1}', b"[]", b"<p>"])
def test_another_refusal_is_left_alone(body):
    assert overflow_in(Answer(400, b"", body, 0), Route(alias="m", engine="vllm")) is None
