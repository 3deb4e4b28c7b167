"""The `map`, `compare` and `valid` commands, which measure models and write their results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli import options
from pydarknet.cli.console import table
from pydarknet.errors import quote

if TYPE_CHECKING:
    from pydarknet.evaluation.report import Counts, Report
    from pydarknet.evaluation.top_k import ClassifierReport

_split = click.option(
    "--split",
    type=click.Choice(["train", "valid", "test", "all"]),
    help="Which images. [default: valid, or the whole of one annotation file]",
)


@click.command("map")
@click.argument("data")
@click.argument("arguments", metavar="MODEL", nargs=-1, required=True)
@_split
@click.option("--iou", type=options.FRACTION, default=0.5, show_default=True)
@click.option("--points", type=int, default=0, help="0: the area, 11: VOC 2007, 101: COCO.")
@click.option("--coco", is_flag=True, help="Add COCO's AP, AP50, AP75 and AP by size.")
@click.option("--json", metavar="FILE", help="All the figures. - is standard output.")
@click.option("--plots", metavar="DIR", help="Precision, recall, F1 and a confusion matrix.")
@click.option("--mistakes", metavar="DIR", help="The worst images, on a page that ranks them.")
@click.option("--results", metavar="FILE", help="The detections, as COCO results JSON.")
@options.detecting
@options.tiling
def map_(
    data: str, arguments: Sequence[str], tile: bool, tile_size: str | None, **settings: Any
) -> None:
    """Measure accuracy on DATA, as Darknet does. Classes are matched by name.

    A detector gets its mAP, and a classifier its top-1 and top-5 accuracy.
    --thresh sets the score for TP, FP, FN and the mistakes, and has no bearing on mAP.
    """
    cfg, weights, _ = options.split_model(arguments)
    from pydarknet.evaluation.evaluate import evaluate
    from pydarknet.evaluation.top_k import ClassifierReport
    from pydarknet.runtime.distributed import joined

    if settings["thresh"] is None:
        del settings["thresh"]
    with joined(settings["device"], on_host=True) as group:
        report = evaluate(data, cfg, weights, tile=tile_size or tile, group=group, **settings)
    if settings["json"] == "-" or not group.leads:
        return
    if isinstance(report, ClassifierReport):
        _print_top_k(report)
    else:
        _print(report)


def _print_top_k(report: ClassifierReport) -> None:
    rows = [
        [number, name, images, f"{top1:.2%}", f"{top5:.2%}"]
        if images
        else [number, name, 0, "", ""]
        for number, (name, images, top1, top5) in enumerate(report.classes)
    ]
    table(["", "<class", "images", "top-1", "top-5"], rows)
    click.echo(
        f"\nTop-1 accuracy: {report.top1:.2%}. Top-5: {report.top5:.2%}. "
        f"On {len(report.ranks):,} images."
    )


def _print(report: Report) -> None:
    def row(number: object, name: str, ap: float, counts: Counts) -> list[object]:
        shares = [f"{share:.2f}" for share in (counts.precision, counts.recall, counts.f1)]
        return [number, name, f"{ap:.2%}", counts.truths, counts.tp, counts.fp, counts.fn, *shares]

    rows = [row(number, each.name, each.ap, each) for number, each in enumerate(report.classes)]
    rows.append(row("", "all", report.map, report))
    table(["", "<class", "AP", "truths", "TP", "FP", "FN", "precision", "recall", "F1"], rows)
    click.echo(f"\nmAP at IoU {report.iou:g}: {report.map:.2%}, on {report.images:,} images.")
    if report.absent:
        present = len(report.classes) - len(report.absent)
        click.echo(
            f"Over the {present} classes that have ground truth, it is {report.map_present:.2%}. "
            f"Darknet's figure counts these as AP 0: {', '.join(report.absent)}."
        )
    click.echo(
        f"Counts are at a score of {report.thresholds}, with an average IoU of "
        f"{report.average_iou:.2%}. F1 is best at {report.best_thresh:.3f}: {report.best_f1:.3f}."
    )
    if "," in report.best_thresholds:
        click.echo(f"Each class's F1 is best with: --thresh {quote(report.best_thresholds)}")
    if report.coco:
        figures = []
        for key, value in report.coco.items():
            name = key.replace("ap", "AP").replace("_", " ")
            figures.append(f"{name} {value:.2%}" if value >= 0 else f"{name} none")
        click.echo(f"COCO: {', '.join(figures)}.")


@click.command()
@click.argument("data")
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@_split
@click.option("--csv", metavar="FILE", help="The table, for a spreadsheet. - is standard output.")
@options.letterbox
@options.running
@options.tiling
def compare(
    data: str, models: Sequence[str], tile: bool, tile_size: str | None, **settings: Any
) -> None:
    """Tabulate the accuracy on DATA, parameters, BFLOPs and time of several models.

    Each MODEL is one word: a run's backup folder, a .pt or .onnx file, or a catalogue name.
    """
    from pydarknet.evaluation import comparison
    from pydarknet.model.graph import format_size

    rows = comparison.compare(data, models, tile=tile_size or tile, **settings)
    if settings["csv"] == "-":
        return
    cells = [
        [
            row.model,
            format_size(row.size),
            *(f"{share:.2%}" for share in row.accuracy.values()),
            "" if row.parameters is None else f"{row.parameters:,}",
            "" if row.bflops is None else f"{row.bflops:.3f}",
            f"{row.milliseconds:.2f}",
        ]
        for row in rows
    ]
    table(["<model", "size", *rows[0].accuracy, "parameters", "BFLOPs", "ms"], cells)


@click.command()
@click.argument("data")
@click.argument("arguments", metavar="MODEL", nargs=-1, required=True)
@_split
@click.option("--format", "kind", type=click.Choice(["coco", "voc"]), help="[default: DATA's eval]")
@click.option("--out", metavar="DIR", help="[default: DATA's results, or results]")
@options.letterbox
@options.running
def valid(data: str, arguments: Sequence[str], **settings: Any) -> None:
    """Write results for the COCO or VOC evaluation server. The images need no labels."""
    cfg, weights, _ = options.split_model(arguments)
    from pydarknet.evaluation.submission import write_submission
    from pydarknet.runtime.distributed import joined

    with joined(settings["device"], on_host=True) as group:
        write_submission(data, cfg, weights, group=group, **settings)
