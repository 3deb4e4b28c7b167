"""Plans the kernel for the gradient of a convolution's weights, and divides its work."""

import math

import torch
from torch import Tensor

from pydarknet.model.layers.convolution import Convolutional
from pydarknet.runtime.cpu.kernels import weight_gradient as kernel
from pydarknet.runtime.cpu.kernels.arguments import Window, as_map
from pydarknet.runtime.cpu.kernels.sums import MOST_PARTS, PartialSums
from pydarknet.runtime.cpu.kernels.tracing import ceil_div
from pydarknet.runtime.cpu.packing import best_block
from pydarknet.runtime.cpu.winograd import count_tiles

_GROUP_WORDS = 128
"""The depth of a product. A longer one has less overhead, and a shorter one stays in cache."""
_PARTIAL_BYTES = 4 << 20
"""The most that the partial sums may take, since they are written and then read once more."""


class WeightGradient:
    """The gradient of a layer's weights: directly or, with a scheme, from Winograd's tiles."""

    def __init__(self, layer: Convolutional, scheme: str, operand: torch.dtype) -> None:
        columns = layer.inputs[0].channels * (1 if scheme else layer.size**2)
        block = best_block(min(layer.filters, kernel.STRIP), columns, most_rows=8, is_exact=True)
        window = Window(layer.size, layer.strides[0])
        self._plan = kernel.GradientPlan(
            window, layer.window_dilation, scheme, operand, columns, *block
        )

    def compute(self, x: Tensor, gradient: Tensor, out: Tensor) -> None:
        """Write the gradient into `out`, which is channels last."""
        plan = self._plan
        images, filters, height, width = gradient.shape
        items = images * (
            count_tiles(plan.scheme, height, width) if plan.scheme else height * width
        )
        # The parts and the groups decide the rounding, so they must not depend on the threads.
        groups = ceil_div(items, _GROUP_WORDS * plan.in_word)
        most = max(min(groups, MOST_PARTS, _PARTIAL_BYTES // out.nbytes), 1)
        parts = 2 ** int(math.log2(most))
        groups = ceil_div(groups, parts)
        group = plan.in_word * ceil_div(items, parts * groups * plan.in_word)
        threads = torch.get_num_threads()
        shares = min(ceil_div(threads, parts), ceil_div(filters, kernel.STRIP))
        sums = PartialSums(out, 1, 0) if parts == 1 else PartialSums.empty(parts, out.numel())
        kernel.weight_gradient(
            x=as_map(x),
            gradient=as_map(gradient),
            plan=plan,
            division=kernel.Division(items, group, groups, shares),
            sums=sums,
            scratch=kernel.scratch_bytes(plan, group),
        )
        if parts > 1:
            sums.add_up(out)
