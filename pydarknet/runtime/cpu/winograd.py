"""3x3 convolutions with a quarter, or four ninths, of the multiplications."""

import math

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu import onednn
from pydarknet.runtime.cpu.convolutions import CpuConv, as_residual, kernels_can_finish, panels
from pydarknet.runtime.cpu.kernels import LANES
from pydarknet.runtime.cpu.memory import dense, empty_map

_KERNEL_TRANSFORMS = {
    2: [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
    4: [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
}
"""By the side of an output tile."""
_BAND_BYTES = 4 << 20


class Winograd(CpuConv):
    """A 3x3 convolution as one matrix product per point of a transformed tile."""

    tile = 4
    points = 36
    growth = 36 / 9 - 1

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        return (
            layer.size == 3
            and layer.side_padding == 1
            and layer.window_dilation == 1
            and layer.groups == 1
            and layer.strides == (1, 1)
            and layer.inputs[0].channels % LANES == 0
            and layer.filters % LANES == 0
            and kernels_can_finish(layer)
        )

    def transformed(self, weight: Tensor) -> Tensor:
        """A 3x3 kernel as (point and filter, channel)."""
        transform = weight.new_tensor(_KERNEL_TRANSFORMS[self.tile])
        points = torch.kron(transform, transform) @ weight.reshape(-1, 9).T
        return points.reshape(-1, weight.shape[1])

    def count_tiles(self, images: int, height: int, width: int) -> int:
        """How many tiles cover a batch."""
        return images * math.ceil(height / self.tile) * math.ceil(width / self.tile)


class FusedWinograd(Winograd):
    """In one kernel, for layers whose weights stay in cache. Its products are always float32."""

    needs = ("tiles_fused",)
    only_kernels = True

    def pack(self, weight: Tensor, bias: Tensor) -> None:
        self.span = self.best_span()
        self.weights = panels(self.transformed(weight), self.span)
        self.bias = bias
        filters, channels = weight.shape[:2]
        self.group = self.kernels.BLOCK * (1 if filters * channels <= 64 * 64 else 3)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images, channels, height, width = x.shape
        filters = self.layer.filters
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        self.kernels.tiles_fused(
            x=dense(x),
            height=height,
            width=width,
            channels=channels,
            filters=filters,
            count=self.count_tiles(images, height, width),
            group=self.group,
            span=self.span,
            weights=self.weights,
            bias=self.bias,
            activation=self.activation_code,
            residual=as_residual(residual, out),
            out=out,
            scratch=self.points * (self.group + 1) * (channels + filters),
        )
        return out


class BandedWinograd(Winograd):
    """Tiles go through in bands that stay in cache. The products are a grouped 1x1 convolution."""

    needs: tuple[str, ...] = ("tiles_in", "tiles_out")

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        # Products in bf16 would suffer from the larger transform.
        return super().accepts(layer, dtype) and (dtype == torch.float32 or cls.tile == 2)

    def pack(self, weight: Tensor, bias: Tensor) -> None:
        self.bias = bias
        channels, height, width = self.layer.inputs[0]
        _, band = self._bands(self.count_tiles(1, height, width))[0]
        kernel = self.transformed(weight)[..., None, None].to(self.dtype)
        input_shape = 1, self.points * channels, 1, band
        self.conv = onednn.Convolution(kernel, None, input_shape, groups=self.points)

    def multiply(self, tiles: Tensor) -> Tensor:
        """The products of a band."""
        return dense(self.conv(tiles))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = dense(x)
        images, channels, height, width = x.shape
        filters = self.layer.filters
        out = empty_map(images, filters, height, width, dtype=self.dtype)
        addend = as_residual(residual, out)
        for first, count in self._bands(self.count_tiles(images, height, width)):
            tiles = empty_map(1, self.points * channels, 1, count, dtype=self.dtype)
            self.kernels.tiles_in(
                x=x,
                height=height,
                width=width,
                channels=channels,
                tile=self.tile,
                first=first,
                count=count,
                out=tiles,
                scratch=self.points * channels,
            )
            self.kernels.tiles_out(
                products=self.multiply(tiles),
                height=height,
                width=width,
                filters=filters,
                tile=self.tile,
                first=first,
                count=count,
                bias=self.bias,
                activation=self.activation_code,
                residual=addend,
                out=out,
                scratch=self.points * filters,
            )
        return out

    def _bands(self, tiles: int) -> list[tuple[int, int]]:
        """The first tile and the count of each band. They are about equal."""
        depth = self.points * (self.layer.inputs[0].channels + self.layer.filters)
        most = max(_BAND_BYTES // (depth * self.dtype.itemsize), 256)
        step = math.ceil(tiles / math.ceil(tiles / most))
        return [(first, min(step, tiles - first)) for first in range(0, tiles, step)]


class StreamedWinograd(BandedWinograd):
    """Float32 products that fetch their weights ahead, for few tiles and weights out of cache."""

    needs = (*BandedWinograd.needs, "tiles_times_weights")
    only_kernels = True

    @classmethod
    def accepts(cls, layer: Convolutional, dtype: torch.dtype) -> bool:
        return super().accepts(layer, dtype) and dtype == torch.float32

    def pack(self, weight: Tensor, bias: Tensor) -> None:
        self.span = self.best_span()
        self.weights = panels(self.transformed(weight), self.span)
        self.bias = bias

    def multiply(self, tiles: Tensor) -> Tensor:
        count = tiles.shape[3]
        room = count + self.kernels.BLOCK
        channels = self.layer.inputs[0].channels
        products = empty_map(1, self.points * self.layer.filters, 1, room, dtype=torch.float32)
        self.kernels.tiles_times_weights(
            tiles=tiles,
            count=count,
            points=self.points,
            channels=channels,
            filters=self.layer.filters,
            span=self.span,
            weights=self.weights,
            products=products,
            scratch=room * (channels + LANES),
        )
        return products


class BandedWinograd2(BandedWinograd):
    """With 2x2 tiles, which save less and waste less."""

    tile = 2
    points = 16
    growth = 16 / 9 - 1


class StreamedWinograd2(StreamedWinograd, BandedWinograd2):
    """Streamed, with 2x2 tiles."""
