"""Figures that are saved atomically, with users' text kept as text."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pydarknet import files

_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.axisbelow": True}


@contextmanager
def chart(path: files.PathLike, title: str, size: tuple[float, float] = (8, 5)) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, dpi=120, layout="constrained")
        yield figure.subplots(subplot_kw={"title": title})
        with files.atomic(path) as partial:
            figure.savefig(partial)
