"""Progress bars on standard error, shown only on a terminal."""

import sys
from collections.abc import Iterable, Iterator

from rich import progress
from rich.console import Console


def bar(enabled: bool = True) -> progress.Progress:
    """A Rich progress bar that the caller updates. Text printed meanwhile scrolls above it."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        refresh_per_second=2,
        disable=not (enabled and console.is_terminal),
    )


def track[T](
    items: Iterable[T], label: str, total: int | None, enabled: bool = True
) -> Iterator[T]:
    """Yield the items while showing a progress bar."""
    with bar(enabled) as shown:
        task = shown.add_task(label, total=total)
        for item in items:
            yield item
            shown.advance(task)
