"""Finding the model in a body, which must be the one that the engine will find."""

import asyncio
import email.policy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from poold.domain.endpoints import CHAT
from poold.domain.errors import PoolError
from poold.router.admission.body import Edits, FormBody, JsonBody

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)

BOUNDARY = b"x-edge"
CONTENT_TYPE = "multipart/form-data; boundary=x-edge"
MODEL_HEADS = [
    b'Content-Disposition: form-data; name="model"',
    b"content-disposition:form-data;name=model",
    b'Content-Type: text/plain\r\nCONTENT-DISPOSITION: form-data; other="a;b"; NAME="model"',
]
OTHER_HEADS = [
    b'Content-Disposition: form-data; name="file"; filename="model"',
    b'Content-Disposition: form-data; filename="a; name=model; b"; name="file"',
    b'Content-Disposition: form-data; name="file"; filename="a\\"; name=model; b"',
    b"Content-Disposition: form-data; name=file; filename*=utf-8''model",
    b'X-Note: name="model"\r\nContent-Disposition: form-data; name="models"',
]
# Files are made of the pieces that could mislead a parser.
PIECES = [b"\r\n", b"\r", b"\n", b"--", b"--x-edg", b" --x-edge", b"\r\n\r\n", b"\xff\0", *MODEL_HEADS]
contents = st.lists(st.sampled_from(PIECES) | st.binary(max_size=8), max_size=8).map(b"".join)
others = st.lists(st.tuples(st.sampled_from(OTHER_HEADS), contents), max_size=3)
names = st.sampled_from(["m", "org/name:v1", "modèle"])
models = st.tuples(st.sampled_from(MODEL_HEADS), names.map(str.encode))


def edited(body, model):
    return asyncio.run(body.edited(Edits(model)))


def form(parts, preamble=b""):
    return preamble + b"".join(b"--%b\r\n%b\r\n\r\n%b\r\n" % (BOUNDARY, *part) for part in parts) + b"--x-edge--\r\n"


def model_by_another_parser(body):
    message = email.message_from_bytes(
        f"Content-Type: {CONTENT_TYPE}\r\n\r\n".encode() + body, policy=email.policy.HTTP
    )
    parts = [part for part in message.walk() if part.get_param("name", header="Content-Disposition") == "model"]
    return parts[-1].get_payload(decode=True).decode()


@seeded
@given(others, st.lists(models, min_size=1, max_size=2), others, st.sampled_from([b"", b"\r\n", b"a --x-edge\r\n"]))
def test_the_last_model_field_is_found_wherever_it_stands_and_only_it_is_replaced(before, fields, after, preamble):
    body = form([*before, *fields, *after], preamble)
    peeked = FormBody(body, CONTENT_TYPE)
    assert peeked.model == fields[-1][1].decode() == model_by_another_parser(body)
    assert edited(peeked, peeked.model) == body
    assert edited(peeked, "new") == form([*before, *fields[:-1], (fields[-1][0], b"new"), *after], preamble)


@seeded
@given(others)
def test_nothing_else_is_taken_for_the_model(parts):
    with pytest.raises(PoolError, match="model is required"):
        FormBody(form(parts), CONTENT_TYPE)


@seeded
@given(others, models, st.data())
def test_a_damaged_form_is_read_or_refused_as_a_bad_request(parts, field, data):
    body = form([*parts, field])
    at = data.draw(st.integers(0, len(body) - 3))
    with pytest.raises(PoolError, match="cut short"):
        FormBody(body[:at], CONTENT_TYPE)
    damaged = body[:at] + data.draw(contents) + body[at + data.draw(st.integers(0, 9)) :]
    try:
        assert FormBody(damaged, CONTENT_TYPE).model
    except PoolError as error:
        assert error.status == 400


@pytest.mark.parametrize(
    "content_type",
    ['Multipart/Form-Data; BOUNDARY="x-edge"', 'multipart/form-data; note="boundary=no"; boundary=x-edge; a=b'],
)
def test_the_boundary_is_read_as_a_parameter(content_type):
    assert FormBody(form([(MODEL_HEADS[0], b"m")]), content_type).model == "m"


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([(b"Content-Disposition: form-data; name*=utf-8''model", b"other")], "encoded name"),
        ([(OTHER_HEADS[0], b"\r\n--x-edgeX\r\n" + MODEL_HEADS[0] + b"\r\n\r\nother")], "boundary"),
        ([(OTHER_HEADS[0], b"")] * 200, "more than 200 parts"),
    ],
)
def test_a_form_that_parsers_would_read_differently_or_slowly_is_refused(parts, words):
    with pytest.raises(PoolError, match=words):
        FormBody(form([(MODEL_HEADS[0], b"m"), *parts]), CONTENT_TYPE)


def test_a_new_model_leaves_the_other_values_byte_for_byte():
    values = rb'"big":123456789012345678901234567890,"x":1.50e0,"nested":{ "model" : "\u00e9" }'
    assert edited(JsonBody(b'{"model":"a",%b}' % values, CHAT), "b") == b'{"model":"b",%b}' % values


@seeded
@given(
    st.lists(st.sampled_from(['"', "\\", "é", "😀", '"model":"x"', "}"]), max_size=5).map("".join),
    st.binary(max_size=4),
    st.integers(0, 60),
)
def test_damaged_json_is_read_as_python_reads_it_or_refused(text, noise, at):
    body = json.dumps({"messages": text, "model": "m", "user": text}).encode()
    body = body[:at] + noise + body[at:]
    with suppress(PoolError):
        assert JsonBody(body, CHAT).model == json.loads(body.decode("utf-8-sig", "replace"))["model"]


def test_a_part_with_too_many_headers_is_refused_for_that():
    body = b"--b\r\nX-Long: " + b"x" * 4200 + b"\r\n\r\nm\r\n--b--\r\n"
    with pytest.raises(PoolError, match="more than 4096 bytes of headers"):
        FormBody(body, "multipart/form-data; boundary=b")


async def turns_during(work):
    """The work's result, and how often the event loop came round meanwhile."""
    task, turns = asyncio.create_task(work), 0
    while not task.done():
        await asyncio.sleep(0)
        turns += 1
    return task.result(), turns


@pytest.mark.parametrize(
    "filler", [b'"%b"' % (rb"x\"\\" * 2_000_000), b"[%b1]" % (b'{"model":[]},' * 800_000)], ids=["text", "tables"]
)
async def test_a_huge_body_is_read_and_edited_in_steps_and_as_a_small_one_is(filler):
    data = b'{"model": "first", "messages": %b, "mod\\u0065l": "m", "stream": true, "seed": null }\n' % filler
    body, turns = await turns_during(JsonBody.read(data, CHAT))
    assert (body.model, body.fields.stream, bytes(body.fields.messages)) == ("m", True, filler)
    sent, more_turns = await turns_during(body.edited(Edits("new", {"seed": 1}, {}, {"stream_options": {}})))
    assert sent == b'{"model":"new","messages":%b,"stream":true,"seed":1,"stream_options":{}}' % filler
    assert min(turns, more_turns) > len(data) >> 18

    for damaged in (data[:-3], data + b"{}", b"[%b]" % data):
        with pytest.raises(PoolError, match="not valid JSON"):
            await JsonBody.read(damaged, CHAT)
