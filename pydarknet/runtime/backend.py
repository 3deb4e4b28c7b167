"""The base of the per-device backends. It needs only public torch, and serves Apple's MPS as is."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from pydarknet.model.graph import Graph
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.network import ModuleGraph, layout_for
from pydarknet.ops.resize import Fit, network_input
from pydarknet.runtime import devices, forking
from pydarknet.runtime.compiling import compiler_errors, require_compiler
from pydarknet.runtime.cpu import threads
from pydarknet.runtime.options import RuntimeOptions
from pydarknet.runtime.portable import PortableConv

Function = Callable[[Tensor], list[Tensor]]
"""A function of a tensor on the device.

It must not wait for values, so that CUDA can capture it.
"""
Forward = Callable[[Tensor, float], list[Tensor]]
"""A forward pass of images. A prediction whose objectness logit is under the float may be junk."""
Wait = Callable[[], list[Tensor]]
"""A function that waits for a program's results, and returns them as new tensors on the host."""
Program = Callable[[Tensor], Wait]
"""A function that uploads a tensor, starts work on it, and returns a `Wait` for the results."""

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MPS_LOCK = threading.RLock()
"""Serialises all use of MPS, since two threads on it at once can abort the process."""


class Backend:
    """Makes an engine's modules for one kind of device, and runs functions of them there."""

    pads_batches = False
    """Whether to pad short batches, as a new batch size costs more than spare images do."""
    pins_memory = False

    def __init__(self, graph: Graph, device: torch.device, options: RuntimeOptions) -> None:
        forking.claim(device)
        self.graph = graph
        self.device = device
        self.options = options
        self.threads = threads.most(options.threads)

    def convolution(
        self, layer: Convolutional, weight: Tensor, bias: Tensor, dtype: torch.dtype
    ) -> nn.Module:
        """The module for a convolution whose batch norm is folded in."""
        return PortableConv(layer, weight, bias, dtype, layout_for(self.device))

    def substitute(self, layer: Layer) -> nn.Module | None:
        """A faster module for a layer that holds no tensors, if there is one."""
        return None

    def link(self, blocks: list[nn.Module], sources: list[list[int]], results: list[int]) -> None:
        """Fuse neighbouring modules and rewire their sources, in place, once all are made."""

    def compiled(self, network: ModuleGraph) -> Forward:
        """The network's forward pass, compiled if that was asked for."""
        if not self.options.compile:
            return lambda images, _floor: network(images)
        require_compiler(self.device)
        function = torch.compile(network, dynamic=False)

        def forward(images: Tensor, _floor: float) -> list[Tensor]:
            with compiler_errors():
                return function(images)

        return forward

    def lanes(self) -> int:
        """How many batches may run side by side. 0 on a GPU, which takes them in turn."""
        return 0

    def batch_size(self) -> int:
        """How many images to run at once: a power of two that leaves most free memory free."""
        room = devices.free_memory(self.device) // 4 // self.graph.activation_bytes
        worthwhile = int(5e12) // max(self.graph.builtin_flops, 1)
        most = min(room, worthwhile)
        return max((size for size in _BATCH_SIZES if size <= most), default=1)

    def resize(self, images: Sequence[np.ndarray], fits: Sequence[Fit]) -> Tensor:
        """Resize images into one input batch, on the host."""
        return network_input(images, fits)

    def program(self, function: Function, *, lengths_vary: bool = False) -> Program:
        """Wrap a function as a `Program` for this device, which threads may share.

        With `lengths_vary`, its input is a 1-D tensor of bytes, and it ignores any extra bytes at
        the end.
        """

        def start(source: Tensor) -> Wait:
            with self.running():
                # Not `non_blocking`: MPS may then read the source after it has been freed.
                outputs = function(source.to(self.device))

            def wait() -> list[Tensor]:
                with self.exclusive():
                    return [output.cpu() for output in outputs]

            return wait

        return start

    def exclusive(self) -> AbstractContextManager[object]:
        """A context that any use of the device must be in. It locks, if the device needs that."""
        forking.claim(self.device)
        return _MPS_LOCK if self.device.type == "mps" else nullcontext()

    @contextmanager
    def running(self) -> Iterator[None]:
        """A context for a forward pass, which switches off the caller's autograd and autocast."""
        kind = self.device.type
        is_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        exact = torch.autocast(kind, enabled=False) if is_autocast else nullcontext()
        with self.exclusive(), torch.inference_mode(), exact:
            yield
