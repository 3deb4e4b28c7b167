"""Figures that are saved atomically, with users' text kept as text."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text

from pydarknet.errors import DarknetError
from pydarknet.util import files, fonts, writing

_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "axes.axisbelow": True}
_MAKER = b"Matplotlib v"
"""Matplotlib signs every format but JPEG."""


@contextmanager
def chart(path: files.PathLike, title: str, size: tuple[float, float] = (8, 5)) -> Iterator[Axes]:
    """Axes to draw on, which are then saved in the format of the path's suffix."""
    with panels(path, title, 1, size) as (axes,):
        yield axes


@contextmanager
def panels(
    path: files.PathLike, title: str, count: int, size: tuple[float, float]
) -> Iterator[list[Axes]]:
    """Like `chart`, with several axes above one another."""
    kind = Path(path).suffix.lower().lstrip(".")
    if kind not in ("png", "jpg", "svg", "pdf"):
        raise DarknetError(f"{path} must end in .png, .jpg, .svg or .pdf.")
    signature: dict[str, Any] = {"pil_kwargs": {"comment": _MAKER}} if kind == "jpg" else {}
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE):
        figure = Figure(size, dpi=120, layout="constrained")
        each = list(figure.subplots(count, sharex=True, squeeze=False).flat)
        set_lettering([each[0].set_title("")], [fonts.lettering(title, stand_in="")])
        yield each
        figure.savefig(buffer, format=kind, **signature)
    writing.write_bytes(path, buffer.getvalue())


def set_lettering(texts: Iterable[Text], letterings: Sequence[fonts.Lettering]) -> None:
    """Fill a chart's labels with users' text, each in the font that has its letters."""
    for text, lettering in zip(texts, letterings, strict=True):
        text.set_text(lettering.text)
        text.set_fontproperties(FontProperties(fname=lettering.font, size=text.get_fontsize()))


def check_output(path: files.PathLike) -> None:
    """A chart replaces only a chart."""
    if writing.holds_data(path) and _MAKER not in files.first_bytes(path) + files.last_bytes(path):
        raise DarknetError(f"{path} exists and is not a chart. Choose another name.")
