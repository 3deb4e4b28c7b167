"""Packs weights into the panels that the matrix product reads, and picks its register block."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu.kernels.arguments import Filters
from pydarknet.runtime.cpu.kernels.target import LANES, REGISTERS

CACHED_WEIGHT_BYTES = 160 << 10
"""Bytes of weights that stay in a core's own cache beside the maps."""
SPANS = (LANES, 2 * LANES, 3 * LANES, 4 * LANES)
_IN_FLIGHT = 10
"""How many independent accumulators it takes to keep a core's multipliers busy."""


class RegisterBlock(NamedTuple):
    """The shape of a product's accumulators: `rows` pixels or tiles, by `span` filters."""

    rows: int
    span: int


def best_block(
    count: int,
    filters: int,
    spans: Sequence[int] = SPANS,
    most_rows: int = 8,
    is_exact: bool = False,
) -> RegisterBlock:
    """The fastest register block for `count` pixels or tiles.

    It is correct for other counts too. If it `is_exact`, the last block has only the rows left.
    """
    needed = math.ceil(filters / LANES)

    def cost(block: RegisterBlock) -> float:
        width = block.span // LANES
        widths = [min(width, needed - first) for first in range(0, needed, width)]

        def steps(rows: int) -> float:
            return sum(max(rows * n, _IN_FLIGHT) + (rows + n) / 8 for n in widths) if rows else 0

        whole, rest = divmod(count, block.rows)
        return whole * steps(block.rows) + steps(rest if is_exact or not rest else block.rows)

    blocks = [
        RegisterBlock(rows, span)
        for span in spans
        for rows in range(1, min(most_rows, (REGISTERS - 1) // (span // LANES) - 1) + 1)
    ]
    return min(blocks, key=cost)


def panels(weight: Tensor, span: int, operand: torch.dtype = torch.float32) -> Tensor:
    """Pack a (filter, term) matrix as (panel, word, filter, term in the word), padded with zeros.

    A panel is `span` filters, and a word is four bytes of operands.
    """
    missing = -len(weight) % span
    if missing:
        weight = F.pad(weight, (0, 0, 0, missing))
    words = weight.unflatten(0, (-1, span)).unflatten(2, (-1, 4 // operand.itemsize))
    return words.transpose(1, 2).contiguous().flatten()


def filters_of(
    layer: Convolutional, weights: Tensor, bias: Tensor, block: RegisterBlock
) -> Filters:
    """Bundle a layer's packed weights, bias and activation as a kernel's `Filters`."""
    bias = F.pad(bias, (0, LANES))  # The last vector is read whole.
    return Filters(weights, bias, None, layer.filters, layer.activation, *block)


def at_most(filters: Filters, rows: int) -> Filters:
    """The same filters, with no more rows in their register block than a small map has."""
    return filters._replace(rows=min(filters.rows, rows))
