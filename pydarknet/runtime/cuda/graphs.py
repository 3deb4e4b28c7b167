"""CUDA graphs: the whole forward pass as one launch."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

_MOST_SHAPES = 8
_lock = threading.Lock()  # A graph has one set of buffers, and cuDNN's flags are global.


class Replay:
    """Records a function once per input shape, then replays it and copies the results out."""

    def __init__(self, function: Callable[[Tensor], list[Tensor]], device: torch.device) -> None:
        self.function, self.device = function, device
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, list[Tensor]]] = {}

    def __call__(self, images: Tensor) -> list[Tensor]:
        with _lock, torch.cuda.device(self.device):
            if images.shape not in self._graphs:
                self._record(images.float().clone(memory_format=torch.channels_last))
            graph, source, results = self._graphs[images.shape]
            source.copy_(images)
            graph.replay()
            return [x.clone() for x in results]

    def _record(self, source: Tensor) -> None:
        if len(self._graphs) == _MOST_SHAPES:
            del self._graphs[next(iter(self._graphs))]
        # TF32 keeps 10 bits of mantissa, which is not Darknet's fp32.
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                for _ in range(3):  # Tuning and compiling cannot happen while recording.
                    self.function(source)
            torch.cuda.current_stream().wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                results = self.function(source)
        self._graphs[source.shape] = graph, source, results
