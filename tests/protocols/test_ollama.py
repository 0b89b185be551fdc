"""The parts of Ollama's API that depend on where an engine cuts its text."""

import pytest

from poold.protocols.ollama.thoughts import Thoughts


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("\n<think>\na < b</think>\n\nYes </think>", ("a < b", "Yes </think>")),
        ("<think>cut at </thi", ("cut at </thi", "")),
        (" <thing> <think>", ("", " <thing> <think>")),
        ("<thi", ("", "<thi")),
    ],
)
def test_thoughts_are_found_however_the_text_is_cut(text, wanted):
    for size in range(1, len(text) + 1):
        thoughts = Thoughts()
        pairs = [*(thoughts.split(text[at : at + size]) for at in range(0, len(text), size)), thoughts.rest()]
        assert tuple(map("".join, zip(*pairs, strict=True))) == wanted
