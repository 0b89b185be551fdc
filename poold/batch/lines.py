"""Reads and checks the lines of an input file, and writes the lines of the results."""

import codecs
import re
from array import array
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec
from attrs import define, field
from msgspec import Raw

from poold.batch.folder import new_id
from poold.domain.checks import shown
from poold.domain.errors import PoolError
from poold.router.admission.body import JsonBody
from poold.util.json_members import MemberScanner
from poold.util.units import MIB
from poold.wire.batches import BATCH_ENDPOINTS, LineProblem

LONGEST_LINE = 16 * MIB
_LONGEST_ID = 512
_MOST_PROBLEMS = 100
_ONE_A_LINE = "A batch file has one JSON object on each line"
_OTHER_FORMATS = (
    (rb"\xff\xfe|\xfe\xff|.\x00", "The file is in UTF-16. Save it as UTF-8."),
    (rb"PK\x03\x04|\x1f\x8b", f"The file is compressed, or a workbook. {_ONE_A_LINE}."),
    (rb"\[", f"The file is a JSON array. {_ONE_A_LINE}, as `jq -c '.[]'` makes it."),
    (rb"\{$", f"The file's objects span several lines. {_ONE_A_LINE}, as `jq -c .` makes it."),
    (rb"```|#|//", f"The file begins with a comment or a code fence. {_ONE_A_LINE}, and nothing else."),
    (rb"[^{]*[,;\t]", f"The file looks like CSV. {_ONE_A_LINE}."),
)


class InputLine(msgspec.Struct):
    custom_id: Any = None
    method: Any = "POST"
    url: Any = None
    body: Raw = Raw()


class _ResultId(msgspec.Struct):
    custom_id: str


parse_line = msgspec.json.Decoder(InputLine).decode
_parse_result = msgspec.json.Decoder(_ResultId).decode


class _Unusable(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.code, self.message, self.param = code, message, param


class ByteRange(NamedTuple):
    """Where a line is in its file."""

    offset: int
    size: int


@define
class LineIndex:
    """The lines that are still to be answered. It takes 16 bytes for each, so that many batches can wait."""

    spans: dict[str, "array[int]"] = field(factory=dict)
    """Offsets and sizes in turn, by the model that serves the lines."""
    names: set[str] = field(factory=set)
    total: int = 0
    problems: list[LineProblem] = field(factory=list)


def index_lines(
    file: BinaryIO, url: str, max_lines: int | None, model_for: Callable[[str, str], str], done: Collection[str] = ()
) -> LineIndex:
    """`model_for` takes a line's `model` and `custom_id`, and may raise `PoolError`. This blocks."""
    index, first_seen = LineIndex(), dict[str, int]()
    for number, span, data in numbered_lines(file):
        index.total += 1
        try:
            if max_lines and index.total > max_lines:
                raise _Unusable("too_many_tasks", f"The file has more than {max_lines:,} requests. Split it.")
            custom_id, name = _checked(data, url, is_first=index.total == 1)
            if first_seen.setdefault(custom_id, number) != number:
                message = f"The custom_id {shown(custom_id)} is on line {first_seen[custom_id]} already."
                raise _Unusable("duplicate_custom_id", message, "custom_id")
            if custom_id not in done:
                index.spans.setdefault(model_for(name, custom_id), array("q")).extend(span)
            index.names.add(name)
        except (_Unusable, PoolError) as error:
            index.problems.append(
                LineProblem(code=str(error.code), message=error.message, line=number, param=error.param)
            )
            if (
                error.code in ("invalid_file_format", "too_many_tasks", "line_too_long")
                or len(index.problems) == _MOST_PROBLEMS
            ):
                break
    if not index.total:
        index.problems.append(LineProblem(code="empty_file", message="The file holds no request."))
    return index


def numbered_lines(file: BinaryIO) -> Iterator[tuple[int, ByteRange, bytes]]:
    """Empty lines are counted, and left out. A byte order mark may begin any line, since files get joined."""
    number = end = 0
    while raw := file.readline(LONGEST_LINE + 1):
        number, end = number + 1, end + len(raw)
        data = raw.removeprefix(codecs.BOM_UTF8)
        if data and not data.isspace():
            yield number, ByteRange(end - len(data), len(data)), data


def _checked(data: bytes, url: str, *, is_first: bool) -> tuple[str, str]:
    """The line's `custom_id` and `model`."""
    for pattern, message in _OTHER_FORMATS if is_first else ():
        if re.match(pattern, data[:1000].strip()):
            raise _Unusable("invalid_file_format", message)
    if len(data) > LONGEST_LINE:
        raise _Unusable("line_too_long", f"The line is longer than {LONGEST_LINE // MIB} MB.")
    try:
        data.decode()
        line = parse_line(data)
    except UnicodeDecodeError:
        raise _Unusable("invalid_json_line", "The line is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        if b"}\r{" in data:
            message = "The file's lines end with a carriage return alone. Save it with LF or CRLF."
            raise _Unusable("invalid_file_format", message) from None
        raise _Unusable("invalid_json_line", f"The line is not a JSON object: {error}.") from None
    if not (isinstance(line.custom_id, str) and 0 < len(line.custom_id) <= _LONGEST_ID):
        raise _Unusable(
            "invalid_custom_id", f"custom_id must be text in quotes, of 1 to {_LONGEST_ID} characters.", "custom_id"
        )
    if str(line.method).upper() != "POST":
        raise _Unusable("invalid_method", f"method must be 'POST', not {shown(line.method)}.", "method")
    if line.url != url:
        raise _Unusable(
            "mismatched_endpoint", f"url must be the batch's endpoint {url!r}, not {shown(line.url)}.", "url"
        )
    if not len(line.body):
        raise _Unusable("missing_required_parameter", "body is required.", "body")
    body = JsonBody(bytes(line.body), BATCH_ENDPOINTS[url])
    if body.fields.stream:
        raise _Unusable("invalid_request", "A batch cannot stream. Leave out stream.", "body.stream")
    return line.custom_id, body.model


def id_of_line(data: bytes) -> str:
    """For a line that has passed its check, which ran with more room on the stack."""
    try:
        return str(parse_line(data).custom_id)
    except RecursionError:
        values = {each.name: each.value for each in MemberScanner().feed(data)}
        return msgspec.json.decode(values["custom_id"] or b"", type=str)


def id_of_result(line: bytes) -> str:
    return _parse_result(line.partition(b',"response":')[0] + b"}").custom_id


def result_line(custom_id: str, response: tuple[int, str, bytes] | None, error: tuple[str, str] | None = None) -> bytes:
    """`response` is a status, a request's id and a body. `error` is a code and a message."""
    result = {
        "id": new_id("batch_req_"),
        "custom_id": custom_id,
        "response": response and {"status_code": response[0], "request_id": response[1], "body": _as_json(response[2])},
        "error": error and {"code": error[0], "message": error[1]},
    }
    return msgspec.json.encode(result) + b"\n"


def _as_json(body: bytes) -> Raw | str:
    try:
        return Raw(msgspec.json.format(body, indent=-1))
    except (ValueError, RecursionError):
        return body.decode(errors="replace")
