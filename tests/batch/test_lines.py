"""Input files as people make them."""

import codecs
import io
import json

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from poold.batch.lines import index_lines, parse_line, result_line
from poold.domain.errors import Code, PoolError
from tests.support.stand_ins.batch_files import CHAT, line

A, B = line("a", text="Grüße").encode(), line("b").encode()


def model_for(name, _):
    if name != "m":
        raise PoolError(Code.MODEL_NOT_FOUND, f"There is no model {name!r}.")
    return name


def index(data, max_lines=3):
    return index_lines(io.BytesIO(data), CHAT, max_lines, model_for)


@pytest.mark.parametrize(
    "data",
    [
        A + B,
        codecs.BOM_UTF8 + A + codecs.BOM_UTF8 + B,
        (A + B).replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + b"\n" + A + b" \r\n\n  " + B.rstrip(),
    ],
)
def test_each_way_of_saving_gives_the_same_lines(data):
    found = index(data)
    spans = found.spans["m"]
    assert not found.problems
    assert [parse_line(data[at : at + size]).custom_id for at, size in zip(spans[::2], spans[1::2], strict=True)] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    ("data", "number", "cause"),
    [
        (A + b"\n{not json\n", 3, "not a JSON object"),
        (A + B + A, 3, "'a' is on line 1 already"),
        (A + line("b", url="/v1/embeddings").encode(), 2, "url must be the batch's endpoint"),
        (A + line("b", "M").encode(), 2, "There is no model 'M'"),
        (A + line("b", stream=True).encode(), 2, "cannot stream"),
        (A + B.replace(b'"b"', b"7"), 2, "custom_id must be text"),
        (A + B.replace(b"Hello", b"Gr\xfc\xdfe"), 2, "not UTF-8"),
        (A + b'{"custom_id": "b", "url": "/v1/chat/completions"}', 2, "body is required"),
        (A + b"".join(line(each).encode() for each in "bcde"), 4, "more than 3 requests"),
        (b"[" + A + b"," + B + b"]", 1, "a JSON array"),
        (json.dumps(json.loads(A), indent=2).encode(), 1, "span several lines"),
        (b"custom_id,prompt\r\na,Hello\r\n", 1, "looks like CSV"),
        (A.decode().encode("utf-16"), 1, "UTF-16"),
        (b"\n\n", None, "holds no request"),
    ],
)
def test_a_bad_line_is_named_with_its_number(data, number, cause):
    (problem,) = index(data).problems
    assert problem.line == number and cause in problem.message


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(
    st.integers(0, len(A)), st.integers(0, 30), st.binary(max_size=12) | st.sampled_from([b"null", b"[]", b'"\\ud800"'])
)
def test_any_damage_to_a_line_is_a_problem_or_a_line_and_never_a_crash(at, cut, patch):
    found = index(A[:at] + patch + A[at + cut :], max_lines=20)
    assert found.problems or len(found.spans["m"]) == 2 * found.total


@pytest.mark.parametrize(("body", "kept"), [(b'{\n "a": 1\n}\n', {"a": 1}), (b"<p>\xff\n", "<p>\ufffd\n")])
def test_a_result_is_one_line_whatever_the_engine_sent(body, kept):
    (only,) = result_line("a\nb", (200, "id", body)).splitlines()
    assert json.loads(only)["response"]["body"] == kept


@pytest.mark.parametrize(
    ("data", "says"),
    [
        ((A + B).replace(b"\n", b"\r"), "carriage return"),
        (b"```jsonl\n" + A + b"```\n", "code fence"),
        (b"# Questions, first try\n" + A, "comment"),
    ],
)
def test_a_pasted_or_old_mac_file_is_named_as_such(data, says):
    [problem] = index(data).problems
    assert says in problem.message
