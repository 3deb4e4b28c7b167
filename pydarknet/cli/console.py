"""Messages on standard error, and tables on standard output."""

import logging
import sys
from collections.abc import Iterable, Sequence


class Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " * (record.levelno > logging.INFO)
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns are aligned right, unless their header starts with `<`. Lines are never wrapped."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        grid.add_column(header.lstrip("<"), justify="left" if header[:1] == "<" else "right")
    for row in rows:
        grid.add_row(*map(str, row))
    Console(markup=False, emoji=False, highlight=False, width=1000).print(grid)
