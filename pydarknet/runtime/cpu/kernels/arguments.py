"""The named tuples in which kernels take their maps, weights and windows."""

from typing import NamedTuple

from torch import Tensor

from pydarknet.runtime.cpu.kernels.kernel import Buffer, Constants, Dynamic
from pydarknet.runtime.cpu.kernels.tracing import Index
from pydarknet.runtime.cpu.kernels.vectors import Pointer
from pydarknet.runtime.cpu.memory import dense, pitch_of


class Map(NamedTuple):
    """A channels-last batch of feature maps, which may be a channel slice of a wider one."""

    buffer: Buffer
    images: Dynamic
    height: Dynamic
    width: Dynamic
    channels: int
    pitch: int
    """Items from one pixel to the next."""

    @property
    def pixels(self) -> Dynamic:
        """How many pixels the whole batch has."""
        return self.images * self.height * self.width

    def pixel(self, image: Index, row: Index, column: Index = 0) -> Index:
        """A pixel's flat index in the batch."""
        return (image * self.height + row) * self.width + column

    def at(self, pixel: Index) -> Pointer:
        """Inside a kernel, the pointer to a pixel's first channel."""
        return self.buffer + pixel * self.pitch


class Filters(NamedTuple):
    """A convolution's packed weights, bias and activation, with its register block."""

    weights: Constants
    """The weights, packed in panels of `span` filters."""
    bias: Constants
    scales: Constants
    """For int8, each filter's factor from its int32 sum to a float. Otherwise None."""
    number: int
    activation: str
    rows: int
    """How many pixels or tiles the register block holds."""
    span: int


class Window(NamedTuple):
    """The size and stride of a square convolution or pooling window."""

    size: int
    stride: int


class Epilogue(NamedTuple):
    """Where a convolution's results go, and what is added to them."""

    out: Map
    residual: Map | None = None
    ahead: int = 0
    """How many pixels ahead the output and the residual are prefetched."""
    pool: int = 1
    """The side of the squares of sums whose maximum makes one pixel of the output."""


class Quantization(NamedTuple):
    """Per-channel factors that quantise an input: its byte is value * scale + zero_point."""

    scale: Constants
    zero_point: Constants


def as_map(x: Tensor) -> Map:
    """Describe a tensor as a kernel's `Map`. It is copied only if it is not channels-last."""
    buffer = x if pitch_of(x) else dense(x)
    images, channels, height, width = x.shape
    return Map(buffer, images, height, width, channels, pitch_of(buffer))
