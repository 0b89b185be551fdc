"""What Ollama's API does to a reply's text and to a long chat."""

import json

import pytest

from poold.protocols.ollama.shortening import shortened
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


@pytest.mark.parametrize(("share", "wanted"), [(0.99, "suatu"), (0.1, "su")])
def test_a_chat_loses_whole_turns_and_keeps_its_system_prompt(share, wanted):
    roles = ["system", "user", "assistant", "user", "assistant", "tool", "user"]
    chat = json.dumps({"messages": [{"role": role} for role in roles]}).encode()
    short = shortened(chat, share)
    assert "".join(each["role"][0] for each in json.loads(short)["messages"]) == wanted
    assert (shortened(short, share) is None) == (wanted == "su")
