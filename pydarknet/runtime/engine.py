"""The inference engine: a network rewritten for inference on one device at one precision."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.graph import Graph, format_size
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.model.weights import Tensors, Weights
from pydarknet.network import Block, InputCheck, ModuleGraph
from pydarknet.runtime import devices
from pydarknet.runtime.backend import Backend, Forward
from pydarknet.runtime.cpu import threads
from pydarknet.runtime.cpu.cpu_backend import CpuBackend
from pydarknet.runtime.cuda.cuda_backend import CudaBackend
from pydarknet.runtime.cuda.triton_choice import prefers_triton
from pydarknet.runtime.options import RuntimeOptions
from pydarknet.runtime.portable import EachThenJoin, InFloat32, fold
from pydarknet.runtime.rewrite import rewire


class Engine:
    """Computes what `Network` does in eval mode, but faster, on its own packed copy of the weights.

    Args:
        weights: A whole model.
        options: Where and how it runs.
        results: The layers whose outputs to return. The default is those that enter the heads.
        release: Take each tensor out of `weights` once it is packed, to lower the peak of memory.
    """

    def __init__(
        self,
        weights: Weights,
        options: RuntimeOptions | None = None,
        *,
        results: Sequence[int] | None = None,
        release: bool = False,
    ) -> None:
        options = options or RuntimeOptions()
        weights.require_whole()
        self.graph = weights.graph
        self.device = devices.choose_device(options.device)
        self.dtype = devices.float_type(options.precision, self.device)
        if options.precision == "int8" and not weights.ranges:
            raise DarknetError(
                "int8 needs a calibration source of typical images, or a .pt converted with one."
            )
        _require_memory(self.graph, self.device, self.dtype)
        self.backend = _backend(weights, self.device, options)
        tensors = weights.tensors if release else dict(weights.tensors)
        with (
            self.backend.exclusive(),
            threads.limited(self.backend.threads),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            self.modules = self._rewrite(tensors, results or self.graph.results)
        self.batch = self.backend.batch_size()
        self.network = self.backend.compiled(self.modules)
        self.forward = _guarded(self.network, InputCheck(self.graph))
        """The forward pass for use inside a `Program`: device tensors in, float32 ones out."""
        self._program = self.backend.program(self.forward)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """Run a batch from the host, and return the float32 results on the host."""
        wait = self._program(images)
        return wait()

    def _rewrite(self, tensors: Tensors, wanted: Sequence[int]) -> ModuleGraph:
        layers = self.graph.layers
        sources, results = rewire(self.graph, wanted)
        shared = {layer.owner for layer in layers}
        blocks = []
        for layer in layers:
            # Rounding a head's input would move its boxes.
            dtype = torch.float32 if layer.index in results else self.dtype
            block = self._module(layer, tensors, dtype)
            pools_several = isinstance(layer, MaxPool) and len(sources[layer.index]) > 1
            if pools_several and isinstance(block, Block):
                block = EachThenJoin(block)
            blocks.append(block)
            if layer.index not in shared:
                for stored in layer.stored():
                    del tensors[f"{layer.index}.{stored.name}"]
        self.backend.link(blocks, sources, results)
        return ModuleGraph(blocks, sources, results).to(self.device).eval()

    def _module(self, layer: Layer, tensors: Tensors, dtype: torch.dtype) -> nn.Module:
        if isinstance(layer, Convolutional) and not layer.is_custom:
            weight, bias = fold(layer, tensors)
            return self.backend.convolution(layer, weight, bias, dtype)
        if layer.stored() or layer.is_custom:
            keys = (f"{layer.index}.{stored.name}" for stored in layer.stored())
            return InFloat32(Block(layer, {key: tensors[key].copy() for key in keys}))
        return self.backend.substitute(layer) or Block(layer, {})


def _require_memory(graph: Graph, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a size at which one image cannot fit, before the system kills the process for it."""
    least = 4 * graph.image.volume + graph.largest_map_bytes * dtype.itemsize // 4
    if least > devices.free_memory(device):
        raise DarknetError(
            f"{graph.origin} at {format_size(graph.size)} needs at least {least / 1e9:.1f} GB, "
            f"more than is free on {device}. Use a smaller --size."
        )


def _guarded(network: Forward, check: InputCheck) -> Callable[..., list[Tensor]]:
    """The forward pass with its input checked. As a method, it would make a reference cycle."""

    def forward(images: Tensor, floor: float = -math.inf) -> list[Tensor]:
        check(images)  # Past this point, kernels trust the shapes.
        return [x.float() for x in network(images.float(), floor)]

    return forward


def _backend(weights: Weights, device: torch.device, options: RuntimeOptions) -> Backend:
    if device.type == "cpu":
        return CpuBackend(weights.graph, weights.ranges, options)
    if device.type != "cuda":
        return Backend(weights.graph, device, options)
    if not prefers_triton(device, options):
        return CudaBackend(weights.graph, device, options)
    from pydarknet.runtime.cuda.triton_backend import TritonBackend

    return TritonBackend(weights.graph, device, options)
