"""Messages on standard error, and tables on standard output."""

import logging
import sys
from collections.abc import Iterable, Sequence

import click
from rich.cells import cell_len


class Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " * (record.levelno > logging.INFO)
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns are aligned right, unless their header starts with `<`.

    rich's own tables take a fifth of a second for the layers of yolov4.
    """
    lines = [[header.lstrip("<") for header in headers], *(list(map(str, row)) for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        gaps = (" " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
        cells = zip(headers, line, gaps, strict=True)
        padded = "  ".join(text + gap if h[:1] == "<" else gap + text for h, text, gap in cells)
        click.secho(padded.rstrip(), bold=number == 0)
