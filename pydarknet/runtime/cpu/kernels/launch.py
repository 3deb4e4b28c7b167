"""Runs a kernel on each of torch's OpenMP threads.

Numba takes seconds to compile a parallel loop, and compiles its body several times over. So there
is one loop, which calls kernels by address. Each is compiled when first used, and kept on disk.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, config, njit, prange, set_num_threads, types
from numba.extending import intrinsic
from torch import Tensor

from pydarknet.runtime.cpu.kernels.simd import inlined

Job = tuple[Tensor | int, ...]
"""A kernel's address, its scratch's place among the arguments and bytes per thread, then those."""
_MOST = 20
_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")


class _Local(threading.local):
    threads = 0
    jobs: list[Job] | None = None


_local = _Local()


def _cached(compiler: Any, function: Callable[..., None]) -> Any:
    try:
        return compiler(cache=True)(function)
    except (RuntimeError, OSError):  # Nowhere is writable, as in a read-only container.
        return compiler(cache=False)(function)


class Kernel:
    """A function of its thread's number, the number of threads, and whole numbers.

    Callers leave out the first two, and may give contiguous tensors, which arrive as buffers.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self.work = work

    @functools.cached_property
    def _compiled(self) -> Any:
        signature = types.void(*[types.intp] * len(inspect.signature(self.work).parameters))
        return _cached(
            functools.partial(cfunc, signature, error_model="numpy", _nrt=False), self.work
        )

    def __call__(self, *arguments: Tensor | int, scratch: int = 0) -> None:
        """With `scratch`, a last argument is that many floats of each thread's own."""
        scratch += -scratch % 16
        memory = [_FLOATS.new_empty(torch.get_num_threads(), 1, 1, scratch)] if scratch else []
        job = self._compiled.address, len(arguments), 4 * scratch, *arguments, *memory
        if _local.jobs is None:
            launch(np.array([as_numbers(job)]))
        else:
            _local.jobs.append(job)


@contextmanager
def recording() -> Iterator[list[Job]]:
    """Collect this thread's calls, and do not run them."""
    _local.jobs = []
    try:
        yield _local.jobs
    finally:
        _local.jobs = None


def as_numbers(job: Job) -> list[int]:
    numbers = [x if isinstance(x, int) else x.data_ptr() + (x.dtype is torch.bfloat16) for x in job]
    return numbers + [0] * (3 + _MOST - len(numbers))


def launch(jobs: np.ndarray) -> None:
    threads = torch.get_num_threads()
    if threads > 1 and threads != _local.threads:  # OpenMP is slow to resize its group.
        set_num_threads(min(threads, config.NUMBA_NUM_THREADS))
        _local.threads = threads
    _launch(jobs, threads)


@intrinsic
def _call(_: Any, job: Any, thread: Any, threads: Any) -> Any:
    """Run one thread's part of the job at an address. In C, surplus arguments do no harm."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        job, thread, threads = values
        word, arguments = job.type, [thread, threads]
        start = builder.inttoptr(job, word.as_pointer())
        address, place, stride, *numbers = (
            builder.load(builder.gep(start, [word(i)])) for i in range(3 + _MOST)
        )
        for i, number in enumerate(numbers):
            is_scratch = builder.icmp_signed("==", place, word(i))
            shift = builder.select(is_scratch, builder.mul(thread, stride), word(0))
            arguments.append(builder.add(number, shift))
        kind = ir.FunctionType(ir.VoidType(), [word] * len(arguments))
        builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)

    return types.none(*[types.intp] * 3), generate


@functools.partial(_cached, functools.partial(njit, parallel=True, nogil=True))
def _launch(jobs: np.ndarray, threads: int) -> None:
    for step in range(len(jobs)):
        job = jobs[step].ctypes.data
        if threads == 1:  # Numba's threads would abort a forked worker.
            _call(job, 0, 1)
        else:
            for thread in prange(threads):
                _call(job, thread, threads)


@inlined
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """Where a thread's part of some items starts and stops."""
    return count * thread // threads, count * (thread + 1) // threads
