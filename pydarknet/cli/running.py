"""detect, classify and benchmark."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli import options
from pydarknet.cli.console import table
from pydarknet.errors import DarknetError
from pydarknet.util import files

if TYPE_CHECKING:
    from pydarknet.inference.detections import Detections
    from pydarknet.inference.detector import Detector
    from pydarknet.media.video import Video

log = logging.getLogger(__name__)
_FEW_IMAGES = 8
"""Up to here, loading the fastest kernels takes longer than they save."""


class Failures(list[DarknetError]):
    """Inputs that went wrong. Each is reported at once, and the command goes on."""

    def report(self, error: DarknetError) -> None:
        log.error(str(error))
        self.append(error)

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Around a block, or as a function's decorator."""
        try:
            yield
        except DarknetError as error:
            self.report(error)

    def exit_if_any(self) -> None:
        if self:
            raise click.exceptions.Exit(1)


@click.command()
@click.argument("arguments", metavar="MODEL SOURCE...", nargs=-1, required=True)
@options.detecting
@options.tiling
@click.option("--classes", metavar="A,B", help="Keep only these names or numbers.")
@click.option(
    "--json", "json_", metavar="FILE", help="Darknet's -out format. - is standard output."
)
@click.option("--out", type=Path, default="predictions", help="Where pictures go. [predictions]")
@click.option("--no-save", is_flag=True, help="Save no pictures or videos.")
@click.option("--save-labels", type=Path, metavar="DIR", help="Write Darknet label files.")
@click.option("--overwrite", is_flag=True, help="Let --save-labels replace label files.")
@click.option("--show", is_flag=True, help="Show the results in a window.")
def detect(
    arguments: Sequence[str],
    tile: bool,
    tile_size: str | None,
    classes: str | None,
    json_: str | None,
    out: Path,
    no_save: bool,
    save_labels: Path | None,
    overwrite: bool,
    show: bool,
    **settings: Any,
) -> None:
    """Detect in images, folders, globs, .txt lists, videos, cameras (0) and stream URLs."""
    cfg, weights, given = options.split_model(arguments, "SOURCE...")
    from pydarknet.inference import outputs
    from pydarknet.media.sources import expand, location

    inputs = expand(given)
    files.refuse_overwriting(json_, *arguments, settings["names"], *map(location, inputs))
    if show and (obstacle := outputs.window_obstacle()):
        raise DarknetError(f"Cannot --show: {obstacle}")
    wanted = classes and [name.strip() for name in classes.split(",")]
    detector = load_for(inputs, cfg, weights, classes=wanted, tile=tile_size or tile, **settings)
    failures = Failures()
    with ExitStack() as stack:
        sinks: list[Callable[[Detections], None]] = [_print] * (json_ != "-")
        if json_:
            sinks.append(stack.enter_context(outputs.json_file(json_)))
        if save_labels:
            sinks.append(failures.reported()(outputs.label_folder(save_labels, overwrite)))
        if not no_save:
            sinks.append(stack.enter_context(closing(outputs.Pictures(out, inputs))))
        feed(detector, inputs, sinks + [outputs.show] * show, failures)
    failures.exit_if_any()


def load_for(inputs: Sequence[Path | Video], *model: Any, **settings: Any) -> Detector:
    from pydarknet.inference.detector import Detector

    is_brief = len(inputs) <= _FEW_IMAGES and all(isinstance(x, Path) for x in inputs)
    return Detector.load(*model, brief=is_brief and not settings.get("tile"), **settings)


def feed(
    detector: Detector,
    inputs: Sequence[Path | Video],
    sinks: Sequence[Callable[[Detections], None]],
    failures: Failures,
) -> None:
    """Pass each result to every sink. Ctrl-C takes effect between results."""
    from pydarknet.inference import outputs
    from pydarknet.util import interrupts, progress

    with interrupts.deferred() as stop, progress.bar(not _prints_each(inputs)) as bar:
        task = bar.add_task("Detecting")
        videos = [x for x in inputs if not isinstance(x, Path)]
        for found in map(outputs.shown, detector.stream(inputs, failures.report)):
            for sink in sinks:
                sink(found)
            lengths = [video.length for video in videos]
            bar.update(task, advance=1, total=len(inputs) - len(videos) + sum(lengths) or None)
            if stop.is_set():
                raise KeyboardInterrupt


def _prints_each(inputs: Sequence[Path | Video]) -> bool:
    return len(inputs) == 1 and isinstance(inputs[0], Path)


def _print(found: Detections) -> None:
    """With print, which the progress bar makes room for. click.echo would write across it."""
    if found.frame:
        print(f"{found.source} frame {found.frame}: {found.summary()}", flush=True)
        return
    width = max(map(len, found.names), default=0)
    lines = [
        f"  {name:{width}} {score:4.0%}  left {left:4.0f}  top {top:4.0f}  "
        f"right {right:4.0f}  bottom {bottom:4.0f}"
        for name, score, (left, top, right, bottom), _ in found
    ]
    print(f"{found.source}: {found.summary()}", *lines, sep="\n", flush=True)


@click.command()
@click.argument("arguments", metavar="MODEL SOURCE...", nargs=-1, required=True)
@click.option("--top", type=options.COUNT, default=5, show_default=True, help="Classes to list.")
@options.running
def classify(arguments: Sequence[str], top: int, **settings: Any) -> None:
    """Run a classifier on images, folders, globs and .txt lists."""
    cfg, weights, given = options.split_model(arguments, "SOURCE...")
    from pydarknet.inference.classifier import Classifier
    from pydarknet.media.sources import expand

    paths, failures = expand(given), Failures()
    classifier = Classifier.load(cfg, weights, brief=len(paths) <= _FEW_IMAGES, **settings)
    for path in paths:
        with failures.reported():
            if not isinstance(path, Path):
                raise DarknetError(f"{path.name} is a video, and classify takes images.")
            lines = [f"  {score:7.2%}  {name}" for name, score, _ in classifier(path, top)]
            click.echo("\n".join([f"{path}:", *lines]))
    failures.exit_if_any()


@click.command()
@click.argument("arguments", metavar="MODEL", nargs=-1, required=True)
@click.option("--image", metavar="FILE", help="What to detect in. [default: 1280x720 noise]")
@click.option("--runs", type=options.COUNT, default=10, show_default=True)
@click.option("--batch", type=click.IntRange(1, 256), default=1, show_default=True)
@options.together(options.size, options.device, options.calibration, options.compile_)
def benchmark(
    arguments: Sequence[str],
    image: str | None,
    runs: int,
    batch: int,
    size: str | None,
    device: str | None,
    calibration: str | None,
    compile: bool,
) -> None:
    """Time each stage of detection, in each precision that this machine has."""
    cfg, weights, _ = options.split_model(arguments)
    from pydarknet.inference.timing import STAGES, time_precisions
    from pydarknet.zoo.loading import load_weights

    model = load_weights(cfg, weights, size=size)
    rows = [
        [precision, *(f"{ms:.2f}" for ms in [*times, sum(times)]), f"{1000 / sum(times):.1f}"]
        for precision, times in time_precisions(
            model, image, device, calibration, compile, runs, batch
        )
    ]
    table(["<ms per image", *STAGES, "total", "images/s"], rows)
