"""The matrices of Winograd's minimal filtering for three taps, by the Cook-Toom construction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Transform(NamedTuple):
    """A matrix to apply along both axes of each tile of a map, and where those tiles lie."""

    matrix: np.ndarray
    length: int
    """Pixels from one tile to the next."""
    padding: int


class Scheme(NamedTuple):
    """Winograd's matrices, which along one axis give `outputs @ ((kernel @ g) * (inputs @ d))`.

    `g` is the filter's taps, and `d` the pixels. There may be more inputs than points. The extra
    ones are added to the first points in turn, times the kernel's last row.
    """

    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray
    stride: int = 1

    @property
    def side(self) -> int:
        """The side of an input tile, in pixels."""
        return len(self.inputs)

    @property
    def points(self) -> int:
        """The side of a tile's products, before the output transform."""
        return self.outputs.shape[1]

    @property
    def tile(self) -> int:
        """The side of an output tile, in pixels."""
        return len(self.outputs)

    @property
    def kernel_by_input(self) -> np.ndarray:
        """The row of `kernel` that each input is multiplied by."""
        return self.kernel[np.minimum(range(self.side), len(self.kernel) - 1)]

    @property
    def of_inputs(self) -> Transform:
        """The transform of the input's tiles."""
        return Transform(self.inputs, self.tile * self.stride, padding=1)

    @property
    def of_gradients(self) -> Transform:
        """The transform from the gradient of the output to that of the products."""
        return Transform(self.outputs.T, self.tile, padding=0)


def _cook_toom(points: Sequence[float], taps: int = 3) -> Scheme:
    """The scheme that interpolates at these points and at infinity."""
    side = len(points) + 1
    tile = side - taps + 1
    inputs = np.zeros((side, side))
    kernel = np.zeros((side, taps))
    outputs = np.zeros((tile, side))
    inputs[0] = np.poly(points)[::-1]
    kernel[0, -1] = 1
    outputs[-1, 0] = 1
    for row, point in enumerate(points, 1):
        others = np.poly(np.delete(points, row - 1))
        inputs[row, :-1] = others[::-1]
        kernel[row] = point ** np.arange(taps) / np.polyval(others, point)
        outputs[:, row] = point ** np.arange(tile)
    return Scheme(inputs, kernel, outputs)


def _polyphase(points: Sequence[float]) -> Scheme:
    """A scheme for stride 2, where the outer taps meet even pixels and the middle tap odd ones.

    The odd pixels enter through the inverse of the output transform, so that both phases are summed
    before it.
    """
    even = _cook_toom(points, taps=2)
    inputs = np.zeros((even.side + even.tile,) * 2)
    inputs[: even.side, ::2] = even.inputs
    inputs[even.side :, 1::2] = np.linalg.inv(even.outputs[:, : even.tile]).round(12)
    kernel = np.zeros((even.side + 1, 3))
    kernel[:-1, ::2] = even.kernel
    kernel[-1, 1] = 1
    return Scheme(inputs, kernel, even.outputs, stride=2)


def _paired(*points: float) -> list[float]:
    return [sign * point for point in points for sign in (1, -1)]


SCHEMES = {
    "2": _cook_toom([0, 1, -1]),
    "3": _cook_toom(_paired(2 / 5, 4 / 3)),
    "4": _cook_toom([0, *_paired(2 / 3, 3 / 2)]),
    "5": _cook_toom(_paired(1 / 3, 3 / 4, 7 / 4)),
    "6": _cook_toom([0, *_paired(1 / 2, 1, 2)]),
    "polyphase 2": _polyphase(_paired(3 / 5)),
    "polyphase 3": _polyphase([0, 1, -1]),
    "polyphase 4": _polyphase(_paired(2 / 5, 4 / 3)),
}
"""The schemes, by output tile size.

Of the simple fractions, these points magnify rounding least.
"""
