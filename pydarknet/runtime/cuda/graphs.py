"""CUDA graphs: a whole function as one launch."""

import logging
import math

import torch
from torch import Tensor

from pydarknet.runtime.backend import Function
from pydarknet.runtime.cuda.flags import timed_algorithms

log = logging.getLogger(__name__)
_WARM_UP_PASSES = 2
"""Tuning and compiling cannot happen during a capture."""
_MOST_SHAPES = 4


class Capture:
    """A function recorded for one input buffer. If that fails, it runs the function itself."""

    def __init__(self, function: Function, buffer: Tensor, stream: torch.cuda.Stream) -> None:
        """`buffer` holds a real input. Nothing else may use `stream`, on the buffer's device."""
        self.buffer = buffer
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None
        torch.cuda.synchronize(buffer.device)
        with timed_algorithms(), torch.cuda.stream(stream):
            for _ in range(_WARM_UP_PASSES):
                expected = function(buffer)
            try:
                self._graph, self._outputs = _recorded(function, buffer, expected, stream)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                log.warning(f"CUDA cannot capture this network, so it runs more slowly: {error}")
        torch.cuda.synchronize(buffer.device)

    def __call__(self, source: Tensor) -> list[Tensor]:
        """The results, which the next call overwrites."""
        self.buffer[: len(source)].copy_(source)
        if self._graph is None:
            return self._function(self.buffer)
        self._graph.replay()
        return self._outputs


def _recorded(
    function: Function, buffer: Tensor, expected: list[Tensor], stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
    graph = torch.cuda.CUDAGraph()
    # torch's own capture stream is on whichever device captured first.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = [output.clone() for output in function(buffer)]
    for output in outputs:
        output.fill_(math.nan)  # A graph that computes nothing must not pass by chance.
    graph.replay()
    for output, wanted in zip(outputs, expected, strict=True):
        if not torch.allclose(output, wanted, rtol=1e-2, atol=1e-2, equal_nan=True):
            raise RuntimeError("the first replay differs from the pass before it.")
    return graph, outputs


class Replay:
    """Captures a function once per input shape. Runs of bytes share one roomy capture."""

    def __init__(self, function: Function, stream: torch.cuda.Stream) -> None:
        self._function = function
        self._stream = stream
        self._captures: dict[tuple[int, ...], Capture] = {}

    def __call__(self, source: Tensor) -> list[Tensor]:
        """The results, which the next call overwrites."""
        is_run = source.ndim == 1
        key = () if is_run else tuple(source.shape)
        if key not in self._captures or len(self._captures[key].buffer) < len(source):
            self._make_room(key, source.device)
            buffer = torch.cat([source, torch.zeros_like(source)]) if is_run else source.clone()
            self._captures[key] = Capture(self._function, buffer, self._stream)
        return self._captures[key](source)

    def _make_room(self, key: tuple[int, ...], device: torch.device) -> None:
        torch.cuda.synchronize(device)  # A capture that goes must have finished its last replay.
        self._captures.pop(key, None)
        if len(self._captures) == _MOST_SHAPES:
            del self._captures[next(iter(self._captures))]
