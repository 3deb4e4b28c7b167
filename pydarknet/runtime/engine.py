"""The fast path: a network rewritten for inference on one device at one precision."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pydarknet.errors import DarknetError
from pydarknet.model.layers.convolution import Convolutional
from pydarknet.model.layers.pooling import MaxPool
from pydarknet.model.weights import Weights
from pydarknet.network import ModuleGraph, Network
from pydarknet.runtime import devices
from pydarknet.runtime.cpu import chain, onednn
from pydarknet.runtime.cpu import modules as cpu
from pydarknet.runtime.cpu.int8 import Int8Conv
from pydarknet.runtime.cpu.selection import AlgorithmSelector, is_small
from pydarknet.runtime.cuda.graphs import Replay
from pydarknet.runtime.portable import EachThenJoin, InFloat32, PortableConv, fold
from pydarknet.runtime.rewrite import count_readers, rewire

log = logging.getLogger(__name__)


class Engine:
    """Computes what `Network` does in eval mode, in float32 tensors that are the caller's own.

    It takes the model's tensors away and frees them as it goes, without changing their values.
    `results` are the layers to return. `brief` trades speed for a quicker start.
    """

    def __init__(
        self,
        model: Weights,
        device: devices.Device = None,
        precision: str = "fp32",
        *,
        compile: bool = False,
        brief: bool = False,
        results: Sequence[int] | None = None,
    ) -> None:
        self.graph, self.device = model.graph, devices.choose_device(device)
        self.precision, self.dtype = precision, devices.float_type(precision, self.device)
        if precision == "int8" and not model.ranges:
            raise DarknetError(
                "int8 needs a calibration source of typical images, or a .pt converted with one."
            )
        self.kernels, self._chooser = None, None
        if self.device.type == "cpu":
            devices.keep_freed_memory()
            if precision != "fp32":
                self._warn_if_small()
            if compile or precision == "int8" or not brief:
                self.kernels = cpu.load_kernels(required=precision == "int8")
            if onednn.available():
                ranges = model.ranges if precision == "int8" else {}
                self._chooser = AlgorithmSelector(self.graph, self.kernels, ranges, measure=compile)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self.wiring = self._rewrite(model, results or self.graph.results)
        devices.return_freed_memory()
        self._run: Callable[[Tensor], list[Tensor]] = self.wiring
        if compile and not self._chooser:
            self._run = torch.compile(self.wiring, dynamic=False)
        if self.device.type == "cuda":
            self._run = Replay(self._run, self.device)

    @cached_property
    def batch(self) -> int:
        """How many images to run at once. On a CPU, only small networks gain from more."""
        work = 4e9 if self.device.type == "cpu" else 1e12
        room = 2e9 // self.graph.activation_bytes
        return int(max(1, min(8, room, work // max(self.graph.flops, 1))))

    @torch.inference_mode()
    def __call__(self, images: Tensor) -> list[Tensor]:
        return [x.float() for x in self._run(images.to(self.device, torch.float32))]

    def _warn_if_small(self) -> None:
        convolutions = [x for x in self.graph.layers if isinstance(x, Convolutional)]
        if sum(x.flops() for x in convolutions if is_small(x)) > self.graph.flops / 2:
            log.warning(f"This network's layers are too small for {self.precision} to beat fp32.")

    def _rewrite(self, model: Weights, wanted: Sequence[int]) -> ModuleGraph:
        blocks: list[Any] = list(Network(model).eval().blocks)
        model.tensors = {}
        sources, results = rewire(self.graph, wanted)
        for index, block in enumerate(blocks):
            # Rounding a head's input would move its boxes.
            dtype = torch.float32 if index in results else self.dtype
            blocks[index] = self._replace(block, dtype)
            if isinstance(block.layer, MaxPool) and len(sources[index]) > 1:
                blocks[index] = EachThenJoin(blocks[index])
        if self._chooser:
            self._chooser.remember()
        readers = count_readers(sources, results)
        for block, inputs in zip(blocks, sources, strict=True):
            is_byte_reader = isinstance(block, Int8Conv) and inputs[0] >= 0
            if is_byte_reader and readers[inputs[0]] == len(sources[inputs[0]]) == 1:
                block.adopt_activation(blocks[inputs[0]])
        chain.link(blocks, sources, results)
        return ModuleGraph(blocks, sources, results).to(self.device)

    def _replace(self, block: Any, dtype: torch.dtype) -> nn.Module:
        layer = block.layer
        if isinstance(layer, Convolutional):
            make = self._chooser.convolution if self._chooser else PortableConv
            return make(layer, *fold(block), dtype)
        if self.kernels and cpu.VectorMaxPool.accepts(layer):
            return cpu.VectorMaxPool(layer, self.kernels)
        return InFloat32(copy.deepcopy(block, {id(layer): layer})) if layer.stored() else block
