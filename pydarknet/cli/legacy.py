"""Darknet's own commands (`detector`, `classifier` and `partial`), run by pydarknet."""

from __future__ import annotations

import itertools
import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli import jobs, options, training, transcript
from pydarknet.cli.legacy_flags import DARKNET_DETECT, Command
from pydarknet.errors import DarknetError
from pydarknet.util import replacing, writing
from pydarknet.util.naming import usual_or_numbered

if TYPE_CHECKING:
    from pydarknet.inference.detections import Detections
    from pydarknet.inference.outputs import Sink

log = logging.getLogger(__name__)
_ANCHORS = replacing.starting_like(rb"[\d., ]+\Z", "a line of anchors")
_COUNTERS = replacing.starting_like(rb"counters_per_class =[\d, ]+\s*\Z", "a line of counters")


@click.group()
def detector() -> None:
    """Darknet's `detector` commands, with its flags and its output."""


@click.group()
def classifier() -> None:
    """Darknet's `classifier` commands, with its flags and its output."""


detector.command_class = Command
classifier.command_class = Command
_model = options.together(click.argument("data"), click.argument("cfg"), click.argument("weights"))
_gpus = click.option("-i", "-gpus", "gpus", type=options.whole_numbers, help="GPU numbers.")
_letter_box = click.option("-letter_box", is_flag=True)
_thresh = click.option("-thresh", type=options.FRACTION, default=0.25)
_detecting = options.together(
    click.argument("source", required=False),
    _letter_box,
    _gpus,
    click.option("-dont_show", is_flag=True),
    click.option("-ext_output", is_flag=True),
    click.option("-out", "-json_file_output", "out", metavar="FILE", help="Write JSON."),
)
_labelling = options.together(
    click.option("-save_labels", is_flag=True, help="Write each image's label file."),
    click.option("-overwrite", is_flag=True, help="Let -save_labels replace label files."),
)


def _device(gpus: list[int] | None) -> str | None:
    from pydarknet.runtime.cuda.installation import count_cards

    if not gpus:
        return None
    if gpus[0] < 0:
        return "cpu"
    if not count_cards():
        log.warning("There is no CUDA device, so -i and -gpus do nothing.")
        return None
    return f"cuda:{gpus[0]}"


def _settings(data: str | None, letter_box: bool, gpus: list[int] | None) -> dict[str, Any]:
    """A model's keywords from Darknet's arguments.

    As in Darknet, the .data file names the classes.
    """
    from pydarknet.data.formats import reader_for

    return {
        "names": reader_for(data).names() if data else None,
        "letterbox": letter_box or None,
        "device": _device(gpus),
    }


def _sinks(stack: ExitStack, out: str | None, dont_show: bool, live: bool = False) -> list[Sink]:
    from pydarknet.inference import outputs

    sinks = [stack.enter_context(outputs.json_file(out, live))] if out else []
    if dont_show:
        return sinks
    if reason := outputs.why_no_window():
        log.warning(f"Nothing is shown: {reason}")
        return sinks
    return [*sinks, outputs.show]


def _prompted_paths() -> Iterator[str]:
    while True:
        click.echo(transcript.PROMPT, nl=False)
        line = sys.stdin.readline()
        if not line:
            return
        if path := line.strip().lstrip("\ufeff"):
            yield path if os.path.exists(path) else path.replace("\\", "/")


@detector.command()
@_model
@_thresh
@_detecting
@_labelling
def test(
    data: str | None,
    cfg: str,
    weights: str,
    source: str | None,
    thresh: float,
    letter_box: bool,
    gpus: list[int] | None,
    dont_show: bool,
    ext_output: bool,
    out: str | None,
    save_labels: bool,
    overwrite: bool,
) -> None:
    """Detect in one image, or in the paths on standard input."""
    from pydarknet.data.formats.labels import candidates
    from pydarknet.inference import outputs
    from pydarknet.inference.detector import Detector
    from pydarknet.media.saving import DRAWING
    from pydarknet.zoo.loading import load_graph

    replacing.check(out, replacing.JSON, inputs=[data, cfg, weights, source])
    settings = _settings(data, letter_box, gpus)
    jobs.tune_allocator(settings["device"])
    model = Detector.load(cfg, weights, thresh=thresh, brief=bool(source), **settings)
    heads = transcript.heads(load_graph(cfg, warn=False))
    drawing = usual_or_numbered(Path("predictions.jpg"), DRAWING)
    failures = jobs.Failures()
    with ExitStack() as stack:
        sinks = _sinks(stack, out, dont_show)
        for path in [source] if source else _prompted_paths():
            with failures.reported():
                start = time.perf_counter()
                found = outputs.shown(model(path))
                seconds = time.perf_counter() - start
                click.echo(heads, nl=False)
                click.echo(transcript.predicted(path, seconds))
                click.echo(transcript.objects(found, ext_output), nl=False)
                for sink in sinks:
                    sink(found)
                if save_labels:
                    places = candidates(Path(path))
                    label_file = next(filter(Path.exists, places), places[0])
                    outputs.write_labels(found, label_file, overwrite)
                found.save(drawing)
    failures.exit_if_any()


@click.command(DARKNET_DETECT, cls=Command, hidden=True)
@click.argument("cfg")
@click.argument("weights")
@click.option("-thresh", type=options.FRACTION, default=0.24)
@_detecting
@_labelling
@click.pass_context
def darknet_detect(context: click.Context, **arguments: Any) -> None:
    """Darknet's `detect`, which is `detector test` with cfg/coco.data."""
    data = "cfg/coco.data"
    context.invoke(test, data=data if os.path.exists(data) else None, **arguments)


@detector.command()
@_model
@_thresh
@_detecting
@click.option("-c", "camera", type=click.IntRange(0), default=0, help="Used without a SOURCE.")
@click.option("-out_filename", type=Path, help="Save the video.")
def demo(
    data: str,
    cfg: str,
    weights: str,
    source: str | None,
    thresh: float,
    letter_box: bool,
    gpus: list[int] | None,
    dont_show: bool,
    ext_output: bool,
    out: str | None,
    camera: int,
    out_filename: Path | None,
) -> None:
    """Detect in a video, a stream or a camera."""
    from pydarknet.inference.detector import Detector
    from pydarknet.inference.sharing import Share
    from pydarknet.media.sources import expand
    from pydarknet.runtime.distributed import ALONE

    replacing.check(out, replacing.JSON, inputs=[data, cfg, weights, source])
    inputs = expand(source or camera)
    settings = _settings(data, letter_box, gpus)
    model = Detector.load(cfg, weights, thresh=thresh, brief=jobs.is_brief(inputs), **settings)
    failures = jobs.Failures()
    start = time.perf_counter()
    previous = start
    numbers = itertools.count(1)

    def report(found: Detections) -> None:
        nonlocal previous
        now = time.perf_counter()
        rate = 1 / (now - previous)
        average = next(numbers) / (now - start)
        previous = now
        objects = transcript.objects(found, ext_output)
        print(f"Objects:\n\n{objects}\nFPS:{rate:.1f} \t AVG_FPS:{average:.1f}", flush=True)

    with ExitStack() as stack:
        reports = [report, *_sinks(stack, out, dont_show, jobs.may_be_live(inputs))]
        writers = []
        if out_filename:
            saving = jobs.saving_pictures(out_filename, inputs, failures, ALONE)
            writers.append(stack.enter_context(saving))
        jobs.feed(model, Share(ALONE, inputs), failures, reports, writers)
    failures.exit_if_any()


@click.command(cls=Command)
@click.argument("data")
@click.argument("cfg")
@click.argument("weights", required=False)
@_gpus
@click.option("-clear", is_flag=True)
def train(data: str, cfg: str, weights: str | None, gpus: list[int] | None, clear: bool) -> None:
    """Train, as `pydarknet train` does, always measuring accuracy. Several GPUs share the batch."""
    arguments = [data, cfg]
    if weights:
        arguments.append(weights)
    if clear:
        arguments.append("--clear")
    device = _device(gpus)
    if gpus and device and len(gpus) > 1:
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(gpus)}"]
        imported = click.get_current_context().find_root().params["imports"]
        arguments += [f"--import={path}" for path in imported]
        command = [sys.executable, *launcher, "-m", "pydarknet", "train", *arguments]
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
        raise click.exceptions.Exit(subprocess.call(command, env=os.environ | visible))
    if device:
        arguments += ["--device", device]
    training.train.main(arguments, standalone_mode=False)


detector.add_command(train)
classifier.add_command(train)


@detector.command("map")
@_model
@_thresh
@_letter_box
@_gpus
@click.option("-iou_thresh", "iou", type=options.FRACTION, default=0.5)
@click.option("-points", type=int, default=0)
def map_(
    data: str, cfg: str, weights: str, letter_box: bool, gpus: list[int] | None, **measure: Any
) -> None:
    """Measure a detector's mAP on DATA, as `pydarknet map` does."""
    from pydarknet.evaluation.evaluate import evaluate
    from pydarknet.evaluation.report import Report

    report = evaluate(data, cfg, weights, **measure, **_settings(data, letter_box, gpus))
    if not isinstance(report, Report):
        raise DarknetError(f"{cfg} is a classifier. Use `pydarknet classifier valid`.")
    click.echo(transcript.accuracy(report))


@detector.command()
@_model
@_letter_box
@_gpus
@click.option("-out", "prefix", help="How the files' names start.")
def valid(
    data: str, cfg: str, weights: str, letter_box: bool, gpus: list[int] | None, prefix: str | None
) -> None:
    """Write results for the COCO or VOC evaluation server, as `pydarknet valid` does."""
    from pydarknet.evaluation.submission import write_submission

    write_submission(data, cfg, weights, prefix=prefix, **_settings(data, letter_box, gpus))


@detector.command("calc_anchors")
@click.argument("data")
@click.option("-num_of_clusters", type=options.COUNT, default=5)
@click.option("-width", type=options.COUNT, required=True)
@click.option("-height", type=options.COUNT, required=True)
def calc_anchors(data: str, num_of_clusters: int, width: int, height: int) -> None:
    """Cluster DATA's boxes into anchors. Writes anchors.txt and counters_per_class.txt."""
    import numpy as np

    from pydarknet.data import anchors
    from pydarknet.data.formats import reader_for
    from pydarknet.data.samples import all_labels

    reader = reader_for(data)
    labels = all_labels(anchors.training_samples(reader, levels=None, needs_sizes=False))
    extents = labels[:, 3:] * (width, height)
    is_in_cells = width <= 32  # As YOLOv2's anchors are.
    unit = 1e-4 if is_in_cells else 1
    style = "2.4f" if is_in_cells else "3.0f"
    fitted = np.multiply(anchors.cluster(extents / unit, num_of_clusters), unit).tolist()
    listed = ", ".join(f"{w:{style}},{h:{style}}" for w, h in fitted)
    counts = np.bincount(labels[:, 0].astype(int), minlength=reader.classes() or 0)
    counters = f"counters_per_class = {', '.join(map(str, counts))}"
    writing.write_text(usual_or_numbered(Path("anchors.txt"), _ANCHORS), listed, _ANCHORS)
    path = usual_or_numbered(Path("counters_per_class.txt"), _COUNTERS)
    writing.write_text(path, counters + "\n", _COUNTERS)
    mean_iou = anchors.quality(extents, fitted).mean_iou
    click.echo(f"{counters}\n\n avg IoU = {100 * mean_iou:.2f} % \n\nanchors = {listed}")


@classifier.command()
@_model
@click.argument("source", required=False)
@_gpus
@click.option("-t", "top", type=click.IntRange(0), default=0, help="[default: DATA's top, or 1]")
def predict(
    data: str, cfg: str, weights: str, source: str | None, gpus: list[int] | None, top: int
) -> None:
    """Classify one image, or the paths on standard input."""
    from pydarknet.data.formats.data_file import DataFile
    from pydarknet.inference.classifier import Classifier

    settings = DataFile(data)
    model = Classifier.load(
        cfg, weights, names=settings.names(), device=_device(gpus), brief=bool(source)
    )
    failures = jobs.Failures()
    for path in [source] if source else _prompted_paths():
        with failures.reported():
            start = time.perf_counter()
            guesses = model(path, top or settings.count("top") or 1)
            click.echo(transcript.predicted(path, time.perf_counter() - start))
            for name, score, _ in guesses:
                click.echo(f"{name}: {score:f}")
    failures.exit_if_any()


@classifier.command("valid")
@_model
@_gpus
def valid_classes(data: str, cfg: str, weights: str, gpus: list[int] | None) -> None:
    """Measure top-1 and top-k accuracy on DATA, printed as Darknet's last running total."""
    from pydarknet.data.formats.data_file import DataFile
    from pydarknet.evaluation.evaluate import evaluate
    from pydarknet.evaluation.top_k import ClassifierReport
    from pydarknet.inference.classifier import Classifier

    settings = DataFile(data)
    model = Classifier.load(cfg, weights, names=settings.names(), device=_device(gpus))
    report = evaluate(data, model)
    assert isinstance(report, ClassifierReport)
    k = min(settings.count("top") or 1, model.info.classes)
    click.echo(f"{len(report.ranks) - 1}: top 1: {report.top1:f}, top {k}: {report.top(k):f}")


@click.command(cls=Command)
@click.argument("cfg")
@click.argument("weights")
@click.argument("out")
@click.argument("layers", type=options.COUNT)
@click.option("-overwrite", "--overwrite", is_flag=True, help="Replace OUT if it differs.")
def partial(cfg: str, weights: str, out: str, layers: int, overwrite: bool) -> None:
    """Save the first LAYERS layers as a backbone, as `pydarknet convert --layers` does."""
    from pydarknet.export.convert import convert

    convert(cfg, weights, out, layers=layers, overwrite=overwrite)
