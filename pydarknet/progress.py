"""Progress bars on standard error, shown only on a terminal."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich import progress
from rich.console import Console

T = TypeVar("T")


def bar(enabled: bool = True) -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        disable=not (enabled and console.is_terminal),
    )


def track(items: Iterable[T], label: str, total: int | None, enabled: bool = True) -> Iterator[T]:
    with bar(enabled) as shown:
        task = shown.add_task(label, total=total)
        for item in items:
            yield item
            shown.advance(task)
