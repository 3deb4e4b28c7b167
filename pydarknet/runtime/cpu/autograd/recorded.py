"""A function of kernel calls under torch's autograd, with one tape for each direction."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.arguments import as_map
from pydarknet.runtime.cpu.kernels.launch import recording
from pydarknet.runtime.cpu.kernels.maps import add
from pydarknet.runtime.cpu.kernels.tape import Tape, buffers_of, storage_address
from pydarknet.runtime.cpu.memory import dense, empty_map


@dataclass
class Node:
    """A tensor while a pass is recorded, with the sum of the gradients that have reached it."""

    value: Tensor
    needs_gradient: bool
    gradient: Tensor | None = None
    """It is replaced and never overwritten, since other nodes may share its memory."""

    def empty_gradient(self) -> Tensor:
        """Allocate a gradient for a map."""
        return empty_map(*self.value.shape, dtype=self.value.dtype)

    def add_gradient(self, more: Tensor) -> None:
        """Add to a map's gradient. The first term costs no copy."""
        total = more
        if self.gradient is not None:
            total = self.empty_gradient()
            add(x=as_map(self.gradient), other=as_map(more), out=as_map(total))
        self.gradient = total


Backward = Callable[[], None]
"""Calls the kernels that take the gradients of some output nodes to the nodes before them."""


class Recorded:
    """A function's forward and backward passes, recorded for dense tensors of certain shapes.

    Whatever the backward pass reads of the forward pass's memory is saved, and all else is freed.
    It may overwrite what was saved.
    """

    def __init__(
        self,
        function: Callable[[list[Node]], tuple[list[Node], Backward]],
        examples: Sequence[Tensor],
        needs_gradients: Sequence[bool],
    ) -> None:
        sources = [torch.empty_like(x, requires_grad=False) for x in examples]
        inputs = list(map(Node, sources, needs_gradients))
        with recording() as forward_jobs:
            outputs, backward = function(inputs)
        self.is_differentiable = [node.needs_gradient for node in outputs]
        learning = [node for node in outputs if node.needs_gradient]
        incoming = [node.empty_gradient() for node in learning]
        with recording() as backward_jobs:
            for node, gradient in zip(learning, incoming, strict=True):
                node.add_gradient(gradient)
            backward()

        known = buffers_of(forward_jobs) | {storage_address(x): x for x in sources}
        saved = [known[address] for address in buffers_of(backward_jobs) if address in known]
        results = [node.value for node in outputs]
        gradients = [node.gradient if node.needs_gradient else None for node in inputs]
        self.has_gradient = [x is not None for x in gradients]
        self.forward = Tape(forward_jobs, sources, [*results, *saved])
        self.backward = Tape(
            backward_jobs, [*incoming, *saved], [x for x in gradients if x is not None]
        )

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return list(_Replay.apply(self, *tensors))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorded: Recorded, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = recorded.forward(*tensors)
        count = len(recorded.is_differentiable)
        outputs = [x.detach() for x in results[:count]]  # Views could not be changed in place.
        pairs = zip(outputs, recorded.is_differentiable, strict=True)
        context.mark_non_differentiable(*(x for x, learns in pairs if not learns))
        context.save_for_backward(*results[count:])
        context.recorded = recorded
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        recorded, context.recorded = context.recorded, None
        if recorded is None:
            raise RuntimeError("The CPU kernels' backward pass can run once for each forward pass.")
        incoming = map(dense, itertools.compress(of_outputs, recorded.is_differentiable))
        gradients = iter(recorded.backward(*incoming, *context.saved_tensors))
        return None, *(next(gradients) if has else None for has in recorded.has_gradient)
