"""A training run's loss, learning rate and accuracy by iteration, as a CSV table and a chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pydarknet.util import replacing, writing

_MOST_POINTS = 4000
_LOSS_PARTS = {"box": "box", "objectness": "objectness", "classes": "class", "extra": "extra"}
"""The `Row` fields that are parts of the loss, with their names in the table and the chart."""
SCORES = {
    "map": "mAP50",
    "ap": "mAP50-95",
    "precision": "precision",
    "recall": "recall",
    "top1": "top-1",
    "top5": "top-5",
}


class Row(NamedTuple):
    """One iteration's loss, learning rate and validation scores.

    The scores are fractions, and NaN where they were not measured. A checkpoint stores these fields
    in this order.
    """

    iteration: float
    loss: float
    average_loss: float
    box: float
    objectness: float
    classes: float
    rate: float
    map: float = math.nan
    """The validation mAP at IoU 0.5."""
    ap: float = math.nan
    """The validation mAP averaged over IoU 0.5 to 0.95."""
    precision: float = math.nan
    recall: float = math.nan
    top1: float = math.nan
    top5: float = math.nan
    extra: float = math.nan
    """The value of `extra_loss`, or NaN in a run without one."""

    @property
    def losses(self) -> dict[str, float]:
        """The box, objectness and class parts of the loss, and any extra one, by name."""
        parts = {name: getattr(self, key) for key, name in _LOSS_PARTS.items()}
        return {name: value for name, value in parts.items() if not np.isnan(value).all()}

    @property
    def scores(self) -> dict[str, float]:
        """The validation scores measured after this iteration, by name. Empty if none were."""
        return {key: getattr(self, key) for key in SCORES if not math.isnan(getattr(self, key))}


@dataclass
class History:
    """The loss, learning rate and validation scores of every training iteration so far."""

    rows: list[Row] = field(default_factory=list)

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]]) -> "History":
        """Rebuild the history from the rows of numbers that a checkpoint stores."""
        return cls([Row(*row) for row in rows])

    def up_to(self, iteration: int) -> "History":
        """A copy of the history that ends at `iteration`."""
        return History([row for row in self.rows if row.iteration <= iteration])

    def add(self, iteration: int, parts: Sequence[float], rate: float) -> None:
        """Record an iteration, with the parts of its loss in the order of `Row.losses`."""
        loss = sum(parts)
        average = 0.9 * self.rows[-1].average_loss + 0.1 * loss if self.rows else loss
        named = dict(zip(_LOSS_PARTS, parts, strict=False))
        self.rows.append(Row(iteration, loss, average, rate=rate, **named))

    def set_scores(self, scores: dict[str, float]) -> None:
        """Record the accuracy after the last iteration."""
        self.rows[-1] = self.rows[-1]._replace(**scores)

    def measurements_without_gain(self, score: str) -> int:
        """The number of validations since `score` reached its maximum, for early stopping.

        It is 0 until the score has risen above 0.
        """
        values = [value for row in self.rows if not math.isnan(value := getattr(row, score))]
        return len(values) - 1 - values.index(max(values)) if any(values) else 0

    def write_table(self, path: Path) -> None:
        """Write the history as a CSV file, with one row per iteration."""
        lines = [",".join(_LOSS_PARTS.get(key, key) for key in Row._fields)]
        for iteration, *values in self.rows:
            cells = ["" if math.isnan(value) else f"{value:.6g}" for value in values]
            lines.append(",".join([f"{iteration:.0f}", *cells]))
        writing.write_text(path, "\n".join(lines) + "\n", replacing.ANYTHING)

    def write_chart(self, paths: Sequence[Path], title: str, length: int) -> None:
        """Save a chart of the loss and the validation scores, over `length` iterations."""
        from pydarknet.media.charts import panels
        from pydarknet.media.saving import DRAWING

        table = np.array(self.rows)
        is_measured = any(row.scores for row in self.rows)
        count = 2 if is_measured else 1
        with panels(paths[0], title, count, (9, 2 + 3 * count), replacing.ANYTHING) as each:
            _draw_losses(each[0], Row(*table[:: len(table) // _MOST_POINTS + 1].T))
            if is_measured:
                _draw_scores(each[1], Row(*table.T))
            for axes in each:
                axes.grid(alpha=0.3)
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
            each[-1].set(xlabel="iteration", xlim=(0, length))
        for copy in paths[1:]:
            writing.write_bytes(copy, paths[0].read_bytes(), DRAWING)


def describe(scores: dict[str, float]) -> str:
    """Format validation scores for the log, as in `mAP50 88.30%, ...`."""
    return ", ".join(f"{SCORES[key]} {value:.2%}" for key, value in scores.items())


def _draw_losses(axes: Any, columns: Any) -> None:
    axes.plot(columns.iteration, columns.loss, color="black", alpha=0.2, linewidth=0.6)
    axes.plot(columns.iteration, columns.average_loss, color="black", label="loss", zorder=3)
    parts = {name: values for name, values in columns.losses.items() if values.any()}
    if len(parts) > 1:
        for name, values in parts.items():
            shown = np.ma.masked_less_equal(values, 0)
            axes.plot(columns.iteration, shown, linewidth=0.7, label=name)
    axes.set(ylabel="loss", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter(_label_twos_and_fives)


def _draw_scores(axes: Any, columns: Any) -> None:
    for key, name in SCORES.items():
        percents = 100 * getattr(columns, key)
        has_value = ~np.isnan(percents)
        if has_value.any():
            label = f"{name}, at most {percents[has_value].max():.1f}%"
            iterations = columns.iteration[has_value]
            axes.plot(iterations, percents[has_value], "o-", label=label, clip_on=False)
    axes.set(ylabel="% on the validation images", ylim=(0, 100))


def _label_twos_and_fives(value: float, _: float) -> str:
    first_digit = f"{value:e}"[0]
    return f"{value:g}" if first_digit in "25" else ""
