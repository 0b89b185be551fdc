"""The guess at a prompt's tokens."""

import base64
import json
import os

import pytest

from poold.router.admission.tokens import guess_tokens

BLOB = base64.b64encode(os.urandom(112_000)).decode()
MEDIA = [
    {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BLOB}"}},
    {"type": "input_image", "image_url": f"data:image/jpeg;base64,{BLOB}"},
    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BLOB}},
    {"type": "input_audio", "input_audio": {"data": BLOB, "format": "wav"}},
    {"type": "file", "file": {"file_data": BLOB}},
]


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("part", MEDIA, ids=lambda part: part["type"])
def test_media_count_about_a_thousand_tokens_each_and_the_text_around_them_counts_too(part, separators):
    text = {"type": "text", "text": "word " * 8000}
    body = json.dumps({"messages": [{"content": [part, text, part, part]}]}, separators=separators).encode()
    assert 13_000 <= guess_tokens(body) <= 13_200


def test_long_text_is_not_taken_for_media_and_is_not_capped_at_a_small_context():
    body = json.dumps({"source": {"type": "text", "data": "word " * 100_000}}).encode()
    assert guess_tokens(body) == len(body) // 4
