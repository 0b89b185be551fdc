"""The scanner against Python's own parser, however the text is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from poold.util.json_members import LONGEST_KEPT, MemberScanner

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
texts = st.lists(st.sampled_from(['"', "\\", "{", "}", "[", "]", ",", ":", "é", "usage", " "]), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
)
objects = st.dictionaries(texts, values, min_size=1, max_size=4)


def scanned(data, size):
    scanner = MemberScanner()
    members = [member for at in range(0, len(data), size) for member in scanner.feed(data[at : at + size])]
    return members if scanner.is_whole else None


@seeded
@given(objects, st.sampled_from([None, 1]), st.integers(1, 40))
def test_it_finds_what_a_parser_finds(value, indent, size):
    data = b" %b\n" % json.dumps(value, indent=indent).encode()
    members = scanned(data, size)
    assert {name: json.loads(data[span]) for name, span, _ in members} == value
    assert {name: json.loads(kept) for name, _, kept in members} == value
    assert scanned(data.rstrip()[:-1], size) is None


@pytest.mark.parametrize("size", [1, 100])
@pytest.mark.parametrize(
    "data", [b"[1]", b'x{"a":1}', b'{"a":1}x', b'{"a":1}{}', b'{"a":1]', b'{"a"}', b'{"a":}', b'{"a":1,}', b"}"]
)
def test_what_is_no_object_is_refused(data, size):
    with pytest.raises(ValueError):
        scanned(data, size)


def test_neither_a_long_value_nor_endless_members_are_kept():
    members = scanned(b'{"a": "%b", "b": 1}' % (b"x" * LONGEST_KEPT), 1000)
    assert [(name, value) for name, _, value in members] == [("a", None), ("b", b"1")]
    with pytest.raises(ValueError, match="too many members"):
        scanned(b"{%b}" % (b'"a":1,' * 10_000), 1000)
