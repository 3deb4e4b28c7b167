"""The fast path: a network rewritten for inference on one device at one precision."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.layers import Layer
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.model.weights import Tensors, Weights
from pydarknet.network import Block, InputCheck, ModuleGraph
from pydarknet.runtime import devices
from pydarknet.runtime.backend import Backend
from pydarknet.runtime.cpu.cpu_backend import CpuBackend
from pydarknet.runtime.cuda.cuda_backend import CudaBackend
from pydarknet.runtime.portable import EachThenJoin, InFloat32, fold
from pydarknet.runtime.rewrite import rewire


class Engine:
    """Computes what `Network` does in eval mode, on its own copy of the weights.

    `results` are the layers to return. `brief` trades speed for a quicker start.
    """

    def __init__(
        self,
        weights: Weights,
        device: devices.Device = None,
        precision: str = "fp32",
        *,
        compile: bool = False,
        brief: bool = False,
        results: Sequence[int] | None = None,
    ) -> None:
        weights.require_whole()
        self.graph = weights.graph
        self.device = devices.choose_device(device)
        self.dtype = devices.float_type(precision, self.device)
        if precision == "int8" and not weights.ranges:
            raise DarknetError(
                "int8 needs a calibration source of typical images, or a .pt converted with one."
            )
        self.backend = _backend(weights, self.device, precision, compile, brief)
        with self.backend.exclusive(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.modules = self._rewrite(weights, results or self.graph.results)
        self.batch = self.backend.batch_size()
        self._network = self.backend.compiled(self.modules)
        self._check_input = InputCheck(self.graph)
        self._program = self.backend.program(self.forward)

    def __call__(self, images: Tensor) -> list[Tensor]:
        """From a batch on the host to float32 results on the host."""
        wait = self._program(images)
        return wait()

    def forward(self, images: Tensor) -> list[Tensor]:
        """The same on the device, as part of one of the backend's programs."""
        self._check_input(images)  # Past this point, kernels trust the shapes.
        return [x.float() for x in self._network(images.float())]

    def _rewrite(self, weights: Weights, wanted: Sequence[int]) -> ModuleGraph:
        layers = self.graph.layers
        sources, results = rewire(self.graph, wanted)
        tensors = weights.tensors if weights.reread else dict(weights.tensors)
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
        if isinstance(layer, Convolutional):
            weight, bias = fold(layer, tensors)
            return self.backend.convolution(layer, weight, bias, dtype)
        if layer.stored():
            keys = (f"{layer.index}.{stored.name}" for stored in layer.stored())
            return InFloat32(Block(layer, {key: tensors[key].copy() for key in keys}))
        return self.backend.substitute(layer) or Block(layer, {})


def _backend(
    weights: Weights, device: torch.device, precision: str, compile: bool, brief: bool
) -> Backend:
    if device.type == "cpu":
        return CpuBackend(weights.graph, weights.ranges, precision, compile=compile, brief=brief)
    if device.type == "cuda":
        return CudaBackend(weights.graph, device, precision, compile=compile, brief=brief)
    return Backend(weights.graph, device, compile)
