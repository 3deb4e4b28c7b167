"""The `detect`, `classify` and `benchmark` commands, which run a model."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from pydarknet.cli import jobs, options
from pydarknet.cli.console import table
from pydarknet.cli.listing import Listing
from pydarknet.errors import DarknetError
from pydarknet.util import replacing


@click.command()
@click.argument("arguments", metavar="MODEL SOURCE...", nargs=-1, required=True)
@options.detecting
@options.tiling
@click.option(
    "--classes", type=options.class_list, metavar="A,B", help="Keep only these names or numbers."
)
@click.option("--json", metavar="FILE", help="Darknet's -out format. - is standard output.")
@click.option("--csv", metavar="FILE", help="A row per detection. - is standard output.")
@click.option("--track", is_flag=True, help="Follow objects through each video, and count them.")
@click.option("--every", metavar="N|0.5s", help="Take every Nth frame, or one in so many seconds.")
@click.option(
    "--blur", is_flag=True, help="Make what is found unrecognisable in all that is saved."
)
@click.option("--heatmap", is_flag=True, help="Draw what the detections rest on, by Grad-CAM.")
@click.option("--out", type=Path, default="predictions", help="Where pictures go. [predictions]")
@click.option("--no-save", is_flag=True, help="Save no pictures or videos.")
@click.option("--save-labels", type=Path, metavar="DIR", help="Write Darknet label files.")
@click.option(
    "--save-dataset",
    type=Path,
    metavar="DIR",
    help="Save the images or frames as a new data set, labelled by the model.",
)
@click.option("--crops", type=Path, metavar="DIR", help="Save each object, in a folder per class.")
@click.option("--overwrite", is_flag=True, help="Let --save-labels replace label files.")
@click.option("--show", is_flag=True, help="Show the results in a window.")
@click.option("--verbose", is_flag=True, help="Print a line per frame, as into a pipe.")
@click.option(
    "--reconnect",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="Give up once all live sources are down for so long. inf never does. [default: 60]",
)
def detect(
    arguments: Sequence[str],
    tile: bool,
    tile_size: str | None,
    classes: list[str] | None,
    json: str | None,
    csv: str | None,
    track: bool,
    every: str | None,
    blur: bool,
    heatmap: bool,
    out: Path,
    no_save: bool,
    save_labels: Path | None,
    save_dataset: Path | None,
    crops: Path | None,
    overwrite: bool,
    show: bool,
    verbose: bool,
    reconnect: float | None,
    **settings: Any,
) -> None:
    """Detect in images, folders, globs, .txt lists, videos, cameras (0) and stream URLs."""
    cfg, weights, given = options.split_model(arguments, "SOURCE...")
    from pydarknet.data.writers.prelabelling import prelabelling
    from pydarknet.inference import outputs
    from pydarknet.inference.crops import Crops
    from pydarknet.inference.detector import Detector
    from pydarknet.inference.sharing import Share
    from pydarknet.inference.spreadsheet import OUR_CSV, csv_file
    from pydarknet.media.sampling import Every
    from pydarknet.media.sources import expand, location
    from pydarknet.runtime.distributed import joined

    inputs = expand(given)
    read = [*arguments, settings["names"], *map(location, inputs)]
    replacing.check(json, replacing.JSON, read)
    replacing.check(csv, OUR_CSV, read)
    if save_dataset:
        replacing.check_folder(save_dataset)
    if json and csv and os.path.abspath(json) == os.path.abspath(csv):
        raise DarknetError(f"--json and --csv cannot both write to {json}.")
    Every.parse(every)
    if (track or every) and all(isinstance(each, Path) for each in inputs):
        raise DarknetError("--track and --every are for videos and cameras, and these are images.")
    if heatmap and no_save and not show:
        raise DarknetError("--heatmap is drawn on the pictures, and --no-save saves none.")
    if show and (reason := outputs.why_no_window()):
        raise DarknetError(f"Cannot --show: {reason}")
    jobs.tune_allocator(settings["device"])
    failures = jobs.Failures()
    is_live = jobs.may_be_live(inputs)
    with joined(settings["device"], on_host=True) as group, ExitStack() as stack:
        share = Share(group, inputs)
        detector = Detector(
            cfg,
            weights,
            classes=classes or None,
            tile=tile_size or tile,
            brief=jobs.is_brief(inputs) and not (tile or tile_size),
            **settings,
        )
        reports: list[outputs.Sink] = []
        if group.leads and "-" not in (json, csv):
            each_frame = verbose or is_live or not sys.stdout.isatty()
            reports.append(stack.enter_context(closing(Listing(each_frame))))
        if group.leads and json:
            reports.append(stack.enter_context(outputs.json_file(json, is_live)))
        if group.leads and csv:
            reports.append(stack.enter_context(csv_file(csv, appends=is_live)))
        writers: list[outputs.Sink] = []
        if save_labels:
            writers.append(failures.reported()(outputs.label_folder(save_labels, overwrite)))
        if save_dataset:
            writers.append(stack.enter_context(prelabelling(save_dataset, detector, blur, group)))
        if crops:
            writers.append(failures.reported()(Crops(crops)))
        if not no_save:
            writers.append(stack.enter_context(jobs.saving_pictures(out, inputs, failures, group)))
        if show:
            writers.append(outputs.show)
        streaming = {"reconnect": reconnect, "every": every, "track": track, "blur": blur}
        jobs.feed(detector, share, failures, reports, writers, heatmap=heatmap, **streaming)
    failures.exit_if_any()


@click.command()
@click.argument("arguments", metavar="MODEL SOURCE...", nargs=-1, required=True)
@click.option("--top", type=options.COUNT, default=5, show_default=True, help="Classes to list.")
@options.running
def classify(arguments: Sequence[str], top: int, **settings: Any) -> None:
    """Run a classifier on images, folders, globs and .txt lists."""
    cfg, weights, given = options.split_model(arguments, "SOURCE...")
    from pydarknet.inference.classifier import Classifier
    from pydarknet.media.sources import expand

    inputs = expand(given)
    classifier = Classifier.load(cfg, weights, brief=jobs.is_brief(inputs), **settings)
    failures = jobs.Failures()
    for video in inputs:
        if not isinstance(video, Path):
            failures.report(DarknetError(f"{video.name} is a video, and classify takes images."))
    paths = [each for each in inputs if isinstance(each, Path)]
    for path, guesses in classifier.in_files(paths, top, failures.report):
        lines = [f"  {score:7.2%}  {name}" for name, score, _ in guesses]
        click.echo("\n".join([f"{path}:", *lines]))
    failures.exit_if_any()


@click.command()
@click.argument("arguments", metavar="MODEL", nargs=-1, required=True)
@click.option("--image", metavar="FILE", help="What to detect in. [default: 1280x720 noise]")
@click.option("--runs", type=options.COUNT, default=10, show_default=True)
@click.option("--batch", type=click.IntRange(1, 256), default=1, show_default=True)
@options.size
@options.levels
@options.device
@options.calibration
@options.compile_
@options.threads
def benchmark(arguments: Sequence[str], size: str | None, **settings: Any) -> None:
    """Time each stage of detection, in each precision that this machine has."""
    cfg, weights, _ = options.split_model(arguments)
    from pydarknet.inference.predictor import load_model
    from pydarknet.inference.timing import time_precisions

    loaded = load_model(cfg, weights, size=size)
    rows = []
    for precision, stages, total in time_precisions(loaded, **settings):
        cells = [f"{ms:.2f}" for ms in stages] or ["", "", ""]
        rows.append([precision, *cells, f"{total:.2f}", f"{1000 / total:.1f}"])
    table(["<ms per image", "resize", "network", "decode and NMS", "total", "images/s"], rows)
