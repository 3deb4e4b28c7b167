"""Kernel calls that are recorded once for each layout of their tensors, to save Python's time."""

from collections.abc import Callable

import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.tape import Arenas, Tape
from pydarknet.runtime.cpu.memory import dense, pitch_of


class Taped:
    """Replays the methods of one object that do nothing but call kernels.

    Two tensors of a call may share memory only if they are the same one at every call.
    """

    def __init__(self, arenas: Arenas) -> None:
        self._arenas = arenas
        self._tapes: dict[object, Tape] = {}

    def __call__(self, method: Callable[..., None], *arguments: Tensor | bool | None) -> None:
        tensors = list({id(x): x for x in arguments if isinstance(x, Tensor)}.values())
        key = method.__name__, torch.get_num_threads(), *map(_layout, arguments)
        if key not in self._tapes:

            def record(*_: Tensor) -> list[Tensor]:
                method(*arguments)
                return []

            self._tapes[key] = Tape(record, tensors, self._arenas)
        self._tapes[key](*tensors)


def _layout(x: Tensor | bool | None) -> object:
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x


def pitched(x: Tensor) -> Tensor:
    """A map that kernels can read where it lies: itself, or else a channels-last copy."""
    return x if x.is_contiguous(memory_format=torch.channels_last) or pitch_of(x) else dense(x)
