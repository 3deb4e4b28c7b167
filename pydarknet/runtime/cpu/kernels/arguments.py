"""The tuples that kernels take. Callers put tensors where kernels find buffers."""

from typing import Any, NamedTuple

from torch import Tensor

from pydarknet.runtime.cpu.memory import dense, pitch_of

Buffer = int
"""A tensor's address, plus 1 if it holds bfloat16."""


class Map(NamedTuple):
    """A channels-last map, which may be some of the channels of a wider one."""

    buffer: Buffer
    height: int
    width: int
    channels: int
    pitch: int
    """Items from one pixel to the next."""


class Ending(NamedTuple):
    """What becomes of a convolution's sums."""

    bias: Buffer
    activation: int
    """One of `ACTIVATION_CODES`."""
    residual: Buffer
    """0 if there is none."""
    residual_pitch: int
    out: Map


class Stage(NamedTuple):
    """A convolution inside a fused kernel."""

    weights: Buffer
    span: int
    bias: Buffer
    activation: int


class Tiles(NamedTuple):
    """Winograd's transformed tiles, or their products."""

    buffer: Buffer
    tile_step: int
    point_step: int


def as_map(x: Tensor) -> Map:
    """A tensor as it is or, if its layout is another, a copy."""
    buffer: Any = x if pitch_of(x) else dense(x)
    _, channels, height, width = x.shape
    return Map(buffer, height, width, channels, pitch_of(buffer))
