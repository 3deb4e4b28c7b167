"""Precision-recall curves and the confusion matrix."""

from pathlib import Path

import numpy as np

from pydarknet.evaluation.report import Report
from pydarknet.util.charts import chart

_NAMED_CURVES, _MATRIX_CLASSES = 10, 30


def draw(report: Report, folder: Path) -> None:
    commonest = sorted(range(len(report.classes)), key=lambda i: -report.classes[i].truths)
    _curves(report, [i for i in commonest if report.classes[i].truths], folder)
    _confusion(report, sorted(commonest[:_MATRIX_CLASSES]), folder)


def _curves(report: Report, present: list[int], folder: Path) -> None:
    recall = np.linspace(0, 1, 101)
    with chart(
        folder / "precision_recall.png", f"Precision and recall at IoU {report.iou:g}"
    ) as axes:
        lines, labels = [], []
        for each in map(report.classes.__getitem__, present[:_NAMED_CURVES]):
            lines += axes.plot(recall, each.curve, linewidth=1.2)
            labels.append(f"{each.name[:24]} {each.ap:.1%}")
        for each in map(report.classes.__getitem__, present[_NAMED_CURVES:]):
            axes.plot(recall, each.curve, color="0.85", linewidth=0.6, zorder=1)
        mean = np.mean([each.curve for each in report.classes], 0)
        lines += axes.plot(recall, mean, color="black", linewidth=2.5)
        axes.legend(lines, [*labels, f"mean {report.map:.1%}"], loc=2, bbox_to_anchor=(1, 1))
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))


def _confusion(report: Report, shown: list[int], folder: Path) -> None:
    names = [report.classes[i].name[:24] for i in shown]
    names += ["other classes"] * (len(shown) < len(report.classes)) + ["background"]
    places = {class_id: place for place, class_id in enumerate(shown)} | {-1: len(names) - 1}
    counts = np.zeros((len(names), len(names)), int)
    for (actual, predicted), count in report.confusion.items():
        counts[places.get(actual, -2), places.get(predicted, -2)] += count
    shares, side = counts / counts.sum(1, keepdims=True).clip(min=1), 4 + 0.22 * len(names)
    title = f"Confusion at score {report.thresh:g} and IoU {report.iou:g}"
    with chart(folder / "confusion.png", title, (side, side)) as axes:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(names)), names, rotation=90)
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted", ylabel="true")
        for row, column in zip(*counts.nonzero(), strict=True):
            ink = "white" if shares[row, column] > 0.55 else "black"
            text = str(counts[row, column])
            axes.text(column, row, text, color=ink, size=8, ha="center", va="center")
