"""GPU kernels in Triton: a convolution with its whole epilogue, and a max pool.

Maps may have any strides, and channels last is the quick layout. Sizes are read at run time, so
that layers share compiled code. Importing this module needs Triton.
"""

import triton
import triton.language as tl

OPTIONS = {"enable_fp_fusion": True}
"""For every launch. Triton warns if it is left to choose whether to fuse multiplies and adds."""
_WINDOW = "pixels height width out_height out_width size down_stride across_stride padding".split()
"""Arguments whose values must not cause another compilation."""


@triton.jit
def _places(pixel: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The image, row and column of numbered pixels."""
    return pixel // (height * width), pixel // width % height, pixel % width


@triton.jit
def _offsets(strides: tl.tuple, image: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Where pixels start in a map. A batch can have more than 2**31 values."""
    return image.to(tl.int64) * strides[0] + row.to(tl.int64) * strides[2] + column * strides[3]


@triton.jit
def _activated(x: tl.tensor, activation: tl.constexpr, slope: tl.tensor) -> tl.tensor:
    e = tl.exp(tl.minimum(x, 20.0))  # Past that, mish and swish are linear.
    if activation == "mish":
        n = e * (e + 2)  # tanh(softplus x) is n / (n + 2).
        return x * (n / (n + 2))
    elif activation == "swish":
        return x * (e / (e + 1))
    elif activation == "logistic":
        return e / (e + 1)
    elif activation == "relu6":
        return tl.clamp(x, 0.0, 6.0)
    else:
        return tl.where(x > 0, x, x * slope)


@triton.jit(do_not_specialize=[*_WINDOW, "dilation"])
def convolve(
    x: tl.tensor,
    x_strides: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_strides: tl.tuple,
    out: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    size: tl.tensor,
    down_stride: tl.tensor,
    across_stride: tl.tensor,
    padding: tl.tensor,
    dilation: tl.tensor,
    channels: tl.tensor,
    filters: tl.tensor,
    depth: tl.tensor,
    slope: tl.tensor,
    activation: tl.constexpr,
    tile_pixels: tl.constexpr,
    tile_filters: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    """Convolve as a matrix product whose left side, the windows, is gathered as it is needed.

    `weight` and `out` are dense and channels last. `depth` counts the weights of one filter.
    """
    filter_tiles = tl.cdiv(filters, tile_filters)
    pixel = tl.program_id(0) // filter_tiles * tile_pixels + tl.arange(0, tile_pixels)
    filter = tl.program_id(0) % filter_tiles * tile_filters + tl.arange(0, tile_filters)
    is_pixel = (pixel < pixels)[:, None]
    is_filter = (filter < filters)[None, :]
    image, row, column = _places(pixel[:, None], out_height, out_width)
    top = row * down_stride - padding
    left = column * across_stride - padding
    windows = x + _offsets(x_strides, image, top, left)

    total = tl.zeros((tile_pixels, tile_filters), tl.float32)
    for start in range(0, depth, tile_depth):
        term = start + tl.arange(0, tile_depth)
        tap = (term // channels)[None, :]
        channel = (term % channels)[None, :]
        down = tap // size * dilation
        across = tap % size * dilation
        is_inside = _within(top + down, height) & _within(left + across, width)
        steps = channel * x_strides[1] + down * x_strides[2] + across * x_strides[3]
        values = tl.load(windows + steps, is_pixel & is_inside & (term < depth)[None, :], 0.0)
        weights = weight + filter[None, :] * depth + term[:, None]
        weights = tl.load(weights, is_filter & (term < depth)[:, None], 0.0)
        # For float32, three TF32 products keep the bits that one would drop.
        total = tl.dot(values, weights, total, input_precision="tf32x3")

    total = _activated(total + tl.load(bias + filter[None, :], is_filter), activation, slope)
    if residual is not None:
        addends = residual + _offsets(residual_strides, image, row, column)
        total += tl.load(addends + filter[None, :] * residual_strides[1], is_pixel & is_filter)
    outputs = out + pixel[:, None].to(tl.int64) * filters + filter[None, :]
    tl.store(outputs, total, is_pixel & is_filter)


@triton.jit
def _within(place: tl.tensor, length: tl.tensor) -> tl.tensor:
    return (place >= 0) & (place < length)


@triton.jit(do_not_specialize=_WINDOW)
def max_pool(
    x: tl.tensor,
    x_strides: tl.tuple,
    out: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    size: tl.tensor,
    down_stride: tl.tensor,
    across_stride: tl.tensor,
    padding: tl.tensor,
    channels: tl.tensor,
    tile_pixels: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    """Each window's maximum. Unlike torch's kernel, it writes no indices."""
    pixel = tl.program_id(0) * tile_pixels + tl.arange(0, tile_pixels)[:, None]
    channel = tl.program_id(1) * tile_channels + tl.arange(0, tile_channels)[None, :]
    is_wanted = (pixel < pixels) & (channel < channels)
    image, row, column = _places(pixel, out_height, out_width)
    top = row * down_stride - padding
    left = column * across_stride - padding
    windows = x + _offsets(x_strides, image, top, left) + channel * x_strides[1]

    best = tl.full((tile_pixels, tile_channels), float("-inf"), tl.float32)
    for down in range(size):
        for across in range(size):
            is_inside = _within(top + down, height) & _within(left + across, width)
            step = down * x_strides[2] + across * x_strides[3]
            best = tl.maximum(best, tl.load(windows + step, is_wanted & is_inside, float("-inf")))
    tl.store(out + pixel.to(tl.int64) * channels + channel, best, is_wanted)


@triton.jit
def set_to_one(flag: tl.tensor) -> None:
    """The smallest kernel, which shows whether Triton works at all."""
    tl.store(flag, 1)
