"""Runs a kernel on each of torch's OpenMP threads.

Numba takes seconds to compile a parallel loop, and compiles its body several times over. So there
is one loop, which calls kernels by address. Each is compiled when first used, and kept on disk.
"""

import functools
import hashlib
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import cfunc, config, njit, prange, set_num_threads, types
from numba.extending import intrinsic
from torch import Tensor

from pydarknet.runtime.cpu.kernels import LANES, report_failure
from pydarknet.runtime.cpu.kernels.simd import BFLOAT16_FLAG, FLOAT_BYTES, inlined

Argument = Tensor | np.ndarray | int
Job = list[Argument]
"""A kernel's address, its scratch's place among the arguments and bytes per thread, then those."""
_JOB_LENGTH = 3 + 20
_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")


class _ThreadState(threading.local):
    threads = 0
    """How many threads Numba was last told of."""
    recorded: list[Job] | None = None


_state = _ThreadState()


def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]


_DIGEST = _source_digest()


def _cached(compiler: Any, function: Callable[..., None]) -> Any:
    # Numba watches only a function's own file, but it names the cache after the function.
    function.__qualname__ = f"{function.__name__}_{_DIGEST}"
    try:
        return compiler(cache=True)(function)
    except (RuntimeError, OSError):  # Nowhere is writable, as in a read-only container.
        return compiler(cache=False)(function)


class Kernel:
    """A function of its thread's number, the number of threads, and whole numbers.

    Callers name every argument but the first two. Contiguous tensors and arrays arrive as buffers.
    For `scratch`, callers give a count of floats, and each thread gets that many of its own.
    """

    def __init__(self, work: Callable[..., None]) -> None:
        self._work = work
        self._parameters = list(inspect.signature(work).parameters)[2:]

    def compiles(self) -> bool:
        """Whether it can be called. The first time, that compiles it or loads it from disk."""
        return self._compiled is not None

    def __call__(self, **named: Argument) -> None:
        if len(named) != len(self._parameters):
            raise TypeError(f"{self._work.__name__} takes {', '.join(self._parameters)}.")
        arguments = [named[name] for name in self._parameters]
        place = -1
        floats = 0
        if "scratch" in named:
            place = self._parameters.index("scratch")
            floats = LANES * math.ceil(int(named["scratch"]) / LANES)
            arguments[place] = _FLOATS.new_empty(torch.get_num_threads(), 1, 1, floats)
        job = [self._compiled.address, place, FLOAT_BYTES * floats, *arguments]
        if _state.recorded is None:
            launch(np.array([as_numbers(job)], np.int64))
        else:
            _state.recorded.append(job)

    @functools.cached_property
    def _compiled(self) -> Any:
        signature = types.void(*[types.intp] * (2 + len(self._parameters)))
        try:
            compiler = functools.partial(cfunc, signature, error_model="numpy", _nrt=False)
            return _cached(compiler, self._work)
        except Exception as error:  # A newer Numba can break our use of its internals in any way.
            report_failure(error)
            return None


@contextmanager
def recording() -> Iterator[list[Job]]:
    """Collect this thread's calls, and do not run them."""
    _state.recorded = []
    try:
        yield _state.recorded
    finally:
        _state.recorded = None


def as_numbers(job: Job) -> list[int]:
    """A job as `launch` takes it."""
    numbers = [x if isinstance(x, int) else _buffer(x) for x in job]
    return numbers + [0] * (_JOB_LENGTH - len(numbers))


def _buffer(values: Tensor | np.ndarray) -> int:
    if isinstance(values, np.ndarray):
        return values.ctypes.data
    flag = BFLOAT16_FLAG if values.dtype is torch.bfloat16 else 0
    return values.data_ptr() + flag


def launch(jobs: np.ndarray) -> None:
    """Run jobs one after another, each on all threads."""
    threads = torch.get_num_threads()
    if threads > 1 and threads != _state.threads:  # OpenMP is slow to resize its team.
        set_num_threads(min(threads, config.NUMBA_NUM_THREADS))
        _state.threads = threads
    _launch(jobs, threads)


def try_launching() -> None:
    """Raise now if Numba cannot build the loop."""
    launch(np.zeros((0, _JOB_LENGTH), np.int64))


@intrinsic
def _call(_: Any, job: Any, thread: Any, threads: Any) -> Any:
    """Run one thread's part of the job at an address. In C, surplus arguments do no harm."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        job, thread, threads = values
        word = job.type
        start = builder.inttoptr(job, word.as_pointer())
        fields = [builder.load(builder.gep(start, [word(i)])) for i in range(_JOB_LENGTH)]
        address, scratch_place, scratch_bytes, *numbers = fields
        arguments = [thread, threads]
        for place, number in enumerate(numbers):
            is_scratch = builder.icmp_signed("==", scratch_place, word(place))
            shift = builder.select(is_scratch, builder.mul(thread, scratch_bytes), word(0))
            arguments.append(builder.add(number, shift))
        kind = ir.FunctionType(ir.VoidType(), [word] * len(arguments))
        builder.call(builder.inttoptr(address, kind.as_pointer()), arguments)

    return types.none(types.intp, types.intp, types.intp), generate


def _run_jobs(jobs: np.ndarray, threads: int) -> None:
    for step in range(len(jobs)):
        job = jobs[step].ctypes.data
        if threads == 1:  # Numba's threads would abort a forked worker.
            _call(job, 0, 1)
        else:
            for thread in prange(threads):
                _call(job, thread, threads)


_launch = _cached(functools.partial(njit, parallel=True, nogil=True), _run_jobs)


@inlined
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """Where a thread's part of some items starts and stops."""
    return count * thread // threads, count * (thread + 1) // threads
