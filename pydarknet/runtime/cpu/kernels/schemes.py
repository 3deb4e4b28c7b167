"""The matrices of Winograd's minimal filtering for three taps, by the Cook-Toom construction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Scheme(NamedTuple):
    """Along one axis: `outputs @ ((kernel @ taps)[uses] * (inputs @ pixels))`."""

    inputs: np.ndarray
    kernel: np.ndarray
    """If it has fewer rows than there are points, the last row serves the rest."""
    outputs: np.ndarray
    stride: int = 1

    @property
    def side(self) -> int:
        """Of the patch that enters, and of the grid of products."""
        return len(self.inputs)

    @property
    def tile(self) -> int:
        """The side of the patch that leaves."""
        return len(self.outputs)


def _cook_toom(points: Sequence[float], taps: int = 3) -> Scheme:
    """Interpolation at some points, and at infinity."""
    side = len(points) + 1
    tile = side - taps + 1
    inputs = np.zeros((side, side))
    kernel = np.zeros((side, taps))
    outputs = np.zeros((tile, side))
    for row, point in enumerate(points):
        others = np.poly(np.delete(points, row))
        inputs[row, :-1] = others[::-1]
        kernel[row] = point ** np.arange(taps) / np.polyval(others, point)
        outputs[:, row] = point ** np.arange(tile)
    inputs[-1] = np.poly(points)[::-1]
    kernel[-1, -1] = 1
    outputs[-1, -1] = 1
    return Scheme(inputs, kernel, outputs)


def _polyphase() -> Scheme:
    """At stride 2, the outer taps meet only even pixels, and the middle tap only odd ones."""
    even = _cook_toom([0, 1, -1, 2], taps=2)
    inputs = np.zeros((9, 9))
    inputs[:5, ::2] = even.inputs
    inputs[5:, 1::2] = np.eye(4)
    kernel = np.zeros((6, 3))
    kernel[:5, ::2] = even.kernel
    kernel[5, 1] = 1
    return Scheme(inputs, kernel, np.hstack([even.outputs, np.eye(4)]), stride=2)


SCHEMES = (
    _cook_toom([0, 1, -1]),
    _cook_toom([0, 1, -1, 2, -2]),
    _cook_toom([0, 1, -1, 2, -2, 1 / 2, -1 / 2]),
    _polyphase(),
)
F2, F4, F6, POLYPHASE = range(len(SCHEMES))
