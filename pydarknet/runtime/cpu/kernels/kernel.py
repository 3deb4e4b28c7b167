"""Calling a kernel: which arguments are compiled in, and which are read when it runs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pydarknet.runtime.cpu.kernels.compiling import compiled
from pydarknet.runtime.cpu.kernels.launch import Argument, Job, submit
from pydarknet.runtime.cpu.kernels.tracing import Dynamic, Int, loop
from pydarknet.runtime.cpu.kernels.vectors import Pointer
from pydarknet.runtime.cpu.memory import CACHE_LINE


class Worker(NamedTuple):
    """One of the threads that run a kernel."""

    number: Int
    team: Int
    """How many there are."""
    scratch: Pointer
    """Its own, as float32."""

    def part(self, count: Any) -> tuple[Int, Int]:
        """Where its part of some items starts and stops."""
        return count * self.number // self.team, count * (self.number + 1) // self.team

    def share(self, count: Any) -> Iterator[Any]:
        """A loop over that part."""
        return loop(*self.part(count))


@dataclass(eq=False)
class _Blank:
    """The place of what is read at run time: the address of values of a type, or else a number."""

    dtype: torch.dtype | None


_blank = functools.cache(_Blank)
"""With one of each, forms are quick to compare."""


class Kernel:
    """A traced function of a `Worker` and of named arguments, which may be named tuples.

    Tensors and arrays arrive as pointers, and what is annotated `Dynamic` as an `Int`. All else is
    compiled in. Callers may also give `scratch`, the bytes that each thread needs.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self._work = work
        self._address = functools.cache(self._compile)

    def __call__(self, scratch: int = 0, **arguments: Any) -> None:
        values: list[Argument] = []
        hints = self._work.__annotations__
        form = tuple((name, _form(x, hints[name], values)) for name, x in arguments.items())
        submit(Job([self._address(form), *values], scratch + -scratch % CACHE_LINE))

    def _compile(self, form: tuple[tuple[str, Any], ...]) -> int:
        def body(job: Int, thread: Int, threads: Int, scratch: Int) -> None:
            words = ((Pointer.at(job, torch.int64) + n).integer() for n in itertools.count(1))
            worker = Worker(thread, threads, Pointer.at(scratch, torch.float32))
            arguments = {name: _filled(x, words) for name, x in form}
            self._work(worker, **arguments)

        return compiled(body, f"{self._work.__name__} {form}")


def _form(value: Any, hint: Any, values: list[Argument]) -> Any:
    """An argument with blanks in it. What fills them is added to `values`."""
    if isinstance(value, tuple):
        hints = type(value).__annotations__.values()
        return type(value)(*(_form(x, each, values) for x, each in zip(value, hints, strict=True)))
    if isinstance(value, np.ndarray):
        values.append(value)
        return _blank(_torch_type(value.dtype))
    if isinstance(value, Tensor) or hint is Dynamic:
        values.append(value)
        return _blank(value.dtype if isinstance(value, Tensor) else None)
    return value


@functools.cache
def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _filled(form: Any, words: Iterator[Int]) -> Any:
    if isinstance(form, tuple):
        return type(form)(*(_filled(x, words) for x in form))
    if isinstance(form, _Blank):
        return Pointer.at(next(words), form.dtype) if form.dtype else next(words)
    return form
