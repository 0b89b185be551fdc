"""What a remote service gets of a request."""

import json

import pytest

from poold.domain.endpoints import CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, UPSTREAM, Endpoint
from poold.domain.errors import PoolError
from poold.domain.inference import Call, RequestLine
from poold.net.client.outbound import for_service

MESSAGES = Endpoint("/v1/messages")
PHOTO = {"image": "data:image/png;base64," + "QUJD" * 800_000}


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


async def sent(endpoint, body, dropped=(), line=None):
    return json.loads((await for_service(Call(endpoint, json.dumps(body).encode(), b"", line=line), dropped)).body)


@pytest.mark.parametrize("more", [{}, PHOTO], ids=["small", "huge"])
async def test_nothing_is_stored_and_listed_members_are_left_out(more):
    assert await sent(RESPONSES, more, ["store"]) == more | {"store": False}
    assert await sent(UPSTREAM, more, line=RequestLine("POST", "/v1/responses?a=1")) == more | {"store": False}
    assert await sent(CHAT, more | {"store": True, "metadata": {"a": "b"}}) == more | {"store": False}
    assert await sent(EMBEDDINGS, more | {"user": "me", "conversation": "c"}, ["user", "conversation"]) == more


@pytest.mark.parametrize("more", [{}, PHOTO], ids=["small", "huge"])
@pytest.mark.parametrize(
    ("endpoint", "body", "param"),
    [
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"conversation": {"id": "conv_1"}}, "conversation"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"input": said({"type": "input_file", "file_id": "file-1"})}, "file_id"),
        (RESPONSES, {"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]}, "vector_store_ids"),
        (RESPONSES, {"tools": [{"type": "code_interpreter", "container": "cntr_1"}]}, "container"),
        (RESPONSES, {"tools": [{"container": {"type": "auto", "file_ids": ["file-1"]}}]}, "file_ids"),
        (CHAT, {"messages": said({"type": "file", "file": {"file_id": "file-1"}})}, "file_id"),
        (CHAT, {"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]}, "audio"),
        (CHAT, {"extra_body": {"google": {"cached_content": "cachedContents/1"}}}, "cached_content"),
        (MESSAGES, {"messages": said({"type": "image", "source": {"type": "file", "file_id": "f"}})}, "file_id"),
        (MESSAGES, {"container": {"id": "container_1"}}, "container"),
    ],
)
async def test_no_caller_can_name_what_the_service_has_stored(endpoint, body, param, more):
    with pytest.raises(PoolError, match="keeps no state there") as refusal:
        await sent(endpoint, more | body)
    assert (refusal.value.status, refusal.value.param) == (400, param)


@pytest.mark.parametrize(
    ("endpoint", "body"),
    [
        (CHAT, {"tools": [{"function": {"parameters": {"properties": {"file_id": {"type": "string"}}}}}]}),
        (CHAT, {"messages": said({"type": "text", "text": '{"file_id": "a"}'}), "metadata": {"conversation": "c"}}),
        (MESSAGES, {"messages": said({"type": "tool_use", "id": "t", "input": {"container": "web"}})}),
        (COMPLETIONS, {"prompt": [[1, 2], [3]], "conversation": None}),
        (RESPONSES, {"input": [{"id": "msg_1", "role": "assistant", "content": "Hi"}], "background": False}),
        (RESPONSES, {"tools": [{"container": {"type": "auto"}}, {"background": "opaque"}]}),
    ],
)
async def test_the_callers_own_words_are_not_taken_for_state(endpoint, body):
    assert (await sent(endpoint, body)).items() >= body.items()
