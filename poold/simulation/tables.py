"""Reads trace files as people and spreadsheets save them. Whatever is wrong is named with its line."""

import csv
import gzip
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain, zip_longest
from pathlib import Path

from attrs import frozen

from poold.domain.checks import shown
from poold.util.units import plural

LATEST_S = 1e11
"""Unix time is far below this in seconds, and above it in milliseconds."""

_DELIMITERS = (",", ";", "\t", "|", " ")
_HEADER_WITHIN = 50
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


class TraceError(Exception):
    """A trace cannot be used. The message names the file, the line and the fix."""


def read_lines(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if data.startswith(b"PK\x03\x04"):
        raise TraceError(f"{path} is a workbook or an archive. Save the trace as CSV.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise TraceError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    return re.split(r"\r\n?|\n", text.rstrip("\x1a"))


@frozen
class Row:
    where: str
    cells: Mapping[str, str]
    decimal_comma: bool
    """The delimiter is not a comma, so a comma may be a decimal separator."""
    comma_is_proven: bool
    """The file holds a number, such as 0,5, whose comma cannot be a thousands separator."""

    def wrong(self, column: str, wanted: str) -> TraceError:
        return TraceError(f"{self.where}: {column} must be {wanted}, not {shown(self.cells.get(column, ''))}.")

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise TraceError(f"{self.where}: {column} is empty. Fill it in, or remove the line.")
        return self.cells[column]

    def number(self, column: str) -> float:
        text = self.text(column)
        if _GROUPED.fullmatch(text) and ("," in text) != self.comma_is_proven:
            raise self.wrong(column, "a number whose separator cannot be one of thousands, such as 1200 or 1.2")
        text = text.replace(",", ".") if self.decimal_comma else text
        if not _NUMBER.fullmatch(text) or not 0 <= float(text) < math.inf:
            raise self.wrong(column, "a plain number, 0 or more")
        return float(text)

    def optional(self, column: str) -> float | None:
        return self.number(column) if self.cells.get(column) else None

    def moment(self, column: str) -> float:
        """Seconds, or an ISO 8601 time, which is taken as UTC if it has no zone."""
        text = self.text(column)
        if re.fullmatch(r"[-+0-9.,eE]+", text) and not re.match(r"[0-9]{4}-", text):
            if (seconds := self.number(column)) > LATEST_S:
                raise self.wrong(column, "seconds, and not milliseconds")
            return seconds
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        raise self.wrong(column, "seconds, or a time such as 2030-01-31T12:00:00")


def read_rows(
    path: Path, lines: Sequence[str], columns: Mapping[str, Sequence[str]], needed: Sequence[str]
) -> list[Row]:
    """The rows under the first line that names the `needed` columns. `columns` lists their spellings."""
    first, delimiter, header = _find_header(path, lines, columns, needed)
    commas = delimiter != ","
    split = list(_split(path, lines, first, delimiter))
    proven = commas and any(
        re.fullmatch(r"[0-9]*,[0-9]+", cell) and not _GROUPED.fullmatch(cell) for _, cells in split for cell in cells
    )
    rows = []
    for where, cells in split:
        if any(cells[len(header) :]):
            fix = "Put text with a delimiter in quotes, and write numbers as 1234.5"
            raise TraceError(f"{where}: it has {plural(len(cells), 'cell')}, and the header has {len(header)}. {fix}.")
        if _named(cells, columns)[: len(header)] != header:
            rows.append(Row(where, dict(zip_longest(header, cells[: len(header)], fillvalue="")), commas, proven))
    return rows


def _find_header(
    path: Path, lines: Sequence[str], columns: Mapping[str, Sequence[str]], needed: Sequence[str]
) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN], 1):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                header = _named(_cells(line.lstrip("#"), delimiter), columns)
                known = [name for name in header if name in columns]
                if not set(needed) <= set(known):
                    continue
                if twice := next((name for name in known if known.count(name) > 1), None):
                    raise TraceError(f"{path}, line {number}: two columns give the {twice}. Rename or remove one.")
                return number, delimiter, header
    number, line = next(((number, line) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
    raise TraceError(
        f"{path}, line {number}: {shown(line)} is no header. A trace begins with 'time,model' (arrivals) "
        "or 'model,start_s,rate_per_s' (rates), or is an audit log."
    )


def _split(path: Path, lines: Sequence[str], first: int, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    numbered = enumerate(lines[first:], first + 1)

    def rest_of_quote(where: str) -> Iterator[str]:
        for _, line in numbered:
            yield line
        raise TraceError(f"{where}: a quote opens here and never closes.")

    for number, line in numbered:
        if line.lstrip().startswith("#"):
            continue
        where = f"{path}, line {number}"
        try:
            cells = _cells(line, delimiter, rest_of_quote(where))
        except csv.Error as error:
            raise TraceError(f"{where}: {error}.") from None
        if any(cells):
            yield where, cells


def _cells(line: str, delimiter: str, more: Iterable[str] = ()) -> list[str]:
    """Splits a line into cells. Further lines are read from `more` only while a quoted cell is open."""
    lines = chain([line.strip() if delimiter == " " else line], more)
    return [cell.strip() for cell in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])]


def _named(cells: Sequence[str], columns: Mapping[str, Sequence[str]]) -> list[str]:
    plain = (re.sub(r"[\W_]+", "_", cell.lower()).strip("_") for cell in cells)
    return [next((name for name, others in columns.items() if cell in (name, *others)), cell) for cell in plain]
