"""A run's figures by iteration, as a table and as a chart."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pydarknet.util import writing

_COLUMNS = ("iteration", "loss", "average_loss", "box", "objectness", "class", "rate", "map")
_MOST_POINTS = 4000


class Row(NamedTuple):
    """One iteration. A checkpoint stores these fields in this order."""

    iteration: float
    loss: float
    average_loss: float
    box: float
    objectness: float
    classes: float
    rate: float
    map: float = math.nan


@dataclass
class History:
    """Every iteration so far."""

    rows: list[Row] = field(default_factory=list)

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]]) -> "History":
        """From a checkpoint's numbers."""
        return cls([Row(*row) for row in rows])

    def up_to(self, iteration: int) -> "History":
        """Without what came after an iteration."""
        return History([row for row in self.rows if row.iteration <= iteration])

    def add(self, iteration: int, parts: Sequence[float], rate: float) -> None:
        """Record an iteration, with the box, objectness and class parts of its loss."""
        loss = sum(parts)
        average = 0.9 * self.rows[-1].average_loss + 0.1 * loss if self.rows else loss
        box, objectness, classes = parts
        self.rows.append(Row(iteration, loss, average, box, objectness, classes, rate))

    def set_map(self, value: float) -> None:
        """Record the accuracy after the last iteration."""
        self.rows[-1] = self.rows[-1]._replace(map=value)

    def write_table(self, path: Path) -> None:
        """As CSV."""
        lines = [",".join(_COLUMNS)]
        for iteration, *values in self.rows:
            cells = ["" if math.isnan(value) else f"{value:.6g}" for value in values]
            lines.append(",".join([f"{iteration:.0f}", *cells]))
        writing.write_text(path, "\n".join(lines) + "\n")

    def write_chart(self, paths: Sequence[Path], title: str, length: int) -> None:
        """The loss and the mAP, over a run of `length` iterations."""
        from pydarknet.util.charts import chart

        shown = Row(*np.transpose(self.rows[:: len(self.rows) // _MOST_POINTS + 1]))
        measured = [row for row in self.rows if not math.isnan(row.map)]
        with chart(paths[0], title) as axes:
            axes.plot(shown.iteration, shown.loss, color="C0", alpha=0.25, linewidth=0.6)
            axes.plot(shown.iteration, shown.average_loss, color="C0")
            axes.set(xlabel="iteration", xlim=(0, length), yscale="log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(_label_twos_and_fives)
            axes.set_ylabel("loss", color="C0")
            axes.grid(alpha=0.3)
            if measured:
                percents = [100 * row.map for row in measured]
                iterations = [row.iteration for row in measured]
                right = axes.twinx()
                right.plot(iterations, percents, "o-", color="C3", clip_on=False)
                right.set_ylim(0, 100)
                right.set_ylabel(f"mAP50 in %, best {max(percents):.1f}%", color="C3")
        for copy in paths[1:]:
            writing.write_bytes(copy, paths[0].read_bytes())


def _label_twos_and_fives(value: float, _: float) -> str:
    first_digit = f"{value:e}"[0]
    return f"{value:g}" if first_digit in "25" else ""
