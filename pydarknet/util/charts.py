"""Figures that are saved atomically, with users' text kept as text."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pydarknet.errors import DarknetError
from pydarknet.util import files

_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.axisbelow": True}


@contextmanager
def chart(path: files.PathLike, title: str, size: tuple[float, float] = (8, 5)) -> Iterator[Axes]:
    if (kind := Path(path).suffix.lower()[1:]) not in ("png", "jpg", "svg", "pdf"):
        raise DarknetError(f"{path} must end in .png, .jpg, .svg or .pdf.")
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(size, dpi=120, layout="constrained")
        yield figure.subplots(subplot_kw={"title": title})
        figure.savefig(buffer := io.BytesIO(), format=kind)
    files.write_bytes(path, buffer.getvalue())
