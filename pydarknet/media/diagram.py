"""`info --plot`: a network as columns of layers, with a line for each route and shortcut."""

import itertools
import math
import os
from collections import defaultdict
from typing import Any, NamedTuple

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from pydarknet.errors import DarknetError
from pydarknet.media import charts
from pydarknet.model.graph import Graph, SizeLike
from pydarknet.model.layers import Layer
from pydarknet.util import files
from pydarknet.zoo.loading import load_graph

_INCHES = 0.27
"""The height of a row. All other lengths are in rows."""
_BOX_WIDTH = 12.5
_BOX_HEIGHT = 0.68
_LANE = 0.4
_MOST_LETTERS = 40
_MOST_LAYERS = 1500
_FILLS = colormaps["Pastel1"]
_LINES = colormaps["Dark2"]


class _Link(NamedTuple):
    """One layer's output on its way to another layer."""

    source: int
    target: int


class _Lanes:
    """Parallel tracks for lines. Two lines share one only where they do not overlap."""

    def __init__(self) -> None:
        self._spans: list[list[tuple[int, int]]] = []

    @property
    def width(self) -> float:
        """The room that the tracks take."""
        return (len(self._spans) + 2) * _LANE

    def take(self, start: int, end: int) -> float:
        """Reserve the nearest track that is free from `start` to `end`, and return its offset."""
        for lane in itertools.count():
            if lane == len(self._spans):
                self._spans.append([])
            if all(end < first or last < start for first, last in self._spans[lane]):
                break
        self._spans[lane].append((start, end))
        return (lane + 1.5) * _LANE


class _Layout:
    """Where the layers and links go.

    Layers run down the columns. A link runs to the right of its column, and reaches another column
    over the top.
    """

    def __init__(self, graph: Graph) -> None:
        count = len(graph.layers)
        columns = max(round(math.sqrt(count / 12)), 1)
        self.rows = math.ceil(count / columns)
        links = [_Link(i, x.index) for x in graph.layers for i in x.sources if i >= 0]
        self.steps = [link for link in links if self._is_step(link)]
        """The links from a layer to the one just below it."""
        jumps = sorted(set(links) - set(self.steps), key=lambda x: (x.target - x.source, x))

        gutters: dict[int, _Lanes] = defaultdict(_Lanes)
        top = _Lanes()
        self._offsets: dict[_Link, tuple[float, float, float | None]] = {}
        for link in jumps:
            (first, start), (last, end) = (divmod(layer, self.rows) for layer in link)
            if first == last:
                lane = gutters[first].take(start, end)
                self._offsets[link] = lane, lane, None
            else:
                up, down = gutters[first].take(-1, start), gutters[last].take(-1, end)
                self._offsets[link] = up, down, top.take(first, last)
        widths = (_BOX_WIDTH + gutters[column].width for column in range(columns))
        *self._lefts, self.width = itertools.accumulate(widths, initial=0.0)
        self.top = -top.width - 1
        self.jumps = jumps
        """All other links."""

    def _is_step(self, link: _Link) -> bool:
        return link.target == link.source + 1 and link.target % self.rows > 0

    def place(self, layer: int) -> tuple[float, float]:
        """The middle of the left edge of a layer's box."""
        column, row = divmod(layer, self.rows)
        return self._lefts[column], row

    def path(self, link: _Link) -> list[tuple[float, float]]:
        """The corners of a jump's line. It leaves low on one box, and arrives high on the other."""
        (x0, y0), (x1, y1) = map(self.place, link)
        x0, y0, x1, y1 = x0 + _BOX_WIDTH, y0 + 0.16, x1 + _BOX_WIDTH, y1 - 0.16
        up, down, height = self._offsets[link]
        over = [] if height is None else [(x0 + up, -0.5 - height), (x1 + down, -0.5 - height)]
        return [(x0, y0), (x0 + up, y0), *over, (x1 + down, y1), (x1, y1)]


def plot_network(
    model: files.PathLike | Graph, path: files.PathLike, *, size: SizeLike | None = None
) -> None:
    """Draw a network's layers, with their output shapes and the routes between them.

    Args:
        model: A cfg, a .pt file, a run's folder, a stock name, or a `Network`'s `graph`.
        path: The picture to write: .png, .jpg, .svg or .pdf.
        size: The input size, in place of the cfg's.
    """
    graph = (model if isinstance(model, Graph) else load_graph(model)).resized(size)
    if len(graph.layers) > _MOST_LAYERS:
        raise DarknetError(f"{graph.origin} has too many layers to draw: {_MOST_LAYERS:,} at most.")
    layout = _Layout(graph)
    title = (
        f"{os.path.basename(graph.origin)}: {graph.parameters:,} parameters, "
        f"{graph.flops / 1e9:.3g} BFLOPs"
    )
    inches = max(layout.width * _INCHES + 0.3, 6), (layout.rows - layout.top) * _INCHES + 0.5
    with charts.chart(path, title, inches) as axes:
        axes.set(xlim=(-0.2, layout.width), ylim=(layout.rows - 0.4, layout.top))
        axes.set_axis_off()
        axes.text(_BOX_WIDTH / 2, -0.8, f"input {graph.image}", ha="center", size=8)
        sizes = list(dict.fromkeys(layer.shape[1:] for layer in graph.layers))
        for layer in graph.layers:
            fill = _FILLS(sizes.index(layer.shape[1:]) % _FILLS.N)
            _draw_layer(axes, layer, layout.place(layer.index), fill, layer in graph.heads)
        _draw_links(axes, layout)


def _draw_layer(
    axes: Axes, layer: Layer, place: tuple[float, float], fill: Any, is_head: bool
) -> None:
    x, y = place
    corner = x, y - _BOX_HEIGHT / 2
    edge = 1.6 if is_head else 0.4
    axes.add_patch(Rectangle(corner, _BOX_WIDTH, _BOX_HEIGHT, fc=fill, ec="0.2", lw=edge))
    label = f"{layer.kind.replace('convolutional', 'conv')} {layer.describe()}"
    if len(label) > _MOST_LETTERS:
        label = label[: _MOST_LETTERS - 1] + "…"
    style: dict[str, Any] = {"size": 7, "va": "center", "in_layout": False}
    axes.text(x + 1.1, y, str(layer.index), ha="right", weight="bold", **style)
    axes.text(x + 1.35, y, label, **style)
    axes.text(x + _BOX_WIDTH - 0.15, y, str(layer.shape), ha="right", **style)


def _draw_links(axes: Axes, layout: _Layout) -> None:
    for link in layout.steps:
        x, y = layout.place(link.source)
        gap = [y + _BOX_HEIGHT / 2, y + 1 - _BOX_HEIGHT / 2]
        axes.plot([x + _BOX_WIDTH / 2] * 2, gap, color="0.2", solid_capstyle="butt")
    for number, link in enumerate(layout.jumps):
        colour = _LINES(number % _LINES.N)
        xs, ys = zip(*layout.path(link), strict=True)
        axes.plot(xs, ys, color=colour, lw=1)
        axes.plot(xs[-1] + 0.12, ys[-1], "<", color=colour, ms=4)
