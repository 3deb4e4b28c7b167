"""Darknet's own command lines, translated."""

from __future__ import annotations

import itertools
import logging
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli import options, running, training, transcript
from pydarknet.errors import DarknetError
from pydarknet.util import files

if TYPE_CHECKING:
    from pydarknet.inference.detections import Detections
    from pydarknet.inference.outputs import Sink

log = logging.getLogger(__name__)


class Command(click.Command):
    """Names a flag that it lacks. click would take `-json_port` for `-j`, `-s` and so on."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        if unknown := [arg for arg in args if re.match("-+[a-zA-Z]", arg) and arg not in known]:
            raise DarknetError(
                f"`{self.name}` has no equivalent of {', '.join(unknown)}. Remove it, and any "
                "value after it."
            )
        return super().parse_args(ctx, args)


@click.group()
def detector() -> None:
    """Darknet's `detector` commands, with its flags and its output."""


detector.command_class = Command
_model = options.together(*map(click.argument, ["data", "cfg", "weights"]))
_gpu = click.option("-i", "-gpus", "gpus", type=options.whole_numbers, help="GPU numbers.")
_windowless = click.option("-dont_show", is_flag=True, expose_value=False, help="Always so.")
_letter_box = click.option("-letter_box", is_flag=True)
_thresh = click.option("-thresh", type=options.FRACTION, default=0.25)
_detecting = options.together(
    _model,
    click.argument("source", required=False),
    _thresh,
    _letter_box,
    _gpu,
    click.option("-dont_show", is_flag=True),
    click.option("-ext_output", is_flag=True),
    click.option("-out", metavar="FILE"),
)


def _device(gpus: list[int] | None) -> str | None:
    import torch

    if not gpus:
        return None
    if gpus[0] >= 0 and not torch.cuda.is_available():
        log.warning("There is no CUDA device, so -i and -gpus do nothing.")
        return None
    return "cpu" if gpus[0] < 0 else f"cuda:{gpus[0]}"


def _settings(data: str, thresh: float, letter_box: bool, gpus: list[int] | None) -> dict[str, Any]:
    from pydarknet.data.datafile import DataFile

    names, letterbox = DataFile(data).names(), letter_box or None
    return {"names": names, "thresh": thresh, "letterbox": letterbox, "device": _device(gpus)}


def _sinks(stack: ExitStack, out: str | None, dont_show: bool) -> list[Sink]:
    from pydarknet.inference import outputs

    sinks = [stack.enter_context(outputs.json_file(out))] if out else []
    if not dont_show and (obstacle := outputs.window_obstacle()):
        log.warning(f"Nothing is shown: {obstacle}")
    elif not dont_show:
        sinks.append(outputs.show)
    return sinks


def _prompted_paths() -> Iterator[str]:
    while True:
        click.echo(transcript.PROMPT, nl=False)
        if not (line := sys.stdin.readline()):
            return
        if path := line.strip().lstrip("\ufeff"):
            yield path if os.path.exists(path) else path.replace("\\", "/")


@detector.command()
@_detecting
@click.option("-save_labels", is_flag=True, help="Write each image's label file.")
@click.option("-overwrite", is_flag=True, help="Let -save_labels replace label files.")
def test(
    cfg: str,
    weights: str,
    source: str | None,
    dont_show: bool,
    ext_output: bool,
    out: str | None,
    save_labels: bool,
    overwrite: bool,
    **flags: Any,
) -> None:
    """Detect in one image, or in the paths on standard input."""
    from pydarknet.data.labels import candidates
    from pydarknet.inference import outputs
    from pydarknet.inference.detector import Detector

    files.refuse_overwriting(out, cfg, weights, source, flags["data"])
    model = Detector.load(cfg, weights, brief=bool(source), **_settings(**flags))
    failures = running.Failures()
    with ExitStack() as stack:
        sinks = _sinks(stack, out, dont_show)
        for path in [source] if source else _prompted_paths():
            with failures.reported():
                start, found = time.perf_counter(), outputs.shown(model(path))
                click.echo(
                    f"{transcript.heads(model.graph)}{path}: Predicted in "
                    f"{1000 * (time.perf_counter() - start):f} milli-seconds.\n"
                    f"{transcript.objects(found, ext_output)}",
                    nl=False,
                )
                for sink in sinks:
                    sink(found)
                found.save("predictions.jpg")
                if save_labels:
                    places = candidates(Path(path))
                    label = next(filter(Path.exists, places), places[0])
                    outputs.write_labels(found, label, overwrite)
    failures.exit_if_any()


@detector.command()
@_detecting
@click.option("-c", "camera", type=click.IntRange(0), default=0, help="Used without a SOURCE.")
@click.option("-out_filename", type=Path, help="Save the video.")
def demo(
    cfg: str,
    weights: str,
    source: str | None,
    dont_show: bool,
    ext_output: bool,
    out: str | None,
    camera: int,
    out_filename: Path | None,
    **flags: Any,
) -> None:
    """Detect in a video, a stream or a camera."""
    from pydarknet.inference import outputs
    from pydarknet.media.sources import expand

    files.refuse_overwriting(out, cfg, weights, source, flags["data"])
    inputs, failures = expand(source or camera), running.Failures()
    model = running.load_for(inputs, cfg, weights, **_settings(**flags))
    start = previous = time.perf_counter()
    numbers = itertools.count(1)

    def report(found: Detections) -> None:
        nonlocal previous
        now, objects = time.perf_counter(), transcript.objects(found, ext_output)
        rate, average, previous = 1 / (now - previous), next(numbers) / (now - start), now
        print(f"Objects:\n\n{objects}\nFPS:{rate:.1f} \t AVG_FPS:{average:.1f}", flush=True)

    with ExitStack() as stack:
        sinks = [report, *_sinks(stack, out, dont_show)]
        if out_filename:
            sinks.append(stack.enter_context(closing(outputs.Pictures(out_filename, inputs))))
        running.feed(model, inputs, sinks, failures)
    failures.exit_if_any()


@detector.command()
@options.together(click.argument("data"), click.argument("cfg"), _gpu, _windowless)
@click.argument("weights", required=False)
@click.option("-map", is_flag=True, expose_value=False, help="Always so, with a valid list.")
@click.option("-clear", is_flag=True)
def train(data: str, cfg: str, weights: str | None, gpus: list[int] | None, clear: bool) -> None:
    """As `pydarknet train`. Several GPUs share the cfg's batch."""
    device, arguments = _device(gpus), [data, cfg, *filter(None, [weights]), *["--clear"] * clear]
    if not (gpus and device and len(gpus) > 1):
        chosen = ["--device", device] if device else []
        return training.train.main(arguments + chosen, standalone_mode=False)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(gpus)}"]
    command = [sys.executable, *launcher, "-m", "pydarknet", "train", *arguments]
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus))}
    raise click.exceptions.Exit(subprocess.call(command, env=os.environ | visible))


@detector.command("map")
@options.together(_model, _thresh, _letter_box, _gpu, _windowless)
@click.option("-iou_thresh", type=options.FRACTION, default=0.5)
@click.option("-points", type=int, default=0)
def map_(cfg: str, weights: str, iou_thresh: float, points: int, **flags: Any) -> None:
    """As `pydarknet map`."""
    from pydarknet.evaluation.evaluate import evaluate

    settings = _settings(**flags)
    report = evaluate(flags["data"], cfg, weights, iou=iou_thresh, points=points, **settings)
    click.echo(transcript.accuracy(report))


@detector.command()
@options.together(_model, _letter_box, _gpu, _windowless)
@click.option("-out", "prefix", help="How the files' names start.")
def valid(
    data: str, cfg: str, weights: str, letter_box: bool, gpus: list[int] | None, prefix: str | None
) -> None:
    """As `pydarknet valid`."""
    from pydarknet.evaluation.submission import write_submission

    letterbox = letter_box or None
    write_submission(data, cfg, weights, prefix=prefix, letterbox=letterbox, device=_device(gpus))


@detector.command("calc_anchors")
@options.together(click.argument("data"), _windowless)
@click.option("-num_of_clusters", type=options.COUNT, default=5)
@click.option("-width", type=options.COUNT, required=True)
@click.option("-height", type=options.COUNT, required=True)
def calc_anchors(data: str, num_of_clusters: int, width: int, height: int) -> None:
    """As `pydarknet anchors`. Writes anchors.txt and counters_per_class.txt."""
    import numpy as np

    from pydarknet.data import anchors
    from pydarknet.data.datafile import DataFile
    from pydarknet.data.dataset import Dataset

    data_file = DataFile(data)
    dataset = Dataset.read(data_file.file("train"), data_file.classes(), decode=False)
    extents, in_cells = dataset.extents((width, height), False), width <= 32
    unit, style = (1e-4, "2.4f") if in_cells else (1, "3.0f")  # YOLOv2's anchors are in cells.
    fitted = np.multiply(anchors.cluster(extents / unit, num_of_clusters), unit).tolist()
    counts = np.bincount(dataset.labels[:, 0].astype(int), minlength=data_file.classes() or 0)
    listed = ", ".join(f"{w:{style}},{h:{style}}" for w, h in fitted)
    counters = f"counters_per_class = {', '.join(map(str, counts))}"
    files.write_text("anchors.txt", listed)
    files.write_text("counters_per_class.txt", counters + "\n")
    mean_iou = anchors.quality(extents, fitted).mean_iou
    click.echo(f"{counters}\n\n avg IoU = {100 * mean_iou:.2f} % \n\nanchors = {listed}")


@click.command(cls=Command)
@options.together(*map(click.argument, ["cfg", "weights", "out"]))
@click.argument("layers", type=options.COUNT)
def partial(cfg: str, weights: str, out: str, layers: int) -> None:
    """Darknet's name for `convert --layers`."""
    from pydarknet.export.convert import convert

    convert(cfg, weights, out, layers=layers)
