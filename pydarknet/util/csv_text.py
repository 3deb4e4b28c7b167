"""Writing CSV that spreadsheets open safely."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")


def as_text(cell: str) -> str:
    """A name with an apostrophe before it, if a spreadsheet would take it for a formula."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def lines(rows: Iterable[Iterable[object]], line_end: str = "\n") -> str:
    """Format rows as the lines of a CSV."""
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end).writerows(rows)
    return text.getvalue()


def encoded(rows: Iterable[Iterable[object]]) -> bytes:
    """Format rows as the bytes of a CSV file, in UTF-8 with CRLF."""
    return lines(rows, "\r\n").encode(errors="backslashreplace")
