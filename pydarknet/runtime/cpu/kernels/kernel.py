"""Calling a kernel: which arguments are compiled in, and which are read when it runs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch

from pydarknet.runtime.cpu.kernels.compiling import compiled
from pydarknet.runtime.cpu.kernels.launch import Job, submit
from pydarknet.runtime.cpu.kernels.tracing import Int, trace
from pydarknet.runtime.cpu.kernels.vectors import Pointer
from pydarknet.runtime.cpu.kernels.worker import Worker
from pydarknet.runtime.cpu.memory import CACHE_LINE

# These three are one thing to the caller and another inside the kernel, which `Any` stands for.
Dynamic = Annotated[Any, "run time"]
"""An argument that may change from call to call: an `int` to the caller, and an `Int` inside."""
Buffer = Annotated[Any, "working memory"]
"""An input, an output or a temporary: a tensor to the caller, and a `Pointer` inside."""
Constants = Annotated[Any, "weights"]
"""Like `Buffer`, for values such as weights that stay at their address from call to call."""


@dataclass(eq=False)
class _Blank:
    """A placeholder for a run-time argument: a pointer to `dtype`, or with None an integer."""

    dtype: torch.dtype | None


_blank = functools.cache(_Blank)
"""Interns placeholders, so that signatures compare by identity."""
_Signature = tuple[tuple[str, Any], ...]
"""A call's arguments with blanks in them. Each signature is compiled once."""


class Kernel:
    """A traced function of a `Worker` and of named arguments, which may be named tuples.

    What is annotated `Dynamic`, `Buffer` or `Constants` is read at run time. All else, such as an
    `int` or a `str`, is a constant of the machine code. Callers may also give `scratch`, the bytes
    that each thread needs.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self._work = work
        self._address = functools.cache(self._compile)

    def __call__(self, scratch: int = 0, **arguments: Any) -> None:
        job = Job([0], scratch + -scratch % CACHE_LINE, buffers=[])
        job.arguments[0] = self._address(self._signature(arguments, job))
        submit(job)

    def ir(self, **arguments: Any) -> str:
        """The LLVM IR that these arguments would be compiled to. Nothing runs."""
        return trace(self._body(self._signature(arguments, Job([], 0, []))), self._work.__name__)

    def _signature(self, arguments: dict[str, Any], job: Job) -> _Signature:
        hints = self._work.__annotations__
        return tuple((name, _blanked(x, hints[name], job)) for name, x in arguments.items())

    def _compile(self, signature: _Signature) -> int:
        return compiled(self._body(signature), f"{self._work.__name__} {signature}")

    def _body(self, signature: _Signature) -> Callable[..., None]:
        def body(job: Int, thread: Int, team: Int, scratch: Int, counters: Int, nap: Int) -> None:
            words = ((Pointer.at(job, torch.int64) + n).integer() for n in itertools.count(1))
            worker = Worker.at(thread, team, scratch, counters, nap)
            arguments = {name: _filled(x, words) for name, x in signature}
            self._work(worker, **arguments)

        return body


def _blanked(value: Any, hint: Any, job: Job) -> Any:
    """Move an argument's run-time values into the job, and return it with placeholders for them."""
    if isinstance(value, tuple):
        hints = type(value).__annotations__.values()
        return type(value)(*(_blanked(x, each, job) for x, each in zip(value, hints, strict=True)))
    if value is None or hint not in (Dynamic, Buffer, Constants):
        return value
    if hint is Buffer:
        job.buffers.append(value)
    job.arguments.append(value)
    if isinstance(value, np.ndarray):
        return _blank(_torch_type(value.dtype))
    return _blank(None if hint is Dynamic else value.dtype)


@functools.cache
def _torch_type(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def _filled(form: Any, words: Iterator[Int]) -> Any:
    if isinstance(form, tuple):
        return type(form)(*(_filled(x, words) for x in form))
    if isinstance(form, _Blank):
        return Pointer.at(next(words), form.dtype) if form.dtype else next(words)
    return form
