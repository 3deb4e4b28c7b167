"""Running a detector over a command's sources, and passing its results on."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli.console import is_leader
from pydarknet.errors import DarknetError
from pydarknet.util import interrupts

if TYPE_CHECKING:
    from pydarknet.inference.detections import Detections
    from pydarknet.inference.detector import Detector
    from pydarknet.inference.outputs import Sink
    from pydarknet.inference.sharing import Share
    from pydarknet.media.video import Video
    from pydarknet.runtime.distributed import ProcessGroup

log = logging.getLogger(__name__)
_FEW_IMAGES = 8


class Failures:
    """Inputs and outputs that went wrong. Each is reported at once, and the command goes on."""

    def __init__(self) -> None:
        self._count = 0

    def report(self, error: DarknetError) -> None:
        """Print the message, and remember to exit with status 1."""
        log.error(str(error))
        self._count += 1

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Report a DarknetError instead of raising it. It works as a decorator too."""
        try:
            yield
        except DarknetError as error:
            self.report(error)

    def exit_if_any(self) -> None:
        """Exit with status 1 if any failure was reported."""
        if self._count:
            raise click.exceptions.Exit(1)


def is_brief(inputs: Sequence[Path | Video]) -> bool:
    """Whether the inputs are so few images that full optimisation would cost more than it saves."""
    return len(inputs) <= _FEW_IMAGES and all(isinstance(each, Path) for each in inputs)


def may_be_live(inputs: Sequence[Path | Video]) -> bool:
    """Whether any input may be a live source, whose results must be saved as they come."""
    return any(not isinstance(each, Path) and each.may_be_live for each in inputs)


def tune_allocator(device: str | None) -> None:
    """On a CPU, make the allocator keep freed memory. Call it before loading a model.

    Packed weights then reuse the memory of the plain ones.
    """
    from pydarknet.runtime.cpu.memory import keep_freed_memory
    from pydarknet.runtime.devices import choose_device

    if choose_device(device).type == "cpu":
        keep_freed_memory()


@contextmanager
def saving_pictures(
    out: Path, inputs: Sequence[Path | Video], failures: Failures, group: ProcessGroup
) -> Iterator[Sink]:
    """A sink that saves drawings. However it ends, it finishes them and says what was saved."""
    from pydarknet.inference.pictures import Pictures

    pictures = Pictures(out, inputs, failures.report)
    saved = [pictures.written]
    try:
        with closing(pictures):
            yield pictures
        saved = group.gathered(pictures.written)
    finally:
        paths = list(itertools.chain(*saved))
        if paths:
            log.info(f"Saved {len(paths):,} files in {out}" if paths[1:] else f"Saved {paths[0]}")


def feed(
    detector: Detector,
    share: Share,
    failures: Failures,
    reports: Sequence[Sink],
    writers: Sequence[Sink],
    **options: Any,
) -> None:
    """Detect in this process's sources, and pass the results on.

    `writers` get this process's results, with their pixels. `reports` get every process's.
    `options` are for `Detector.stream`.
    """
    from pydarknet.inference import outputs
    from pydarknet.util import machine, progress

    videos = [each for each in share.inputs if not isinstance(each, Path)]
    images = len(share.inputs) - len(videos)
    options["keep_pixels"] = bool(writers)
    pacer = machine.Pacer()

    def own_results() -> Generator[Detections]:
        with progress.bar(is_leader() and (images > 1 or bool(videos))) as bar:
            task = bar.add_task("Detecting")
            done = last_frame = 0
            for found in detector.stream(share.inputs, failures.report, **options):
                found = outputs.shown(found)
                with _unbroken():
                    yield replace(found, heatmap=None)  # It is too large to send to a process.
                    for write in writers:
                        write(found)
                total = images + sum(video.track.length or 0 for video in videos)
                frame = 1 if found.clock else found.frame or 1
                done += frame - last_frame if frame > last_frame else 1  # With the frames skipped.
                last_frame = frame
                bar.update(task, completed=done, total=total or None)
                pacer.keep_to_limit()

    with closing(own_results()) as results:
        for found in share.merged(results):
            for report in reports:
                report(found)


@contextmanager
def _unbroken() -> Iterator[None]:
    """Have a signal wait until the block has ended, so that all outputs end at one result."""
    with interrupts.deferred() as stop:
        yield
    if stop.is_set():
        raise KeyboardInterrupt
