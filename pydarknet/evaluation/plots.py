"""Plots of an evaluation: precision-recall curves, F1 by threshold, and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from pydarknet.evaluation.report import BACKGROUND, Report
from pydarknet.media.charts import chart, set_lettering
from pydarknet.media.saving import DRAWING
from pydarknet.util import fonts
from pydarknet.util.naming import usual_or_numbered

_NAMED_CURVES = 10
_MATRIX_CLASSES = 30
_LONGEST_NAME = 24
_AXIS = np.linspace(0, 1, 101)


def draw(report: Report, folder: Path) -> None:
    """Save a report's precision-recall curves, F1 curves and confusion matrix as PNG files."""
    commonest = sorted(range(len(report.classes)), key=lambda i: -report.classes[i].truths)
    present = [class_id for class_id in commonest if report.classes[class_id].truths]

    def path(name: str) -> Path:
        return usual_or_numbered(folder / f"{name}.png", DRAWING)

    _precision_and_recall(report, present, path("precision_recall"))
    _f1(report, present, path("f1"))
    _confusion(report, commonest, path("confusion"))


def _name(report: Report, class_id: int, suffix: str = "") -> fonts.Lettering:
    name = report.classes[class_id].name[:_LONGEST_NAME]
    return fonts.lettering(name + suffix, stand_in=f"class {class_id}{suffix}")


def _curves(
    axes: Axes,
    curves: Sequence[np.ndarray],
    labels: Sequence[fonts.Lettering],
    overall: np.ndarray,
    overall_label: str,
) -> None:
    """Plot a curve per class, the commonest in colour and the rest grey, and `overall` in black."""
    lines = []
    for curve in curves[:_NAMED_CURVES]:
        lines += axes.plot(_AXIS, curve, linewidth=1.2)
    for curve in curves[_NAMED_CURVES:]:
        axes.plot(_AXIS, curve, color="0.85", linewidth=0.6, zorder=1)
    lines += axes.plot(_AXIS, overall, color="black", linewidth=2.5, zorder=1.5)
    legend = axes.legend(lines, [" "] * len(lines), loc="upper left", bbox_to_anchor=(1, 1))
    texts = [*labels[:_NAMED_CURVES], fonts.lettering(overall_label, overall_label)]
    set_lettering(legend.get_texts(), texts)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)


def _precision_and_recall(report: Report, present: list[int], path: Path) -> None:
    curves = [report.classes[class_id].curve for class_id in present]
    labels = [_name(report, i, f" {report.classes[i].ap:.1%}") for i in present[:_NAMED_CURVES]]
    mean = np.mean(curves, 0) if curves else 0 * _AXIS
    title = f"Precision and recall at IoU {report.iou:g}"
    with chart(path, title) as axes:
        _curves(axes, curves, labels, mean, f"mean {report.map_present:.1%}")
        axes.set(xlabel="recall", ylabel="precision")


def _f1(report: Report, present: list[int], path: Path) -> None:
    curves = [report.classes[class_id].f1_curve for class_id in present]
    labels = [_name(report, class_id) for class_id in present[:_NAMED_CURVES]]
    title = f"F1 is best at a threshold of {report.best_thresh:.2f}: {report.best_f1:.2f}"
    with chart(path, title) as axes:
        _curves(axes, curves, labels, report.f1_curve, "all boxes")
        axes.axvline(report.best_thresh, color="black", linestyle=":", linewidth=1)
        axes.set(xlabel="threshold", ylabel=f"F1 at IoU {report.iou:g}")


def _confusion(report: Report, commonest: list[int], path: Path) -> None:
    shown = sorted(commonest[:_MATRIX_CLASSES])
    others = ["other classes"] if len(shown) < len(commonest) else []
    names = [_name(report, class_id) for class_id in shown]
    names += [fonts.lettering(text, text) for text in [*others, "background"]]
    places = {class_id: place for place, class_id in enumerate(shown)}
    places[BACKGROUND] = len(names) - 1
    counts = np.zeros((len(names), len(names)), int)
    for (actual, predicted), count in report.confusion.items():
        counts[places.get(actual, len(shown)), places.get(predicted, len(shown))] += count

    # On a linear scale, the commonest class would wash out every mistake.
    scale = LogNorm(vmin=0.6, vmax=max(counts.max(), 10))
    side = 4 + 0.22 * len(names)
    own = " or the class's own" if "," in report.thresholds else ""
    title = f"Confusion at score {report.thresh:g}{own} and IoU {report.iou:g}"
    with chart(path, title, (side + 1, side)) as axes:
        cells = axes.imshow(np.ma.masked_equal(counts, 0), cmap="Blues", norm=scale)
        axes.figure.colorbar(cells, ax=axes, label="boxes", format="{x:g}", shrink=0.8)
        texts = [name.text for name in names]
        axes.set_xticks(range(len(names)), texts, rotation=90)
        axes.set_yticks(range(len(names)), texts)
        set_lettering(axes.get_xticklabels(), names)
        set_lettering(axes.get_yticklabels(), names)
        axes.set(xlabel="predicted", ylabel="true")
        for row, column in np.argwhere(counts).tolist():
            count = counts[row, column]
            ink = "white" if scale(count) > 0.55 else "black"
            axes.text(column, row, str(count), color=ink, size=8, ha="center", va="center")
