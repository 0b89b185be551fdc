"""Writes CSV that a spreadsheet reads as it was meant."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

# What a spreadsheet would run as a formula, or turn into a number, a date or a truth value.
_NOT_KEPT_AS_TEXT = re.compile(
    r"[=+\-@\t\r].*|\d[\d.,:/ %+-]*(e[+-]?\d+)?|true|false"
    r"|(\d+[-/ ])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?(2)([-/ ]\d+)?|[-/ ]?\d+)",
    re.IGNORECASE | re.DOTALL,
)


def csv_heading(columns: Sequence[str]) -> bytes:
    """Without the byte order mark, Excel would not read the file as UTF-8."""
    return f"{','.join(columns)}\r\n".encode("utf-8-sig")


def csv_lines(rows: Iterable[Mapping[str, object]], columns: Sequence[str]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([row[name] if name == "day" else _cell(row[name]) for name in columns] for row in rows)
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, str) and _NOT_KEPT_AS_TEXT.fullmatch(value):
        return f"'{value}"
    return format(Decimal(repr(value)), "f") if isinstance(value, float) else value
