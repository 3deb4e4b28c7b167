"""A run's figures by iteration, as a table and as a chart."""

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pydarknet.util import files

COLUMNS = ("iteration", "loss", "average_loss", "box", "objectness", "class", "rate", "map")


@dataclass
class History:
    rows: list[list[float]] = field(default_factory=list)

    def add(self, n: int, parts: list[float], rate: float) -> None:
        loss = sum(parts)
        average = 0.9 * self.average_loss + 0.1 * loss if self.rows else loss
        self.rows.append([n, loss, average, *parts, rate, math.nan])

    def set_map(self, value: float) -> None:
        self.rows[-1][-1] = value

    @property
    def average_loss(self) -> float:
        return self.rows[-1][2]

    def write_table(self, path: Path) -> None:
        lines = (
            ",".join([f"{n:.0f}", *("" if math.isnan(x) else f"{x:.6g}" for x in values)])
            for n, *values in self.rows
        )
        files.write_text(path, "\n".join([",".join(COLUMNS), *lines, ""]))

    def write_chart(self, path: Path, title: str, length: int) -> None:
        from pydarknet.util.charts import chart

        table = np.array(self.rows)
        shown, measured = table[:: len(table) // 4000 + 1], table[~np.isnan(table[:, -1])]
        with chart(path, title) as axes:
            axes.plot(shown[:, 0], shown[:, 1], color="C0", alpha=0.25, linewidth=0.6)
            axes.plot(shown[:, 0], shown[:, 2], color="C0")
            axes.set(xlabel="iteration", xlim=(0, length), yscale="log")
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "25"))
            axes.set_ylabel("loss", color="C0")
            axes.grid(alpha=0.3)
            if len(measured):
                right = axes.twinx()
                right.plot(measured[:, 0], 100 * measured[:, -1], "o-", color="C3", clip_on=False)
                right.set_ylim(0, 100)
                right.set_ylabel(f"mAP50 in %, best {measured[:, -1].max():.1%}", color="C3")
