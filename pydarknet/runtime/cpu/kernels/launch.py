"""Runs kernels one after another, each on all of torch's OpenMP threads.

There is one parallel region, which calls kernels by address. Each is compiled when first used, and
kept on disk.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from pydarknet.runtime.cpu import openmp
from pydarknet.runtime.cpu.kernels import LANES, report_failure
from pydarknet.runtime.cpu.kernels.compiling import compile_function, inlined, parameter_types
from pydarknet.runtime.cpu.kernels.simd import BFLOAT16_FLAG, FLOAT_BYTES, integer

Argument = Tensor | np.ndarray | int
Job = list[Argument]
"""A kernel's address, the scratch of all threads and its bytes for each, then the other numbers."""
_JOB_LENGTH = 32
_WORDS = [types.intp] * 3
_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")


class _ThreadState(threading.local):
    recorded: list[Job] | None = None


_state = _ThreadState()


class Kernel:
    """A function of its thread's number, the number of threads, whole numbers and tuples of them.

    Callers name every argument but the first two. Tensors and arrays arrive as buffers. For
    `scratch`, callers give a count of floats, and each thread gets that many of its own.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self._work = work
        self._parameters = dict(list(parameter_types(work).items())[2:])

    def compiles(self) -> bool:
        """Whether it can be called. The first time, that compiles it or loads it from disk."""
        return self._compiled is not None

    def __call__(self, **named: Any) -> None:
        if named.keys() != set(self._parameters):
            raise TypeError(f"{self._work.__name__} takes {', '.join(self._parameters)}.")
        floats = LANES * math.ceil(named.get("scratch", 0) / LANES)
        scratch = _FLOATS.new_empty(torch.get_num_threads(), 1, 1, floats) if floats else 0
        others = _flattened([named[name] for name in self._parameters if name != "scratch"])
        job = [self._compiled.address, scratch, FLOAT_BYTES * floats, *others]
        if _state.recorded is None:
            launch(as_numbers([job]))
        else:
            _state.recorded.append(job)

    @functools.cached_property
    def _compiled(self) -> Any:
        try:
            return compile_function(
                _entry(self._work, self._parameters), self._work.__name__, _WORDS
            )
        except Exception as error:  # A newer Numba can break our use of its internals in any way.
            report_failure(error)
            return None


def _flattened(values: Sequence[Any]) -> list[Argument]:
    return [x for each in values for x in (_flattened(each) if isinstance(each, tuple) else [each])]


def _entry(work: Callable[..., None], parameters: dict[str, Any]) -> Callable[..., None]:
    """A function of a job's address, a thread and the threads, which unpacks the job for `work`."""

    @intrinsic
    def arguments(_: Any, job: Any, thread: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            job, thread = values
            start = builder.inttoptr(job, job.type.as_pointer())
            words = (builder.load(cgutils.gep(builder, start, n)) for n in range(1, _JOB_LENGTH))
            scratch = builder.add(next(words), builder.mul(next(words), thread))

            def unpacked(kind: Any) -> Any:
                if kind == types.intp:
                    return next(words)
                return context.make_tuple(builder, kind, list(map(unpacked, kind)))

            pairs = parameters.items()
            items = [scratch if name == "scratch" else unpacked(kind) for name, kind in pairs]
            return context.make_tuple(builder, signature.return_type, items)

        return types.Tuple(list(parameters.values()))(job, thread), generate

    def entry(job: int, thread: int, threads: int) -> None:
        body(thread, threads, *unpack(job, thread))  # type: ignore[name-defined]  # noqa: F821

    # As globals, these stay out of the cache's key, which a closure's contents would change.
    names = {"body": inlined(work), "unpack": arguments, "__name__": __name__}
    return FunctionType(entry.__code__, names)


@contextmanager
def recording() -> Iterator[list[Job]]:
    """Collect this thread's calls, and do not run them."""
    _state.recorded = []
    try:
        yield _state.recorded
    finally:
        _state.recorded = None


def as_numbers(jobs: Sequence[Job]) -> np.ndarray:
    """Jobs as `launch` takes them."""
    numbers = np.zeros((len(jobs), _JOB_LENGTH), np.int64)
    for row, job in zip(numbers, jobs, strict=True):
        row[: len(job)] = [x if isinstance(x, int) else _buffer(x) for x in job]
    return numbers


def _buffer(values: Tensor | np.ndarray) -> int:
    if isinstance(values, np.ndarray):
        return values.__array_interface__["data"][0]
    flag = BFLOAT16_FLAG if values.dtype is torch.bfloat16 else 0
    return values.data_ptr() + flag


def launch(jobs: np.ndarray) -> None:
    """Run jobs one after another, each on all threads."""
    runtime = openmp.runtime()
    assert runtime
    request = np.array([_buffer(jobs), len(jobs), *runtime.addresses], np.int64)
    runtime.fork(_region.address, _buffer(request), torch.get_num_threads())


@intrinsic
def _call(_: Any, function: Any, a: Any, b: Any, c: Any) -> Any:
    """The C function at an address. Surplus arguments do no harm, nor does a missing result."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, *arguments = values
        kind = ir.FunctionType(ir.IntType(32), [address.type] * len(arguments))
        return builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)

    return types.int32(*[types.intp] * 4), generate


@inlined
def _run_jobs(request: int, identity: int) -> None:
    thread = _call(integer(request, 2), 0, 0, 0)
    threads = _call(integer(request, 3), 0, 0, 0)
    for step in range(integer(request, 1)):
        if step:
            _call(integer(request, 4), integer(request, 5), identity, 0)
        job = integer(request, 0) + 8 * _JOB_LENGTH * step
        _call(integer(job, 0), job, thread, threads)


def _gnu_region(request: int, _: int, __: int) -> None:
    _run_jobs(request, 0)


def _intel_region(identity: int, _: int, request: int) -> None:
    _run_jobs(request, integer(identity, 0) & 0xFFFF_FFFF)


_RUNTIME = openmp.runtime()
_body = _gnu_region if _RUNTIME and _RUNTIME.is_gnu else _intel_region
_region = compile_function(_body, _body.__name__, _WORDS)


@inlined
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """Where a thread's part of some items starts and stops."""
    return count * thread // threads, count * (thread + 1) // threads
