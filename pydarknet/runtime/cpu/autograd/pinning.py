"""Holds torch's operators to a fixed number of threads, since that number affects their rounding.

Our kernels give the same bytes on any number, so their team may shrink on a busy machine.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pydarknet.runtime.cpu.threads import exactly, set_count

_FLOPS_PER_THREAD = 2e8
"""The least work that is worth a thread: about two milliseconds."""


def threads_for(flops: int) -> int:
    """How many of the caller's threads an amount of work gets."""
    return min(max(int(flops / _FLOPS_PER_THREAD), 1), torch.get_num_threads())


def pinned(function: Callable[..., Tensor], threads: int, *inputs: Tensor) -> Tensor:
    """Call a function on so many threads, and have its backward pass run on as many."""
    # Autograd takes the newest node first, so the two switches enclose all of the function's.
    inputs = _Switch.apply(torch.get_num_threads(), *inputs)
    with exactly(threads):
        output = function(*inputs)
    (output,) = _Switch.apply(threads, output)
    return output


class _Switch(torch.autograd.Function):
    """Passes tensors through. When their gradients come back, it sets the number of threads."""

    @staticmethod
    def forward(context: Any, threads: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.threads = threads
        context.set_materialize_grads(False)
        outputs = tuple(x.detach() for x in tensors)
        needs = context.needs_input_grad[1:]
        context.mark_non_differentiable(
            *(x for x, need in zip(outputs, needs, strict=True) if not need)
        )
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        set_count(context.threads)
        return None, *gradients
