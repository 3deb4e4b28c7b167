"""map and valid."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from pydarknet.cli import options
from pydarknet.cli.console import table
from pydarknet.util import files

if TYPE_CHECKING:
    from pydarknet.evaluation.report import Report


@click.command("map")
@click.argument("data")
@click.argument("arguments", metavar="MODEL", nargs=-1, required=True)
@click.option("--iou", type=options.FRACTION, default=0.5, show_default=True)
@click.option("--points", type=int, default=0, help="0: the area, 11: VOC 2007, 101: COCO.")
@click.option("--coco", is_flag=True, help="Add COCO's AP, AP50, AP75 and AP by size.")
@click.option("--json", "json_", metavar="FILE", help="All the figures. - is standard output.")
@click.option("--plots", metavar="DIR", help="Precision-recall curves and a confusion matrix.")
@click.option("--results", metavar="FILE", help="The detections, as COCO results JSON.")
@options.detecting
@options.tiling
def map_(
    data: str,
    arguments: Sequence[str],
    json_: str | None,
    tile: bool,
    tile_size: str | None,
    **settings: Any,
) -> None:
    """Measure accuracy on DATA's valid list, as Darknet does.

    --thresh sets the score for TP, FP and FN, and has no bearing on mAP.
    """
    cfg, weights, _ = options.split_model(arguments)
    from pydarknet.data.datafile import DataFile
    from pydarknet.evaluation.evaluate import evaluate

    files.refuse_overwriting(json_, *DataFile(data).own_files(), *arguments, settings["names"])
    report = evaluate(data, cfg, weights, tile=tile_size or tile, **settings)
    text = json.dumps(report.as_json(), indent=1)
    if json_ == "-":
        return click.echo(text)
    if json_:
        files.write_text(json_, text + "\n")
    _print(report)


def _print(report: Report) -> None:
    rows = [(n, each.name, each.ap, each) for n, each in enumerate(report.classes)]
    table(
        ["", "<class", "AP", "truths", "TP", "FP", "FN", "precision", "recall", "F1"],
        [
            [n, name, f"{ap:.2%}", x.truths, x.tp, x.fp, x.fn]
            + [f"{share:.2f}" for share in (x.precision, x.recall, x.f1)]
            for n, name, ap, x in [*rows, ("", "all", report.map, report)]
        ],
    )
    click.echo(f"\nmAP at IoU {report.iou:g}: {report.map:.2%}, on {report.images:,} images.")
    click.echo(
        f"Counts are at a score of {report.thresh:g}, with an average IoU of "
        f"{report.average_iou:.2%}. F1 is best at {report.best_thresh:.3f}: {report.best_f1:.3f}."
    )
    if report.absent:
        click.echo(f"Without ground truth, and counted as AP 0: {', '.join(report.absent)}.")
    if report.coco:
        figures = (
            f"AP{key[2:].replace('_', ' ')} {f'{value:.2%}' if value >= 0 else 'none'}"
            for key, value in report.coco.items()
        )
        click.echo(f"COCO: {', '.join(figures)}.")


@click.command()
@click.argument("data")
@click.argument("arguments", metavar="MODEL", nargs=-1, required=True)
@click.option("--format", "kind", type=click.Choice(["coco", "voc"]), help="[default: DATA's eval]")
@click.option("--out", metavar="DIR", help="[default: DATA's results, or results]")
@options.letterbox
@options.running
def valid(data: str, arguments: Sequence[str], **settings: Any) -> None:
    """Write results for the COCO or VOC evaluation server. The images need no labels."""
    cfg, weights, _ = options.split_model(arguments)
    from pydarknet.evaluation.submission import write_submission

    write_submission(data, cfg, weights, **settings)
